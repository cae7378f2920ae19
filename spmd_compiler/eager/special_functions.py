"""Handlers for torch functions on `Sharded` tensors that are no ATen ops: autograd's, and those that leave torch.

Inside a call, a `Sharded` tensor may stand for a tensor of the user's, its origin. Gradients and `requires_grad` must
then reach that tensor, as they would in one process.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from spmd_compiler import ir, package
from spmd_compiler.eager import tensor, torch_function
from spmd_compiler.eager.builtin_type import redirect_type
from spmd_compiler.eager.tensor import Sharded, as_sharded, from_local_shard, whole
from spmd_compiler.eager.torch_function import listed
from spmd_compiler.errors import SpmdError
from spmd_compiler.ir.fallbacks import Fallback
from spmd_compiler.planner import pins
from spmd_compiler.sharding.chunk_layouts import chunk_layout
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import autograd_engine, profiler, subclasses
from spmd_compiler.torch_private.dynamo import hides_its_history

Tensor: Any = torch.Tensor
_searched_hooks: set[Any] = set()


def _differentiate(function: Callable[..., Any], outputs: Any, grads: Any, inputs: Any) -> Any:
    """Call autograd's `function` with graph edges in place of `Sharded` tensors, and with matching gradients.

    That ends the recursion without switching `__torch_function__` off, which Python code in the backward still needs.
    """
    outputs = list(listed(outputs))
    grads = list(grads) if isinstance(grads, list | tuple) else [grads] * len(outputs)
    for at, (output, grad) in enumerate(zip(outputs, grads)):
        if not isinstance(output, Sharded):
            grads[at] = grad if grad is None else whole(grad)
            continue
        if not output.requires_grad:
            raise RuntimeError(f"element {at} of tensors does not require grad and does not have a grad_fn")
        if grad is None and (output.numel() != 1 or not output.is_floating_point()):
            raise RuntimeError("grad can be implicitly created only for real scalar outputs")
        grads[at] = as_sharded(torch.ones_like(output) if grad is None else grad, output.ranks)
    profiler.unprofile_nodes((x.grad_fn for x in outputs if isinstance(x, Sharded)), tensor.Entrance)
    return function(list(map(_edge, outputs)), grads, None if inputs is None else list(map(_edge, inputs)))


def _edge(x: Any) -> Any:
    return get_gradient_edge(x) if isinstance(x, Sharded) else x


def _origin(x: Any) -> torch.Tensor | None:
    """Return the user's tensor, if `x` stands for it and no write has given `x` another history."""
    if not isinstance(x, Sharded) or (origin := x.spmd_origin) is None:
        return None
    if x.spmd_value.base.writes == x.spmd_writes_at_origin:
        return origin
    if not origin.requires_grad or hides_its_history(origin) or hides_its_history(x):
        return None
    # A write through `.data` or under no_grad leaves the history as it is, and a leaf allows no other.
    return origin if origin.is_leaf or autograd_engine.is_made_by(x, tensor.Entrance) else None


def _needs_origin(x: Any, outputs: Sequence[Any]) -> bool:
    """Return whether a backward must go on from `x` to its origin: a hook waits there, or another path ends there."""
    if (origin := _origin(x)) is None or not (origin.requires_grad and x.requires_grad):
        return False
    if origin.retains_grad or autograd_engine.has_hooks(origin):
        return True
    goal, seen = get_gradient_edge(origin), {x.grad_fn, None}
    pending: list[Any] = [get_gradient_edge(y)[:2] for y in outputs if torch.is_tensor(y) and y.requires_grad]
    while pending:
        node, number = pending.pop()
        if node is goal.node and number == goal.output_nr:
            return True
        if node not in seen:
            seen.add(node)
            pending += node.next_functions
    return False


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, materialize_grads: bool = False, **options: Any) -> Any:
    """Run `torch.autograd.grad`. Each gradient is `Sharded` if its input is, and plain otherwise."""

    def run(edges: Any, grads: Any, sources: Any) -> Any:
        return torch.autograd.grad(edges, sources, grads, **options)

    if options.pop("is_grads_batched", False):  # vmap cannot see through the ranks
        options["retain_graph"], rows = True, zip(*listed(grad_outputs))
        each_row = [grad(outputs, inputs, row, materialize_grads, **options) for row in rows]
        return tuple(None if each[0] is None else torch.stack(each) for each in zip(*each_row))
    options |= {"allow_unused": True} if materialize_grads else {}
    sources = [x.spmd_origin if _needs_origin(x, listed(outputs)) else x for x in listed(inputs)]
    found = []
    for x, each in zip(listed(inputs), _differentiate(run, outputs, grad_outputs, sources)):
        if each is None:
            found.append(torch.zeros_like(x) if materialize_grads else None)
        else:
            found.append(as_sharded(each, x.ranks) if isinstance(x, Sharded) else whole(each))
    return tuple(found)


def backward(tensors: Any, grad_tensors: Any = None, *flags: Any, inputs: Any = None, **options: Any) -> None:
    """Run `torch.autograd.backward` or `Tensor.backward`."""

    def run(edges: Any, grads: Any, sources: Any) -> None:
        torch.autograd.backward(edges, grads, *flags, **options | {"inputs": sources})

    if inputs is not None:
        inputs = [x if _origin(x) is None else x.spmd_origin for x in listed(inputs)]
        for x in inputs:
            if isinstance(x, Sharded) and not x.is_leaf:
                x.retain_grad()
    _differentiate(run, tensors, options.pop("gradient", grad_tensors), inputs)


class Follow(torch.autograd.Function):
    """Makes the gradient of `x` flow to `source` from now on."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, grad


def _require_grad(x: Sharded, requires_grad: bool = True) -> torch.Tensor:
    """Set `requires_grad`, on the user's tensor too if `x` stands for one."""
    with subclasses.without_subclass_functions():
        if (origin := _origin(x)) is None:
            return Tensor.requires_grad_(x, requires_grad)
        origin.requires_grad_(requires_grad)
        if requires_grad == x.requires_grad:
            return x
        return follow_origin(x) if requires_grad else x.detach_()


def follow_origin(x: Sharded) -> torch.Tensor:
    """Make the gradient of `x` flow to the user's tensor from now on, by a new edge."""
    assert x.spmd_origin is not None
    with subclasses.without_subclass_functions(), torch.enable_grad():
        return Follow.apply(x.detach_(), as_sharded(x.spmd_origin, x.ranks))


def _register_hook(x: Sharded, hook: Callable[..., Any]) -> Any:
    """Register a hook, on the user's tensor if `x` stands for one. That one's gradient may also come from outside."""
    redirect_type([hook], _searched_hooks)
    if (origin := _origin(x)) is None:
        autograd_engine.note_hook(x)
        with subclasses.without_subclass_functions():
            return Tensor.register_hook(x, hook)
    executor = x.ranks.executor

    @tensor.untraced
    def run(grad: torch.Tensor) -> torch.Tensor | None:
        result = hook(grad)
        return executor.export_like(result, grad) if isinstance(result, Sharded) else result

    return origin.register_hook(run)


def _register_post_accumulate_grad_hook(x: Sharded, hook: Callable[..., Any]) -> Any:
    if (origin := _origin(x)) is not None:
        return origin.register_post_accumulate_grad_hook(hook)
    with subclasses.without_subclass_functions():
        return Tensor.register_post_accumulate_grad_hook(x, hook)


def _retain_grad(x: Sharded) -> None:
    if (origin := _origin(x)) is not None:
        return origin.retain_grad()
    with subclasses.without_subclass_functions():
        return Tensor.retain_grad(x)


def _get_grad(x: Sharded) -> torch.Tensor | None:
    with subclasses.without_subclass_functions():
        if x.spmd_origin is None or not (x.spmd_origin.is_leaf or x.spmd_origin.retains_grad):
            return x.grad
    return None if x.spmd_origin.grad is None else x.ranks.executor.adopt(x.spmd_origin.grad)


def _ask_origin(name: str, x: Sharded) -> Any:
    """Tell the user's code the history of the user's tensor. Ours and Dynamo's must learn that of `x`."""
    if (origin := _origin(x)) is not None and _asks_for_the_user(package.caller().f_code):
        return getattr(origin, name)
    with subclasses.without_subclass_functions():
        return getattr(x, name)


def _asks_for_the_user(code: types.CodeType) -> bool:
    return ir.is_users_file(code.co_filename) or code is torch.nn.Module.register_parameter.__code__


def _set_grad(x: torch.Tensor, grad: torch.Tensor | None) -> None:
    if isinstance(x, Sharded) and x.spmd_origin is not None:
        x.spmd_origin.grad = None if grad is None else x.ranks.executor.export_like(grad, x.spmd_origin)
        return
    if grad is not None:
        grad = as_sharded(grad, x.ranks) if isinstance(x, Sharded) else whole(grad)
    with subclasses.without_subclass_functions():
        x.grad = grad


def _pin(x: Sharded, axes: tuple[Any, ...]) -> torch.Tensor:
    """Run `spmd_compiler.pin` outside a graph: redistribute a view of `x`, and move its gradient back."""
    dims = pins.checked_dims(axes, tuple(x.shape), x.ranks.mesh, ir.current_line())
    layout, ranks = chunk_layout(x.shape, dims, x.ranks.mesh), x.ranks
    view: Any = x.view_as(x)  # a write to either must reach the other
    source = ranks.read(view.spmd_value)
    view.spmd_value.part, home = ranks.convert(view.spmd_value.geometry, source, layout), source.layout
    ranks.remember(tuple(x.shape), layout)

    def moved_back(grads: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor] | None:
        if not isinstance(grad := grads[0], Sharded):
            return None
        return (from_local_shard(tensor.to_local_shard(grad, ranks, home), ranks, home, grad.spmd_value.geometry),)

    if view.grad_fn is not None:  # with a tensor's hook, the view could not be returned in its base's memory
        view.grad_fn.register_prehook(moved_back)
    return view


def _as_number(convert: Callable[[torch.Tensor], Any]) -> Callable[[Sharded], Any]:
    """Make the handler for `item`, `float` and their like. It gathers the one element itself.

    Dispatch would not do, since `torch.tensor([x.mean()])` reads its elements with subclass dispatch switched off.
    """

    def read(x: Sharded) -> Any:
        with subclasses.with_default_keys():
            return convert(x.ranks.gather(x.spmd_value) if x.numel() == 1 else torch.empty(x.shape, device="meta"))

    return read


def _pack_padded_sequence(x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, ...]:
    """Pack a gathered copy. Recurrent layers and this op's backward read the memory of the batch sizes."""
    if isinstance(x, Sharded) and split_dims(x.ranks.read(x.spmd_value).layout):
        remedy = "Run the layer on the padded batch, and mask its results."
        x.ranks.report([Fallback("", "pack_padded_sequence", ir.current_line(), x.nbytes, remedy)])
    return subclasses.pack_padded_sequence(whole(x), whole(lengths), batch_first)


def _new_tensor(x: Sharded, data: Any, dtype: Any = None, device: Any = None, **options: Any) -> torch.Tensor:
    return torch.tensor(data, dtype=dtype or x.dtype, device=device or x.device, **options)


def _cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _while_loop(condition: Callable[..., Any], body: Callable[..., Any], carried: Any, others: Sequence[Any]) -> Any:
    while condition(*carried, *others):
        carried = body(*carried, *others)
    return carried


def _refuse_memory(x: Sharded, *_: Any, **__: Any) -> None:
    raise SpmdError(f"{ir.current_line()} asks for the memory of a tensor that lies on several ranks. Use numpy().")


def install() -> None:
    """Register the handlers with `Sharded.__torch_function__`."""
    numbers = (Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__, Tensor.item)
    torch_function.SPECIAL_FUNCTIONS.update({each: _as_number(each) for each in numbers})
    torch_function.SPECIAL_FUNCTIONS.update(
        {
            torch.autograd.grad: grad,
            torch.autograd.backward: backward,
            Tensor.backward: backward,
            Tensor.requires_grad_: _require_grad,
            Tensor.requires_grad.__set__: _require_grad,
            Tensor.register_hook: _register_hook,
            Tensor.register_post_accumulate_grad_hook: _register_post_accumulate_grad_hook,
            Tensor.retain_grad: _retain_grad,
            Tensor.grad.__get__: _get_grad,
            Tensor.grad.__set__: _set_grad,
            **{getattr(Tensor, name).__get__: functools.partial(_ask_origin, name) for name in ("is_leaf", "grad_fn")},
            Tensor.new_tensor: _new_tensor,
            subclasses.pack_padded_sequence: _pack_padded_sequence,
            Tensor.record_stream: lambda *_: None,
            **dict.fromkeys((Tensor.__dlpack__, Tensor.apply_, Tensor.map_, Tensor.map2_), _refuse_memory),
            pins.pin: _pin,
            torch.ops.higher_order.cond: _cond,
            torch.ops.higher_order.while_loop: _while_loop,
        }
    )
