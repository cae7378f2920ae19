"""Compiles one rank's program with Inductor. Nothing here may communicate, since a cache hit skips most of it."""

import contextlib
import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.memory import MAX_SHARED_READS
from spmd_compiler.executors import inductor_forms
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.ir.splice import replace_body
from spmd_compiler.kernels import kernels_for, wide_gradients
from spmd_compiler.options.parse import Options
from spmd_compiler.passes.localize.labels import number_labels
from spmd_compiler.planner import cache, pipeline
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.planner.inputs import describe_data
from spmd_compiler.planner.plan_records import PlanRecord
from spmd_compiler.planner.rank_pipeline import finish, localize_rank
from spmd_compiler.rules import REGISTRY
from spmd_compiler.runtime.mesh_position import MeshPosition
from spmd_compiler.torch_private import autograd, inductor, node_meta
from spmd_compiler.transport import neighbours
from spmd_compiler.transport.comm_config import CommConfig

MANY_COMPILATIONS = 8
_compilations: Counter[int] = Counter()
_warned_of_peak: set[frozenset[str]] = set()


def compile_rank(
    plan: GraphPlan, position: MeshPosition, device: torch.device
) -> tuple[Callable[..., Any], PlanRecord]:
    """Compile this rank's program, and warn of its fallbacks and its peak, whether or not a cache had it."""
    module, options = plan.module, plan.options
    if not options.shares_budget:  # between graph breaks, one function may serve many layers
        _warn_of_recompiling(module, describe_data(plan.examples, plan.roles))
    with plan.compiling():
        compiled, record = _run_inductor(plan, position, device.type == "cpu")
    report_fallbacks(record.fallbacks, options.strict)
    if record.warning and (place := _lines_of(module)) not in _warned_of_peak:
        _warned_of_peak.add(place)
        warnings.warn(record.warning, stacklevel=2)
    if options.keep_freed_memory:
        kernels_for(device).keep_freed_memory()
    return compiled, record


def _run_inductor(plan: GraphPlan, position: MeshPosition, on_cpu: bool) -> tuple[Callable[..., Any], PlanRecord]:
    """Run Inductor, with our passes as its custom passes, unless its cache has the result."""
    module, examples, options, comm_config = plan.module, plan.examples, plan.options, position.comm_config
    settings = cache.settings_digest(module, plan.roles, options), position.shape, plan.split
    cache_key = cache.digest(settings, position.coordinate, comm_config)
    record_key = cache.digest(cache_key, cache.graph_digest(module, examples), _module_paths(module))
    records: list[PlanRecord] = []

    def on_joint_graph(end_tracing: Callable[[], None], graph: fx.Graph) -> None:
        if not autograd.is_root_graph(graph):
            return
        end_tracing()
        assert graph.owning_module is not None
        planner = pipeline.Planner(graph.owning_module, plan.roles, options)
        program = planner.run(plan.split) if plan.split else planner.partition(position.shape)
        record = PlanRecord.of(program, options)
        if options.strict:
            report_fallbacks(record.fallbacks, strict=True)
        local = localize_rank(program, position.coordinate, comm_config, inductor_forms.decompositions())
        records.append(dataclasses.replace(record, collectives=number_labels(local.graph, bool(program.tangents))))
        records[0].store(record_key)
        replace_body(graph, local)

    def attempt(traces_anew: bool) -> Callable[..., Any]:
        table, patches = pipeline.decompositions(options), _inductor_patches(options, comm_config)
        with pipeline.tracing() as end_tracing, autograd.retracing() if traces_anew else contextlib.nullcontext():
            passes = functools.partial(on_joint_graph, end_tracing), functools.partial(finish, comm_config=comm_config)
            return inductor.inductor_with_passes(
                module, examples, patches, table, *passes, cache_key, on_cpu, _defaults_for
            )

    compiled = attempt(traces_anew=REGISTRY.has_halo_functions)
    record = records[0] if records else PlanRecord.load(record_key)
    if record is None:  # a cache from elsewhere had the program, but not our record of its plan
        compiled = attempt(traces_anew=True)
    return compiled, record or records[0]


def _inductor_patches(options: Options, comm_config: CommConfig) -> dict[str, Any]:
    patches = {"realize_reads_threshold": MAX_SHARED_READS, **options.inductor}
    patches |= inductor.protecting_parts_of_concatenations(patches)
    patches |= inductor.keeping_order_of_calls(patches)
    patches |= inductor.profiling_collectives(patches, _number_of)
    if comm_config.point_to_point:
        inductor.lower_as_collectives(neighbours.RUNTIME_OPS)
    if options.cuda_graphs:
        patches |= inductor.capturing_whole_graphs(comm_config.captured)
    return patches


def _number_of(node: fx.Node) -> int | None:
    label = ir.info(node).label
    return label.number if label else None


def _module_paths(module: fx.GraphModule) -> list[str]:
    """List each node's module. One without parameters can be renamed with no change to the graph's code."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node_meta.innermost_module(node) for graph in graphs for node in graph.nodes]


def _defaults_for(graph: fx.Graph) -> dict[str, Any]:
    """The host limits a backward through convolutions in half precision, and a mix-order reduction ends in ATen ops."""
    has_convolutions = graph.find_nodes(op="call_function", target=wide_gradients.weight_gradient)
    return {"triton.mix_order_reduction": False} if has_convolutions else {}


def _lines_of(module: fx.GraphModule) -> frozenset[str]:
    """Identify a graph by its source lines, which stay the same when it is compiled again."""
    return frozenset(map(node_meta.stack_trace, module.graph.nodes))


def _warn_of_recompiling(module: fx.GraphModule, data: str) -> None:
    """Warn of a graph that is compiled in every step. We lift Dynamo's recompile limit, so it would not tell."""
    lines = _lines_of(module)
    _compilations[hash((data, lines))] += 1
    if _compilations[hash((data, lines))] == MANY_COMPILATIONS:
        warnings.warn(
            f"One graph has been compiled {MANY_COMPILATIONS} times for the same inputs ({data}). If a Python number "
            "changes between calls, pass it as a 0-d tensor. TORCH_LOGS=recompiles shows the cause.",
            stacklevel=2,
        )
