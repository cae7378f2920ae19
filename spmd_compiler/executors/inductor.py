"""Compile one rank's program with Inductor. Nothing here communicates, since a cache hit skips most of it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.memory import MAX_SHARED_READS
from spmd_compiler.cost.op_kinds import tf32_settings
from spmd_compiler.executors import inductor_forms
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.ir.splice import replace_body
from spmd_compiler.options.parse import Options
from spmd_compiler.passes.localize import localize
from spmd_compiler.planner import cache_keys, pipeline, plan_records
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.planner.pins import find_pins
from spmd_compiler.planner.plan_records import PlanRecord
from spmd_compiler.planner.rank_pipeline import finish
from spmd_compiler.planner.search import Split
from spmd_compiler.rules import REGISTRY
from spmd_compiler.runtime import fingerprints
from spmd_compiler.runtime.process_groups import MeshPosition
from spmd_compiler.torch_private import autograd, dynamo, inductor, tracing
from spmd_compiler.transport import neighbours
from spmd_compiler.transport.wiring import Wiring


def _pins(module: fx.GraphModule) -> list[tuple[str, tuple[Any, ...]]]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [(node.name, axes) for graph in graphs for node, axes in find_pins(graph).items()]


def _settings(module: fx.GraphModule, roles: InputRoles, options: Options) -> tuple[object, ...]:
    """What a plan depends on, beside the graph's ops and the mesh."""
    chosen = (
        options.shard,
        options.strict,
        options.machine_on(ir.device_of(map(dynamo.traced_value, module.graph.nodes))),
        tf32_settings(),
        options.memory_budget,
        options.frugal,
        options.kernels,
        options.gradient_dtype,
        options.eager_random,
        tracing.attention_settings(),
    )
    inputs = (
        roles.main,
        roles.sample_weight,
        roles.tables,
        *map(sorted, (roles.weights, roles.parameters, roles.written)),
    )
    return cache_keys.compiler_digest(), chosen, _pins(module), inputs


def choose_mesh(
    module: fx.GraphModule, examples: Sequence[Any], roles: InputRoles, options: Options, ranks: int
) -> tuple[int, ...]:
    """Process groups must exist before Inductor runs, so a choice of meshes costs one more trace of the graph."""
    has_choice = len(sympy.divisors(ranks)) > 2 or any(len(axes) > 1 for _, axes in _pins(module))
    if not (options.leaves_mesh_open and has_choice and roles.has_start):
        return options.mesh_shape(ranks)
    key = fingerprints.digest(_settings(module, roles, options), ranks, cache_keys.graph_digest(module, examples))
    if REGISTRY.has_halo_functions or not (shape := plan_records.load(key)):
        joint = joint_graph_of(autograd.copy_module(module), examples, options)
        plan_records.store(key, shape := pipeline.Planner(joint, roles, options).choose_mesh(ranks))
    return tuple(shape)


def compile_rank(
    module: fx.GraphModule,
    examples: Sequence[Any],
    roles: InputRoles,
    options: Options,
    position: MeshPosition,
    on_cpu: bool,
    split: Split | None = None,
) -> tuple[Callable[..., Any], PlanRecord]:
    settings, wiring = (_settings(module, roles, options), position.shape, split), position.wiring
    cache_key = fingerprints.digest(settings, position.coordinate, wiring)
    record_key = fingerprints.digest(settings, cache_keys.graph_digest(module, examples))
    records: list[PlanRecord] = []

    def on_joint_graph(end_tracing: Callable[[], None], graph: fx.Graph) -> None:
        if not autograd.is_root_graph(graph):
            return
        end_tracing()
        assert graph.owning_module is not None
        planner = pipeline.Planner(graph.owning_module, roles, options)
        program = planner.run(split) if split else planner.partition(position.shape)
        records.append(PlanRecord.of(program, options))
        if options.strict:
            report_fallbacks(records[0].fallbacks, strict=True)
        records[0].store(record_key)
        table = inductor_forms.decompositions()
        replace_body(graph, localize(program, position.coordinate, wiring, table))

    def run_inductor(traces_anew: bool) -> Callable[..., Any]:
        table, patches = pipeline.decompositions(options), _inductor_patches(options, wiring)
        with pipeline.tracing() as end_tracing, autograd.retracing() if traces_anew else contextlib.nullcontext():
            passes = functools.partial(on_joint_graph, end_tracing), functools.partial(finish, wiring=wiring)
            return inductor.inductor_with_passes(module, examples, patches, table, *passes, cache_key, on_cpu)

    compiled = run_inductor(traces_anew=REGISTRY.has_halo_functions)
    record = records[0] if records else PlanRecord.load(record_key)
    if record is None:  # a cache from elsewhere had the program, but not our record of its plan
        compiled = run_inductor(traces_anew=True)
    return compiled, record or records[0]


def _inductor_patches(options: Options, wiring: Wiring) -> dict[str, Any]:
    patches = {"realize_reads_threshold": MAX_SHARED_READS, **options.inductor}
    patches |= inductor.protecting_parts_of_concatenations(patches)
    patches |= inductor.keeping_order_of_calls(patches)
    if wiring.point_to_point:
        inductor.lower_as_collectives(neighbours.RUNTIME_OPS)
    if options.cuda_graphs:
        patches |= inductor.capturing_whole_graphs(wiring.captured)
    return patches
