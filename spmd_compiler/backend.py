"""The entry point of `torch.compile(backend="spmd")`.

Dynamo calls `spmd_backend` for each graph. The compiled graph takes plain tensors, shards them, and gathers its
outputs. So each graph is a call of its own, and nothing stays sharded across a graph break.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.live import LiveExecutor
from spmd_compiler.frontend import inputs
from spmd_compiler.frontend.capture import compile_captured, patch_dynamo
from spmd_compiler.frontend.gathering import GatheringGraph
from spmd_compiler.frontend.graph_calls import as_a_call
from spmd_compiler.frontend.graphs import ShardedGraph
from spmd_compiler.frontend.plain_stages import PlainStages, compile_unsharded
from spmd_compiler.frontend.runner import Settings
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.planner.inputs import LARGE, describe_data
from spmd_compiler.runtime import process_groups
from spmd_compiler.runtime.world import is_distributed, join_world
from spmd_compiler.torch_private import cache_folder, dynamo, patches, subclasses, symbols, tracing

# `torch.compile` imports this module before it traces. `import spmd_compiler` does not, and leaves Dynamo as it is.
patch_dynamo()

# The `options` dicts that have compiled a graph. Holding them keeps their ids unique.
_options_in_use: dict[int, Mapping[str, Any] | None] = {}


def spmd_backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one Dynamo graph for this rank. `options` and `mode` are those given to `torch.compile`."""
    cache_folder.replace_unwritable_cache()
    return compile_captured(module, examples, lambda plain: _compile_under_thread_guard(module, plain, options, mode))


def _compile_under_thread_guard(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None, mode: str | None
) -> Callable[..., Any]:
    if not is_distributed():
        return _compile(module, examples, options, mode)
    world = join_world()
    try:
        with world.threads.holding():
            return _compile(module, examples, options, mode)
    except SpmdError as error:
        if not (world.threads.is_refused or world.is_remade):
            raise
        return _raising_once(error, examples)


def _raising_once(error: SpmdError, examples: Sequence[Any]) -> Callable[..., Any]:
    """Return a graph that raises `error`, after which Dynamo compiles again.

    Dynamo wraps what a backend raises. These errors come in the middle of a job, whose handler expects them unwrapped.
    """
    has_run = False

    def refuse(*_: Any) -> None:
        nonlocal has_run
        has_run = True
        raise error

    patches.allow_specializing(examples)
    dynamo.recompile_unless(lambda: not has_run, "the refusal is yet to be raised")
    return refuse


def _compile(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None, mode: str | None
) -> Callable[..., Any]:
    with _sharing_failure((options or {}).get("mesh"), None):
        parsed = parse_options(options, mode)
    if any(isinstance(example, Sharded) for example in examples):  # state that `spmd_compiler.compile` has left
        return ShardedGraph(module, examples).run
    is_first_graph = not (dynamo.is_part_of_broken_graph(module) or id(options) in _options_in_use)
    compiled = _compile_graph(module, examples, parsed, is_first_graph)
    _options_in_use[id(options)] = options
    return compiled


def _sharing_failure(mesh: object, timeout: float | None) -> contextlib.AbstractContextManager[None]:
    if not is_distributed():
        return contextlib.nullcontext()
    return join_world().checker_of(mesh).sharing_failure("compile the model", timeout)


def _compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], options: Options, is_first_graph: bool
) -> Callable[..., Any]:
    """Compile a graph of plain tensors. `shard` must suit the first graph; a later one may have other dimensions."""
    roles = inputs.classify_inputs(module, examples)
    if not is_distributed():
        process_groups.warn_of_lone_process(options)
    # With no data to shard and no random numbers to share, as in an optimizer step, all ranks simply do the same.
    if not roles.has_start and not inputs.has_random_ops(module):
        return compile_unsharded(module, examples, options)
    group = dist.group.WORLD
    dynamo.recompile_unless(lambda: dist.group.WORLD is group, "the default process group is unchanged")
    if not is_distributed():
        return compile_unsharded(module, examples, options)
    with _sharing_failure(options.mesh, options.timeout):
        if any(isinstance(example, DTensor) for example in examples):
            raise SpmdError(
                'torch.compile(backend="spmd") takes plain tensors, but an input or weight is a DTensor. '
                "Use spmd_compiler.compile(model) instead: it takes and returns DTensors."
            )
        if PlainStages(module, examples).must_run_op_by_op:
            patches.allow_specializing(examples)
            return as_a_call(module, examples, Settings(options, False, (), 0, {}))
        if roles.main is not None and is_first_graph:
            inputs.check_shard(examples[roles.main].shape, options.shard)
        executor = LiveExecutor(options if symbols.may_vary_sizes() else replace(options, dynamic=False), join_world())
        graph = GatheringGraph(module, examples, executor)
        executor.identity = executor.identity | {"inputs": describe_data(examples, graph.roles)}
        if executor.count > 1:
            _warn_of_break(module)
        return graph.compile(examples)


def _warn_of_break(module: fx.GraphModule) -> None:
    """Warn if a graph break ends this graph, and makes it gather a large tensor."""
    stack, reason = dynamo.graph_break_of(module)
    values = map(dynamo.traced_value, module.graph.output_node().all_input_nodes)
    shapes = (
        tuple(map(tracing.size_hint, x.shape))
        for x in values
        if isinstance(x, torch.Tensor) and not subclasses.depends_on_data(x)
    )
    if reason and math.prod(largest := max(shapes, key=math.prod, default=())) >= LARGE:
        warnings.warn(
            f"At the graph break at {ir.users_line(stack)}, a tensor of shape {largest} becomes "
            "whole on every rank. spmd_compiler.compile(model) keeps it split.",
            stacklevel=2,
        )
