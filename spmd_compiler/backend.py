"""The `torch.compile` backend: find this rank's place, compile its program, and guard each call of it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.tensor_types import keeping_types
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.graph_setup import compile_and_report, watched_inputs
from spmd_compiler.executors.inductor import choose_mesh
from spmd_compiler.frontend import inputs
from spmd_compiler.frontend.flex import spell_out_flex_attention
from spmd_compiler.frontend.graphs import Graph
from spmd_compiler.frontend.tables import guard_tables, with_tables
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.planner import cache_keys
from spmd_compiler.planner.inputs import LARGE, describe_data
from spmd_compiler.rules import REGISTRY
from spmd_compiler.runtime import process_groups
from spmd_compiler.runtime.agreement import AgreedGraph, sharing_failure
from spmd_compiler.runtime.world import is_distributed, join_world
from spmd_compiler.torch_private import cache_folder, dynamo, inductor, patches, traced_subclasses

# The `options` dicts that have compiled a graph. Holding them keeps their ids unique.
_options_in_use: dict[int, Mapping[str, Any] | None] = {}


def spmd_backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    cache_folder.replace_unwritable_cache()
    return keeping_types(module, examples, lambda plain: _compile_in_turn(module, plain, options, mode))


# `torch.compile` imports this module before it traces. `import spmd_compiler` does not, and leaves Dynamo as it is.
traced_subclasses.trace_subclasses_as_plain()


def _compile_in_turn(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None, mode: str | None
) -> Callable[..., Any]:
    if not is_distributed():
        return _compile(module, examples, options, mode)
    world = join_world()
    try:
        with world.turns.taking():
            return _compile(module, examples, options, mode)
    except SpmdError as error:
        if not (world.turns.is_refused or world.is_remade):
            raise
        return _refusing_once(error, examples)


def _refusing_once(error: SpmdError, examples: Sequence[Any]) -> Callable[..., Any]:
    """These errors come in the middle of a job, whose handler expects them without Dynamo's wrapper."""
    has_run = False

    def refuse(*_: Any) -> None:
        nonlocal has_run
        has_run = True
        raise error

    patches.allow_specializing(examples)
    dynamo.recompile_unless(lambda: not has_run, "the refusal is yet to be raised")
    return refuse


def _recompile_for_a_new_group() -> None:
    group = dist.group.WORLD
    dynamo.recompile_unless(lambda: dist.group.WORLD is group, "the default process group is unchanged")


def _compile(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None, mode: str | None
) -> Callable[..., Any]:
    with sharing_compile_failure((options or {}).get("mesh"), None):
        parsed = parse_options(options, mode)
    if any(isinstance(example, Sharded) for example in examples):  # state that spmd_compiler.compile has left
        return Graph(module, examples).run
    is_fragment = dynamo.is_part_of_broken_graph(module)
    compiled = _compile_graph(module, examples, parsed, is_fragment, has_compiled=id(options) in _options_in_use)
    _options_in_use[id(options)] = options
    return compiled


def sharing_compile_failure(mesh: object, timeout: float | None) -> contextlib.AbstractContextManager[None]:
    if not is_distributed():
        return contextlib.nullcontext()
    return sharing_failure(join_world().channel_of(mesh), "compile the model", timeout)


def _compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Options,
    is_fragment: bool,
    has_compiled: bool,
) -> Callable[..., Any]:
    """`is_fragment` says that graph breaks border on this graph."""
    roles = inputs.classify_inputs(module, examples)
    if not is_distributed():
        process_groups.warn_of_lone_process(options)
    # With no data to split and no random numbers to share, as in an optimizer step, all ranks just do the same.
    if not roles.has_start and not inputs.draws(module):
        return inductor.plain_inductor(module, examples, options.inductor)
    _recompile_for_a_new_group()
    if not is_distributed():
        return inductor.plain_inductor(module, examples, options.inductor)
    device = ir.device_of([*examples, *map(dynamo.traced_value, module.graph.nodes)])
    with sharing_compile_failure(options.mesh, options.timeout):
        _refuse_dtensors(examples)
        if roles.main is not None and not (is_fragment or has_compiled):
            inputs.check_shard(examples[roles.main].shape, options.shard)
        channel = join_world().channel_of(options.mesh)
        options = process_groups.with_one_machine(options, channel)
        inputs.specialize_sizes(module, examples)
        spell_out_flex_attention(module)
        roles = inputs.classify_inputs(module, examples)
        if roles.table_positions and not options.broadcast_weights:  # a broadcast would change them under the plan
            roles = with_tables(roles, examples, cache_keys.graph_digest(module, examples))
        guard_tables(module, roles.tables)
        ranks = len(channel.members)
        identity = {"options": options.describe(ranks), "inputs": describe_data(examples, roles)}
        process_groups.check_rank_count(options)
        with channel.compiling():
            shape = choose_mesh(module, examples, roles, options, ranks)
        position = process_groups.find_position(join_world(), options, shape, device, identity)
        with channel.compiling():
            _warn_of_break(module, ranks)
            compiled, record = compile_and_report(module, examples, roles, options, position, device)
        if REGISTRY.user_rules:
            dynamo.recompile_unless(REGISTRY.watch_user_rules(), "the rules from register_rule are unchanged")
    watched = watched_inputs(examples, roles, is_fragment)
    output_axes = [()] * len(ir.outputs_of(module.graph))
    return AgreedGraph(
        compiled, identity | {"program": record.digest}, watched, output_axes, options, position, channel
    )


def _warn_of_break(module: fx.GraphModule, ranks: int) -> None:
    stack, reason = dynamo.graph_break_of(module)
    values = map(dynamo.traced_value, module.graph.output_node().all_input_nodes)
    largest = max((x for x in values if isinstance(x, torch.Tensor)), key=lambda x: x.numel(), default=None)
    if reason and ranks > 1 and largest is not None and largest.numel() >= LARGE:
        warnings.warn(
            f"At the graph break at {ir.users_line(stack)}, a tensor of shape {tuple(map(int, largest.shape))} becomes "
            "whole on every rank. spmd_compiler.compile(model) keeps it split.",
            stacklevel=2,
        )


def _refuse_dtensors(examples: Sequence[Any]) -> None:
    if any(isinstance(example, DTensor) for example in examples):
        raise SpmdError(
            'torch.compile(backend="spmd") takes plain tensors, but an input or weight is a DTensor. '
            "Use spmd_compiler.compile(model) instead: it takes and returns DTensors."
        )
