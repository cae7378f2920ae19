"""Changes to torch itself, which the whole process sees. docs/api.md lists how long each lasts."""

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
from spmd_compiler.torch_private.subclasses import is_lazy

_redefining = threading.RLock()


@contextlib.contextmanager
def redefining(composites: Mapping[Op, Callable[..., Any] | None]) -> Iterator[Callable[[], None]]:
    """Replace ops' definitions above autograd, for tracing. None restores the op's C++ definition.

    Torch decomposes ops such as attention and upsampling before any graph records them, which hides the structure
    that their sharding rules need. It has no public way to stop that, so this edits `py_kernels`, one thread at a
    time. It yields a function that leaves the context early, once the graph is traced.
    """
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)

    def install(op: Op, kernels: Mapping[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()

    with contextlib.ExitStack() as stack:
        stack.enter_context(_redefining)
        for op, function in composites.items():
            saved = dict(op.py_kernels)
            stack.callback(install, op, saved)
            others = {key: kernel for key, kernel in saved.items() if key not in keys}
            install(op, others | (dict.fromkeys(keys, function) if function else {}))
        yield stack.close


_own_limits = {"recompile_limit": 32, "accumulated_recompile_limit": 256}


@contextlib.contextmanager
def with_own_dynamo_settings(sizes_vary: bool = False) -> Iterator[None]:
    """Give Dynamo our own recompile limits, so that `allow_specializing` does not raise the user's for good.

    Only a frame with no graph, such as one that logs a loss, ever reaches them. Until `sizes_vary` from call to call,
    nothing becomes symbolic, even in a function that serves layers of many sizes. A float never does.
    """
    settings = {"specialize_float": True} | ({} if sizes_vary else {"automatic_dynamic_shapes": False})
    with torch._dynamo.config.patch(_own_limits | settings):
        try:
            yield
        finally:
            _own_limits.update({name: getattr(torch._dynamo.config, name) for name in _own_limits})


def allow_specializing(examples: Sequence[Any]) -> None:
    """Let every input size get a program of its own, by raising Dynamo's limits and dropping `mark_dynamic`'s claims.

    At its recompile limit Dynamo would run the model eagerly, unsharded. It raises if a marked size is specialized.
    """
    # The backend is not on the stack when Dynamo checks its limits, so they must be raised in advance.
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
    """Find the autograd node of the compiled graph that returned `outputs`, or None if it has none."""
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
) -> Any:
    """Make the backward of the run that returned `outputs` run inside `context`. Return that run's autograd node.

    Autograd's hooks cannot enclose a backward or see its errors, so this patches AOTAutograd's generated function.
    The context gets the autograd node, the incoming gradients, and the index among them of the first output's.
    """
    if node := compiled_node(outputs, inputs):
        node.spmd_context, function = context, node._forward_cls
        if not getattr(function, "spmd_is_patched", False):
            if function.metadata.bw_donated_idxs is None:  # a second backward would take that for "some"
                function.metadata.bw_donated_idxs = []
            function.backward, function.spmd_is_patched = staticmethod(_inside_context(function)), True
    return node


def can_go_backward(node: Any) -> bool:
    """Return whether no tensor that this node has saved has been written since."""
    try:
        return node is None or node.saved_tensors is not None
    except RuntimeError:
        return False


def skip_backward(node: Any, skips: bool) -> None:
    """Set whether this node's backward returns no gradients, without running. It needs `around_backward` first."""
    if node is not None:
        node.is_skipped = skips


def _inside_context(function: Any) -> Callable[..., Any]:
    original, offset = function.backward, function.metadata.num_mutated_inp_runtime_indices

    def backward(ctx: Any, *grads: Any) -> Any:
        if getattr(ctx, "is_skipped", False):
            return (None,) * len(ctx.needs_input_grad)
        is_boxed = getattr(function, "boxed_grads_call", False)  # then the list is emptied, to free each gradient early
        given = grads[0] if is_boxed else list(grads)
        given[:] = map(_resolved, given)
        with ctx.spmd_context(ctx, given, offset):
            return original(ctx, given) if is_boxed else original(ctx, *given)

    return backward


def _resolved(grad: Any) -> Any:
    """Put a lazy gradient's values in memory, where the compiled backward reads them."""
    return grad.clone() if torch.is_tensor(grad) and is_lazy(grad) else grad


def skipping_affine_simplification(on_cpu: bool) -> contextlib.AbstractContextManager[Any]:
    """Skip the C++ backend's sympy simplification of indices that are affine already. It can take most of a compile."""
    from torch._inductor import sizevars

    name = "simplify_index_in_vec_range"
    original = getattr(sizevars, name, None)
    if not on_cpu or original is None:
        return contextlib.nullcontext()

    def simplify(index: Any, *args: Any) -> Any:
        is_affine = index.is_Add and all(term.is_Symbol or term == 1 for term in index.as_coefficients_dict())
        return index if is_affine else original(index, *args)

    return mock.patch.object(sizevars, name, simplify)


LARGE_BUFFER_BYTES = 64 << 20  # a kernel takes far longer to fill it than the host to allocate it


def freeing_large_buffers(on_cpu: bool) -> contextlib.AbstractContextManager[Any]:
    """Stop Inductor from keeping a GPU's large buffer for a later result. It overlooks the workspaces in between."""
    from torch._inductor.codegen.wrapper import AllocateLine

    original = AllocateLine.should_reuse_buffer

    def should_reuse(self: Any, free_line: Any, size: int) -> bool:
        is_next = free_line.scheduler_node_index + 1 == self.scheduler_node_index
        return (is_next or size < LARGE_BUFFER_BYTES) and original(self, free_line, size)

    return contextlib.nullcontext() if on_cpu else mock.patch.object(AllocateLine, "should_reuse_buffer", should_reuse)


def selecting_unsigned_integers() -> contextlib.AbstractContextManager[Any]:
    """Let the C++ backend compile a `where` of uint16 and wider. It would promote those with the mask, which raises."""
    from torch._inductor.codegen.common import DataTypePropagation, OptimizationContext

    original = DataTypePropagation.deduce_node_dtype_by_inputs

    def deduce(self: Any, node: Any) -> Any:
        dtypes = {getattr(each.meta.get(OptimizationContext.key), "dtype", None) for each in node.all_input_nodes}
        unsigned = dtypes & {torch.uint16, torch.uint32, torch.uint64}
        return unsigned.pop() if node.target == "where" and unsigned else original(self, node)

    return mock.patch.object(DataTypePropagation, "deduce_node_dtype_by_inputs", deduce)


_shutdown_callback: Callable[[dist.ProcessGroup], None] | None = None


def before_shutdown(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """Make `destroy_process_group` call `callback` before it ends each group. This replaces any earlier callback.

    NCCL's shutdown hangs while CUDA graphs hold its calls, and torch has no hook in which to release them.
    """
    global _shutdown_callback
    shutdown = dist.ProcessGroup.shutdown

    def announced(group: dist.ProcessGroup) -> None:
        if _shutdown_callback:
            _shutdown_callback(group)
        shutdown(group)

    if _shutdown_callback is None:
        dist.ProcessGroup.shutdown = announced  # type: ignore[method-assign, assignment]
    _shutdown_callback = callback
