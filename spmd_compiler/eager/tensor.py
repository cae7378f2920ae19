"""`Sharded`: the tensor subclass that carries shards between graphs.

It has the shape and strides that one process would see, and no memory of its own. Autograd runs above it, so every rank
records the backward of one process, and any derivative of that is again ops on `Sharded` tensors.

This file has four parts: the class, conversions from and to local tensors, `__torch_function__`, which runs above
autograd, and `__torch_dispatch__`, which runs below it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager import op_calls
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.op_calls import OpCall, apply_views
from spmd_compiler.eager.op_programs import Operand, Signature, results_of
from spmd_compiler.eager.values import Base, Geometry, Input, LocalShard, Value, View
from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import in_order, permuted
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.inputs import LARGE
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.sharding.placements import Layout, describe, split_dims
from spmd_compiler.torch_private import distributed, profiler, pytree, subclasses, tracing
from spmd_compiler.torch_private.schemas import Op
from spmd_compiler.torch_private.subclasses import named_as_tensor

aten = torch.ops.aten
untraced = torch.compiler.disable
# The functions that lead to an op of `REGISTRY.composites`, which must be caught above autograd.
COMPOSITES = (
    F.scaled_dot_product_attention,
    F.multi_head_attention_forward,
    F.adaptive_avg_pool2d,
    F.adaptive_avg_pool3d,
    torch.lstm,
    torch.gru,
    torch.rnn_tanh,
    torch.rnn_relu,
)
_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
SPECIAL_FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # handlers by function, which special_functions.py installs
READ_ONLY_THE_FIRST = {"to", "type_as", "view_as", "expand_as", "reshape_as", "resize_as_"}  # of their tensors
NUMBERS = (int, range, np.ndarray, np.generic)
_RESHAPES = {getattr(torch.ops.prims, name).default for name in ("collapse_view", "split_dim", "squeeze", "view_of")}
WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


@named_as_tensor
class Sharded(subclasses.TracedAsPlain):
    """A tensor whose data is spread over ranks. To the user's code and to Dynamo, it looks like a plain tensor."""

    value: Value
    origin: torch.Tensor | None = None  # the user's tensor, if this one stands for it in a call
    writes_at_origin = 0  # the base's count of writes when it was equal to `origin`
    follows: torch.Tensor | None = None  # the plain tensor, if this one stands for it in a single op

    @staticmethod
    def __new__(cls, value: Value) -> Sharded:
        shape, strides, offset, dtype, device = value.geometry
        tensor = subclasses.new_wrapper(cls, shape, strides, offset, dtype=dtype, device=device)
        tensor.value = value
        return tensor

    @property
    def ranks(self) -> MeshExecutor:
        return self.value.base.ranks

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _handler_of(op)(op, args, kwargs or {})

    @classmethod
    @untraced
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not DTensor and issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # our DTensor subclass unwraps itself, and then calls this again
        if special := SPECIAL_FUNCTIONS.get(function):
            return special(*args, **kwargs or {})
        with subclasses.without_subclass_functions():
            if getattr(function, "__name__", "") == "__get__":
                return function(*args)
            with profiler.profiled(False):
                return _call(function, args, kwargs or {})

    @untraced
    def __repr__(self, *, tensor_contents: Any = None) -> str:
        """Describe the tensor without communicating, so that one rank alone may print it."""
        if (tensor := self._if_replicated()) is not None:
            return repr(tensor)
        part, (shape, _, _, dtype, _) = self.value.part, self.value.geometry
        placed = f", placements=[{describe(part.layout)}]" if part else ""
        return f"tensor(<on {self.ranks.executor.count} ranks>, size={shape}, dtype={dtype}{placed})"

    @untraced
    def __format__(self, spec: str) -> str:
        if (tensor := self._if_replicated()) is not None:
            return format(tensor, spec)
        return format(self.item(), spec) if spec else repr(self)

    def _if_replicated(self) -> torch.Tensor | None:
        """Return the plain tensor if this rank holds all of it."""
        base = self.value.base
        if split_dims(base.part.layout):
            return None
        with subclasses.with_default_keys():
            return apply_views(base.part.tensor, self.value.chain)

    @untraced
    def tolist(self) -> Any:
        return self.ranks.gather(self.value).tolist()

    @untraced
    def numpy(self, *, force: bool = False) -> Any:
        array = whole(self).numpy(force=force)
        array.flags.writeable = False  # it shares no memory with this tensor, so a write would be lost
        return array

    @untraced
    def as_subclass(self, cls: type) -> Any:
        if cls is not torch.Tensor:
            raise SpmdError(
                f"{ir.current_line()} makes a {cls.__name__} of a tensor that lies on several ranks. Do that outside "
                "the compiled call, with a whole tensor."
            )
        with subclasses.without_subclass_functions():
            return aten.alias.default(self)

    @untraced
    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._exported(), memo)

    @untraced
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._exported().__reduce_ex__(protocol)

    def _exported(self) -> torch.Tensor:
        return self.ranks.gather(self.value).detach().requires_grad_(self.requires_grad)


# Conversions between local tensors and `Sharded` ones


class Entrance(torch.autograd.Function):
    """The base of the autograd functions that make `Sharded` tensors of plain ones, which the profiler looks for."""


class _FromPart(Entrance):
    """Like `DTensor.from_local`. Its backward is `to_local_shard`."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, base: Base) -> Sharded:
        ctx.set_materialize_grads(False)
        ctx.ranks, ctx.layout = base.ranks, base.part.layout
        return Sharded(base)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if grad is not None and not split_dims(ctx.layout):
            return whole(grad), None
        return None if grad is None else to_local_shard(grad, ctx.ranks, ctx.layout, agree=True), None


class _ToPart(torch.autograd.Function):
    """Like `DTensor.to_local`. Its backward is `from_local_shard`."""

    @staticmethod
    def forward(ctx: Any, x: Sharded, part: LocalShard, home: Layout) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.place = x.value.geometry, x.ranks, part.layout, home, x.value.base.is_weight
        return part.tensor.detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[Sharded | None, None, None]:
        profiler.unprofile_nodes((node for node, _ in ctx.next_functions), Entrance)
        if grad is None or isinstance(grad, Sharded):
            return grad, None, None
        like, ranks, layout, home, is_weight = ctx.place
        if split_dims(home) and not split_dims(layout):  # each rank is about to use one shard of its own copy
            ranks.executor.check_gradient(grad)
        result = from_local_shard(distributed.waited(grad), ranks, layout, like)
        result.value.base.cut = home if home != layout else None
        result.value.base.is_weight = is_weight
        return result, None, None


def from_local_shard(
    tensor: torch.Tensor, ranks: MeshExecutor, layout: Layout, like: Geometry | None = None
) -> Sharded:
    """Wrap a local tensor as a `Sharded` one, differentiably. `like` gives the global shape, if that differs."""
    geometry = like.dense()._replace(dtype=tensor.dtype) if like else Geometry.of(tensor)
    ranks.remember(geometry.shape, layout)
    base = Base(geometry, LocalShard(tensor.detach(), layout), ranks)
    return _FromPart.apply(tensor, base) if tensor.requires_grad and torch.is_grad_enabled() else Sharded(base)


def to_local_shard(x: torch.Tensor, ranks: MeshExecutor, layout: Layout, agree: bool = False) -> torch.Tensor:
    """Redistribute `x` to `layout` and return the local tensor, differentiably. `agree` makes replicas equal."""
    x = on_ranks(x, ranks)
    if not isinstance(x, Sharded):
        if not split_dims(layout):
            return x
        x = from_local_shard(x, ranks, ranks.whole)
    source = ranks.read_uncut(x.value)
    part, order = ranks.convert(x.value.geometry, source, layout, agree), x.value.geometry.order
    if not permuted(part.tensor, order).is_contiguous():
        part = LocalShard(in_order(part.tensor, order), layout, part.agreed)
    return local_tensor(x, part, source.layout)


def local_tensor(x: Sharded, part: LocalShard, home: Layout) -> torch.Tensor:
    """Return the tensor of `part`, a shard of `x`. Its gradient flows to `x`, redistributed to the layout `home`."""
    return _ToPart.apply(x, part, home) if x.requires_grad and torch.is_grad_enabled() else part.tensor.detach()


def whole(x: torch.Tensor) -> torch.Tensor:
    """Gather a `Sharded` tensor into a plain one, differentiably. Any other is returned as it is."""
    return to_local_shard(x, x.ranks, x.ranks.whole, agree=True) if isinstance(x, Sharded) else x


def as_sharded(x: torch.Tensor, ranks: MeshExecutor) -> Sharded:
    """Return any tensor as a `Sharded` one. A plain one counts as replicated."""
    x = ranks.executor.adopt(x)
    return x if isinstance(x, Sharded) else from_local_shard(x, ranks, ranks.whole)


def ranks_of(x: torch.Tensor) -> MeshExecutor | None:
    return x.ranks if isinstance(x, Sharded) else None


def as_gradient_on(ranks: MeshExecutor | None, grad: torch.Tensor | None) -> torch.Tensor | None:
    """Convert a gradient for a `Sharded` tensor on these ranks, or for a plain one if there are none."""
    if grad is None:
        return None
    return whole(grad) if ranks is None else as_sharded(grad, ranks)


def with_inference_mode_of(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which to make a view of `x`. That of a normal tensor is normal, even in inference mode."""
    is_alike = x.is_inference() == torch.is_inference_mode_enabled()
    return contextlib.nullcontext() if is_alike else torch.inference_mode(x.is_inference())


def on_ranks(x: torch.Tensor, ranks: MeshExecutor) -> torch.Tensor:
    """Return `x` for use on `ranks`. One that another model has left on another mesh is gathered."""
    is_foreign = isinstance(x, Sharded) and x.ranks is not ranks and x.ranks.identity != ranks.identity
    return whole(x) if is_foreign else x


# `__torch_function__`, above autograd


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a torch function on a mix of `Sharded` and plain tensors."""
    tensors = [x for value in (*args, *kwargs.values()) for x in listed(value) if isinstance(x, torch.Tensor)]
    plain = [x for x in tensors if not isinstance(x, Sharded)]
    if plain and (targets := [x for x in written_by(function, args, kwargs) if not isinstance(x, Sharded)]):
        args, kwargs = pytree.tree_map_only(
            Sharded, functools.partial(_gathered_for_a_write, targets[0]), (args, kwargs)
        )
        return function(*args, **kwargs)
    sharded = next((x for x in tensors if isinstance(x, Sharded)), None)
    if sharded is None or function.__name__ == "__set__":
        return function(*args, **kwargs)
    if operands := _plain_operands(function, args, kwargs, plain):
        bases = (x.value.base for x in tensors if isinstance(x, Sharded))
        sharded.ranks.executor.check_operands(operands, any(split_dims(each.cut or each.part.layout) for each in bases))
    entered = {id(x): new for x in plain if (new := _wrapped_if_tracked(x, sharded.ranks)) is not x}

    def swapped(x: Any) -> Any:
        return type(x)(map(swapped, x)) if type(x) in (list, tuple) else entered.get(id(x), x)

    if entered:
        args, kwargs = swapped(tuple(args)), {name: swapped(value) for name, value in kwargs.items()}
    if function in COMPOSITES or (function is F.pad and "circular" in (*args[2:3], kwargs.get("mode"))):
        with pipeline.tracing(), subclasses.python_dispatcher():
            return function(*args, **kwargs)
    result = function(*args, **kwargs)
    for x in plain if entered else ():
        twin = entered.get(id(x))
        if isinstance(twin, Sharded) and twin.value.base.writes:  # the op wrote it, as `embedding` with `max_norm` does
            x.data.copy_(sharded.ranks.executor.export_like(twin.detach(), x))
        if result is twin and type(x) in (torch.Tensor, torch.nn.Parameter):  # returned unchanged, as by `type_as`
            return x
    return result


def _plain_operands(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], plain: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Return the plain tensors whose values the function reads. An index may also be a sequence or an array."""
    if function.__name__ in ("__getitem__", "__setitem__"):
        indices = args[1] if type(args[1]) is tuple else (args[1],)
        sequences = (x for x in indices if isinstance(x, np.ndarray | list | tuple | range))
        numbers = (x for x in sequences if all(isinstance(leaf, NUMBERS) for leaf in pytree.tree_leaves(x)))
        return plain + [torch.from_numpy(np.array(x)) for x in numbers]
    if function.__name__ in READ_ONLY_THE_FIRST:
        return [x for x in plain if x is args[0]]
    if plain and args and type(beta := kwargs.get("beta")) in (int, float) and beta == 0:  # it may be `torch.empty`
        return [x for x in plain if x is not args[0]]
    return plain


def _gathered_for_a_write(target: torch.Tensor, x: Sharded) -> torch.Tensor:
    warn_of_plain_target(target, x)
    return whole(x)


def warn_of_plain_target(target: torch.Tensor, x: Sharded) -> None:
    """Warn that `x` is gathered to be written into the plain tensor `target`, if either is large."""
    if max(x.numel(), target.numel()) >= LARGE and split_dims(x.value.base.part.layout):
        warnings.warn(
            f"At {ir.current_line()}, a split tensor of shape {tuple(x.shape)} is written into a plain one, and so "
            f"becomes whole, as that one of shape {tuple(target.shape)} is. Make it with new_zeros of a split tensor.",
            stacklevel=2,
        )


def listed(value: Any) -> Sequence[Any]:
    """Return a list or tuple as it is, and put anything else into a tuple."""
    return value if type(value) in (list, tuple) else (value,)


def writes_first(name: str) -> bool:
    """Return whether the function of this name writes its first argument."""
    return name in WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))


def written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that a call writes, going by its name and its `out` and `inplace` arguments."""
    is_in_place = writes_first(function.__name__.partition(".")[0]) or kwargs.get("inplace")
    targets = listed(kwargs.get("out", args[0] if is_in_place and args else None))
    return [x for x in targets if isinstance(x, torch.Tensor)]


def _wrapped_if_tracked(x: torch.Tensor, ranks: MeshExecutor) -> torch.Tensor:
    """Wrap a plain tensor that requires grad, so that autograd converts its gradient back to a plain one."""
    x = ranks.executor.adopt(x)
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    if not is_tracked or isinstance(x, Sharded):
        return x
    twin = from_local_shard(x, ranks, ranks.whole)
    twin.follows = x
    twin.value.base.stand_for(twin.value.base.part.tensor)
    return twin


def _current_value(x: Sharded) -> Value:
    """Return the value of `x`. If autograd saved it for a plain tensor, that may have other `.data` by now."""
    if x.follows is not None and x.value.base.memory is not None:
        with subclasses.with_default_keys():
            if not subclasses.share_memory(x.follows, x.value.base.memory):
                return Base(Geometry.of(x.follows), LocalShard(x.follows.detach(), x.ranks.whole), x.ranks)
    return x.value


# `__torch_dispatch__`, below autograd


@functools.cache
def _handler_of(op: Op) -> Callable[[Op, Any, Any], Any]:
    """Choose the function that runs an ATen op on `Sharded` tensors."""
    if op in _READS:
        return _READS[op]
    if REGISTRY.composites.get(op) or subclasses.is_only_composite(op):
        return _decompose  # autograd would have decomposed it, but inference mode skips autograd
    if torch.Tag.inplace_view in op.tags:
        return _change_geometry
    if op.namespace == "c10d":
        return _users_collective
    return _view if op.is_view else _compute


def _decompose(op: Op, args: Any, kwargs: Any) -> Any:
    function = REGISTRY.composites.get(op) or functools.partial(tracing.torch_composite, op)
    return function(*args, **kwargs)


def _compute(op: Op, args: Any, kwargs: Any) -> Any:
    """Run an op that computes or writes data."""
    call, tensors = op_calls.separate_tensors(op, args, kwargs)
    ranks = next(x for x in tensors if isinstance(x, Sharded)).ranks
    with subclasses.with_default_keys():
        if _writes_plain_gradient():
            return call.run([x.ranks.gather(x.value) if isinstance(x, Sharded) else x for x in tensors])
        return _wrapped(ranks.apply(call, [_input(x, ranks) for x in tensors]), tensors)


def _input(x: torch.Tensor, ranks: MeshExecutor) -> Input:
    """Return an operand as `ranks` can use it. One from another mesh is gathered."""
    if not isinstance(x, Sharded):
        return x
    own = x.value.base.ranks
    return _current_value(x) if own is ranks or own.identity == ranks.identity else own.gather(x.value)


def _wrapped(result: Any, operands: list[torch.Tensor]) -> Any:
    """Turn the result of a mesh executor's `apply` into tensors."""
    if isinstance(result, Base):
        return Sharded(result)
    if isinstance(result, Operand):
        return operands[result.position]
    return type(result)(_wrapped(each, operands) for each in result) if type(result) in (list, tuple) else result


def _writes_plain_gradient() -> bool:
    """Return whether autograd is accumulating into a plain leaf. A custom function may hand it a `Sharded` one."""
    leaf = subclasses.leaf_being_accumulated()
    return leaf is not None and not isinstance(leaf, Sharded)


def _view(op: Op, args: Any, kwargs: Any) -> Any:
    """Record a view op without running it. The view's shard is computed when an op reads it."""
    call, (x, *others) = op_calls.separate_tensors(op, args, kwargs)
    if others or _writes_plain_gradient():
        return _compute(op, args, kwargs)
    value = _current_value(x)
    with with_inference_mode_of(x) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        if op is aten.detach.default or op is aten.alias.default:
            return Sharded(value)
        if calls := op_calls.single_views(call, value.geometry.shape):
            _geometry_of(call, value)  # refuses wrong sizes
        return Sharded(_viewed(value, call)) if calls is None else [Sharded(_viewed(value, each)) for each in calls]


def _geometry_of(call: OpCall, value: Value) -> Geometry:
    results = results_of(Signature(call, (value.geometry,)))
    assert results is not None
    return results.leaves[0]


def _viewed(value: Value, call: OpCall) -> Value:
    geometry = _geometry_of(call, value)
    if call.op is aten.as_strided.default:  # it reads the base's memory, whatever view it is called on
        value, call = value.base, OpCall(call.op, (op_calls.TENSOR, *geometry[:3]))
    if call.op in _RESHAPES:  # a write through it needs a view whose inverse torch knows
        call = OpCall(aten.view.default, (op_calls.TENSOR, geometry.shape))
    return View(geometry, value.base, value, call)


def _change_geometry(op: Op, args: Any, kwargs: Any) -> Any:
    """Run an op such as `unsqueeze_`, by making the tensor stand for a view of its old value."""
    x, name = args[0], op.overloadpacket.__name__.removesuffix("_")
    overload = "int" if name == "transpose" else op.__name__.partition(".")[2]
    view: Any = getattr(getattr(aten, name, None), overload, None)  # the op's out-of-place form
    if op is aten.resize_.default and tuple(args[1]) == x.value.geometry.shape:
        return x
    if not isinstance(x, Sharded) or not getattr(view, "is_view", False):
        raise SpmdError(f"{op} at {ir.current_line()} replaces the memory of a tensor. Assign a new tensor instead.")
    become(x, _view(view, args, kwargs).value)
    return x


def become(x: Sharded, value: Value) -> None:
    """Make `x` stand for another value, with that value's shape and strides."""
    x.value = value
    subclasses.set_geometry(x, *value.geometry[:3])


def _users_collective(op: Op, args: Any, kwargs: Any) -> Any:
    """Run the user's own collective on a replicated tensor, and refuse it on a sharded one."""

    def held(x: Sharded) -> torch.Tensor:
        if x.value.base.is_held and (memory := x._if_replicated()) is not None:
            return memory
        if not isinstance(x.value, Base) or split_dims(x.value.part.layout):
            raise SpmdError(
                f"{op} at {ir.current_line()} sends a tensor that is split over ranks. Reduce it first, or send "
                "its to_local() outside the compiled model."
            )
        x.value.part, x.value.writes = LocalShard(x.value.part.tensor.clone(), x.value.part.layout), x.value.writes + 1
        return x.value.part.tensor

    args, kwargs = pytree.tree_map_only(Sharded, held, (args, kwargs))
    return op(*args, **kwargs)


def _item(op: Op, args: Any, kwargs: Any) -> Any:
    with subclasses.with_default_keys():
        return args[0].ranks.gather(args[0].value).item()


def _equal(op: Op, args: Any, kwargs: Any) -> bool:
    return args[0].shape == args[1].shape and bool(aten.eq(*args).all())


def _allclose(op: Op, args: Any, kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


# Ops that return a Python value.
_READS = {aten._local_scalar_dense.default: _item, aten.equal.default: _equal, aten.allclose.default: _allclose}
