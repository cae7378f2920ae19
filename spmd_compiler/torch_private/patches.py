"""Changes to torch itself, which the whole process sees. docs/api.md lists how long each lasts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist
from torch._ops import OpOverload as Op

from spmd_compiler.errors import SpmdError

_redefining = threading.RLock()


@contextlib.contextmanager
def _redefined(composites: Mapping[Op, Callable[..., Any] | None]) -> Iterator[None]:
    """While tracing, replace ops' definitions above autograd. None restores the op's C++ definition."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    saved = {op: dict(op.py_kernels) for op in composites}

    def install(op: Op, kernels: Mapping[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()

    for op, function in composites.items():
        others = {key: kernel for key, kernel in saved[op].items() if key not in keys}
        install(op, others | (dict.fromkeys(keys, function) if function else {}))
    try:
        yield
    finally:
        for op, kernels in saved.items():
            install(op, kernels)


@contextlib.contextmanager
def redefining(composites: Mapping[Op, Callable[..., Any] | None]) -> Iterator[Callable[[], None]]:
    """The same, for one thread at a time. Yields a function that ends it early, once the graph is traced."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_redefining)
        stack.enter_context(_redefined(composites))
        yield stack.close


_own_limits = {"recompile_limit": 32, "accumulated_recompile_limit": 256}


@contextlib.contextmanager
def with_own_recompile_limits() -> Iterator[None]:
    """They rise with `allow_specializing`. Only a frame with no graph, such as one that logs a loss, reaches them."""
    with torch._dynamo.config.patch(_own_limits):
        try:
            yield
        finally:
            _own_limits.update({name: getattr(torch._dynamo.config, name) for name in _own_limits})


def allow_specializing(examples: Sequence[Any]) -> None:
    """Let every input size have a program of its own, with no drop to eager and no complaint from `mark_dynamic`."""
    # A bare backend is never on the stack when Dynamo checks its limits, so those can only be kept ahead of the need.
    # The factor leaves room for frames that recompile alongside, but have no graph.
    compile_id, config = torch._guards.CompileContext.current_compile_id(), torch._dynamo.config
    needed = 2 * (1 + (getattr(compile_id, "frame_compile_id", None) or 0))
    for name in ("recompile_limit", "accumulated_recompile_limit"):
        if getattr(config, name) < needed:
            setattr(config, name, needed)
    context = torch._guards.TracingContext.try_get()
    for example in examples:
        symbolic = context.tensor_to_context.get(example) if context and isinstance(example, torch.Tensor) else None
        for constraints in (getattr(symbolic, "constraint_sizes", None), getattr(symbolic, "constraint_strides", None)):
            if constraints:
                constraints[:] = [None] * len(constraints)


def compiled_node(outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """Autograd's node for the run of a compiled graph that returned `outputs`, if it has one."""
    upstream = {x.grad_fn for x in inputs if isinstance(x, torch.Tensor)}
    pending = [x.grad_fn for x in outputs if isinstance(x, torch.Tensor)]
    while pending:
        node = pending.pop()
        if node is None or node in upstream:
            continue
        if (function := getattr(node, "_forward_cls", None)) is None:  # a view that was replayed on a true output
            pending += [source for source, _ in node.next_functions]
        elif hasattr(getattr(function, "metadata", None), "num_mutated_inp_runtime_indices"):
            return node
        else:
            raise SpmdError(
                f"torch {torch.__version__} runs a compiled backward through {function.__name__}, which this release "
                "of spmd-compiler does not know, so ranks could not check each other there. Use an older torch."
            )
    return None


def around_backward(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    context: Callable[[Any, Sequence[Any], int], contextlib.AbstractContextManager[None]],
) -> None:
    """Make every backward of the compiled graph that returned `outputs` run inside `context`.

    The context gets autograd's node, the incoming gradients, and the position among them of the first output's.
    """
    if node := compiled_node(outputs, inputs):
        if node._forward_cls.metadata.bw_donated_idxs is None:  # a second backward would take that for "some"
            node._forward_cls.metadata.bw_donated_idxs = []
        node._forward_cls.backward = staticmethod(_inside(context, node._forward_cls))


def skip_backward(node: Any, skips: bool) -> None:
    """For a graph that `around_backward` has seen."""
    if node is not None:
        node.is_skipped = skips


def _inside(context: Callable[..., contextlib.AbstractContextManager[None]], function: Any) -> Callable[..., Any]:
    original, offset = function.backward, function.metadata.num_mutated_inp_runtime_indices

    def backward(ctx: Any, *grads: Any) -> Any:
        if getattr(ctx, "is_skipped", False):
            return (None,) * len(ctx.needs_input_grad)
        with context(ctx, grads[0] if getattr(function, "boxed_grads_call", False) else grads, offset):
            return original(ctx, *grads)

    return backward


def taking_affine_indices_as_they_are(on_cpu: bool) -> contextlib.AbstractContextManager[Any]:
    """To find a loop's strides, the C++ backend has sympy simplify each index. That can take most of its time."""
    from torch._inductor import sizevars

    if not on_cpu or not (original := getattr(sizevars, name := "simplify_index_in_vec_range", None)):
        return contextlib.nullcontext()

    def simplify(index: Any, *args: Any) -> Any:
        is_affine = index.is_Add and all(term.is_Symbol or term == 1 for term in index.as_coefficients_dict())
        return index if is_affine else original(index, *args)

    return mock.patch.object(sizevars, name, simplify)


_shutdown_callback: Callable[[dist.ProcessGroup], None] | None = None


def before_shutdown(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """From now on, `destroy_process_group` tells `callback`, and no earlier one, of each group that it is to end."""
    global _shutdown_callback
    shutdown = dist.ProcessGroup.shutdown

    def announced(group: dist.ProcessGroup) -> None:
        if _shutdown_callback:
            _shutdown_callback(group)
        shutdown(group)

    if _shutdown_callback is None:
        dist.ProcessGroup.shutdown = announced  # type: ignore[method-assign, assignment]
    _shutdown_callback = callback
