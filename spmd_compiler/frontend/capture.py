"""Sends a model through Dynamo, and so turns its Python into graphs."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.eager.tensor_types import keeping_types
from spmd_compiler.frontend import contractions
from spmd_compiler.frontend.failing_graphs import may_raise
from spmd_compiler.frontend.graphs import ShardedGraph
from spmd_compiler.frontend.strided_writes import keep_strides
from spmd_compiler.torch_private import (
    cache_folder,
    fake_kernels,
    patches,
    sequential,
    traced_autograd,
    traced_hooks,
    traced_profile,
    traced_regions,
    traced_writes,
)
from spmd_compiler.torch_private.traced_subclasses import trace_subclasses_as_plain

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def patch_dynamo() -> None:
    """Change how Dynamo traces, for our backends only."""
    trace_subclasses_as_plain()
    traced_writes.watch_inputs()
    fake_kernels.correct_fake_kernels()
    traced_writes.break_where_tracing_differs(may_raise)
    traced_hooks.break_at_hooks()
    traced_regions.inline_compile_regions()
    traced_profile.hide_traced_ops()
    traced_autograd.break_where_autograd_differs()


def compile_captured(
    module: fx.GraphModule, examples: Sequence[Any], compile_plain: Callable[[Sequence[Any]], Callable[..., Any]]
) -> Callable[..., Any]:
    """Do what each of our backends does with a graph. `compile_plain` gets its inputs without their subclasses."""
    traced_writes.spell_out_assignments(module)
    keep_strides(module)
    traced_hooks.refuse_late_hooks(module)
    traced_hooks.guard_on_hooks()
    return traced_autograd.starting_with_grad(module, lambda: keeping_types(module, examples, compile_plain))


def _keep_sharded(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    return ShardedGraph(module, examples).run


def through_dynamo(
    function: Callable[..., Any],
    fullgraph: bool = False,
    backend: Backend = _keep_sharded,
    dynamic: bool | None = False,
) -> Callable[..., Any]:
    """Apply `torch.compile` to `function`. `backend` sees inputs of a tensor subclass as plain tensors."""
    function = sequential.resumable(function)

    # `ShardedGraph` and `trace_subclasses_as_plain` recognise these two functions by name.
    def spmd_call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def spmd(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        patches.allow_specializing(examples)
        return compile_captured(module, examples, lambda plain: backend(module, plain))

    contractions.prepare_opt_einsum()
    patch_dynamo()
    cache_folder.replace_unwritable_cache()  # torch.compile raises if it cannot make the folder
    return torch.compile(_with_own_code(spmd_call), backend=spmd, fullgraph=fullgraph, dynamic=dynamic)


def _with_own_code(function: Any) -> Callable[..., Any]:
    """Copy a function with its code object, by which Dynamo keeps its caches and limits, so that it starts afresh."""
    return types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
