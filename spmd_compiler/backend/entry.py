"""The `torch.compile` backend: find this rank's place, compile its program, and guard each call of it."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from spmd_compiler import ir, torch_private
from spmd_compiler.backend.rank_compiler import choose_mesh, compile_rank
from spmd_compiler.backend.sharded_outputs import ShardedOutputs
from spmd_compiler.errors import SpmdError
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.kernels import kernels_for
from spmd_compiler.local import edge_markers
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.planner import inputs
from spmd_compiler.rules import REGISTRY
from spmd_compiler.runtime import process_groups
from spmd_compiler.runtime.agreement import AgreedGraph, Watched, sharing_failure
from spmd_compiler.runtime.dtensors import HIDDEN_DTENSOR
from spmd_compiler.runtime.world import is_distributed, join_world
from spmd_compiler.sharding import chunk_layouts

MANY_COMPILATIONS = 8
_compilations: Counter[int] = Counter()
# The `options` dicts that have compiled a graph. Holding them keeps their ids unique.
_options_in_use: dict[int, Mapping[str, Any] | None] = {}


def spmd_backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    with sharing_compile_failure((options or {}).get("mesh"), None):
        parsed = parse_options(options, mode)
    is_fragment = torch_private.is_part_of_broken_graph(module)
    compiled = compile_graph(module, examples, parsed, is_fragment, has_compiled=id(options) in _options_in_use)
    _options_in_use[id(options)] = options
    return compiled


def sharing_compile_failure(mesh: object, timeout: float | None) -> contextlib.AbstractContextManager[None]:
    if not is_distributed():
        return contextlib.nullcontext()
    return sharing_failure(join_world().channel_of(mesh), "compile the model", timeout)


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Options,
    is_fragment: bool = False,
    has_compiled: bool = False,
    sharded_edges: bool = False,
) -> Callable[..., Any]:
    """`is_fragment` says that graph breaks border on this graph, and `sharded_edges` that outputs may stay sharded."""
    roles = inputs.classify_inputs(module, examples)
    # With no data to split and no random numbers to share, as in an optimizer step, all ranks just do the same.
    if not is_distributed() or (roles.main is None and not sharded_edges and not inputs.draws(module)):
        return torch_private.plain_inductor(module, examples, options.inductor)
    device = ir.device_of([*examples, *map(torch_private.traced_value, module.graph.nodes)])
    with sharing_compile_failure(options.mesh, options.timeout):
        _refuse_dtensors(examples, sharded_edges)
        if roles.main is not None and not (is_fragment or has_compiled):
            inputs.check_shard(inputs.global_shape(module, examples, roles.main), options.shard)
        channel = join_world().channel_of(options.mesh)
        inputs.specialize_sizes(module, examples)
        ranks = len(channel.members)
        identity = {"options": options.describe(ranks), "inputs": inputs.describe_data(module, examples, roles)}
        process_groups.check_rank_count(options)
        with channel.compiling():
            shape = choose_mesh(module, examples, roles, options, ranks)
        position = process_groups.find_position(join_world(), options, shape, device, identity)
    with sharing_compile_failure(options.mesh, options.timeout), channel.compiling():
        watched = _watched_inputs(module, examples, roles, is_fragment)
        _warn_of_recompiling(module, identity["inputs"])
        outputs = ShardedOutputs.mark(module, examples, roles, options, position, enabled=sharded_edges)
        compiled, record = compile_rank(module, examples, roles, options, position, device.type == "cpu")
        report_fallbacks(record.fallbacks, options.strict)
        if REGISTRY.user_rules:
            torch_private.recompile_unless(REGISTRY.watch_user_rules(), "the rules from register_rule are unchanged")
    if options.keep_freed_memory:
        kernels_for(device).keep_freed_memory()
    graph = AgreedGraph(
        compiled, identity | {"program": record.digest}, watched, outputs.axes, options, position, channel
    )
    return lambda *args: outputs.wrap(graph(*args))


def _warn_of_recompiling(module: fx.GraphModule, data: str) -> None:
    """The recompile limit is lifted, so nothing else would tell of a compile on every step."""
    lines = frozenset(map(torch_private.stack_trace, module.graph.nodes))
    _compilations[hash((data, lines))] += 1
    if _compilations[hash((data, lines))] == MANY_COMPILATIONS:
        warnings.warn(
            f"One graph has been compiled {MANY_COMPILATIONS} times for the same inputs ({data}). If a Python number "
            "changes between calls, pass it as a 0-d tensor. TORCH_LOGS=recompiles shows the cause.",
            stacklevel=2,
        )


def _refuse_dtensors(examples: Sequence[Any], sharded_edges: bool) -> None:
    if any(isinstance(example, DTensor) for example in examples):
        if sharded_edges:
            raise SpmdError(HIDDEN_DTENSOR)
        raise SpmdError(
            'torch.compile(backend="spmd") takes plain tensors, but an input or weight is a DTensor. '
            "Use spmd_compiler.compile(model) instead: it takes and returns DTensors."
        )


def _watched_inputs(
    module: fx.GraphModule, examples: Sequence[Any], roles: inputs.InputRoles, is_fragment: bool
) -> list[Watched]:
    watched = []
    for position, (placeholder, example) in enumerate(zip(module.graph.find_nodes(op="placeholder"), examples)):
        if isinstance(example, torch.Tensor):
            is_weight, marker = position in roles.weights, edge_markers.marker_of(placeholder)
            # Buffers and activations come out of kernels that differ between ranks.
            is_trained = example.requires_grad or isinstance(example, torch.nn.Parameter)
            computed = not is_trained if is_weight else is_fragment or not example.is_leaf
            axes = chunk_layouts.split_axes(marker.args[3]) if marker else ()  # type: ignore[arg-type]
            name = "a DTensor input" if marker else repr(roles.names[position])
            watched.append(Watched(position, name, is_weight, computed, axes))
    return watched
