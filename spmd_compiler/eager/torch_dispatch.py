"""`Sharded.__torch_dispatch__`, which runs below autograd. It records views, and gives other ops to the executor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager import op_calls
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.op_calls import OpCall
from spmd_compiler.eager.op_programs import Operand, Signature, results_of
from spmd_compiler.eager.tensor import Sharded, become, if_replicated, untraced, with_inference_mode_of
from spmd_compiler.eager.values import Base, Geometry, Input, LocalShard, Value, View
from spmd_compiler.errors import SpmdError
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import pytree, subclasses, tracing
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
_RESHAPES = {getattr(torch.ops.prims, name).default for name in ("collapse_view", "split_dim", "squeeze", "view_of")}


@untraced
def _torch_dispatch(cls: type[Sharded], op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return _handler_of(op)(op, args, kwargs or {})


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
        if _writes_plain_gradient() and not (op is aten.add_.Tensor and isinstance(args[0], Sharded)):
            return call.run([x.ranks.gather(x.spmd_value) if isinstance(x, Sharded) else x for x in tensors])
        return _wrapped(ranks.apply(call, [_input(x, ranks) for x in tensors]), tensors)


def _input(x: torch.Tensor, ranks: MeshExecutor) -> Input:
    """Return an operand as `ranks` can use it. One from another mesh is gathered."""
    if isinstance(x, DTensor):  # autograd may add such a gradient to one of ours
        with torch.no_grad():
            x = ranks.executor.adopt(x)
    if not isinstance(x, Sharded):
        return x
    own = x.spmd_value.base.ranks
    return _current_value(x) if own is ranks or own.identity == ranks.identity else own.gather(x.spmd_value)


def _current_value(x: Sharded) -> Value:
    """Return the value of `x`. If autograd saved it for a plain tensor, that may have other `.data` by now."""
    if x.spmd_follows is not None and x.spmd_value.base.memory is not None:
        with subclasses.with_default_keys():
            if not subclasses.share_memory(x.spmd_follows, x.spmd_value.base.memory):
                return Base(Geometry.of(x.spmd_follows), LocalShard(x.spmd_follows.detach(), x.ranks.whole), x.ranks)
    return x.spmd_value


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
    if op is aten.resize_.default and tuple(args[1]) == x.spmd_value.geometry.shape:
        return x
    if not isinstance(x, Sharded) or not getattr(view, "is_view", False):
        raise SpmdError(f"{op} at {ir.current_line()} replaces the memory of a tensor. Assign a new tensor instead.")
    become(x, _view(view, args, kwargs).spmd_value)
    return x


def _users_collective(op: Op, args: Any, kwargs: Any) -> Any:
    """Run the user's own collective on a replicated tensor, and refuse it on a sharded one."""

    def held(x: Sharded) -> torch.Tensor:
        if x.spmd_value.base.is_held and (memory := if_replicated(x)) is not None:
            return memory
        if not isinstance(x.spmd_value, Base) or split_dims(x.spmd_value.part.layout):
            raise SpmdError(
                f"{op} at {ir.current_line()} sends a tensor that is split over ranks. Reduce it first, or send "
                "its to_local() outside the compiled model."
            )
        x.spmd_value.part, x.spmd_value.writes = (
            LocalShard(x.spmd_value.part.tensor.clone(), x.spmd_value.part.layout),
            x.spmd_value.writes + 1,
        )
        return x.spmd_value.part.tensor

    args, kwargs = pytree.tree_map_only(Sharded, held, (args, kwargs))
    return op(*args, **kwargs)


def _item(op: Op, args: Any, kwargs: Any) -> Any:
    with subclasses.with_default_keys():
        return args[0].ranks.gather(args[0].spmd_value).item()


def _equal(op: Op, args: Any, kwargs: Any) -> bool:
    return args[0].shape == args[1].shape and bool(aten.eq(*args).all())


def _allclose(op: Op, args: Any, kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


# Ops that return a Python value.
_READS = {aten._local_scalar_dense.default: _item, aten.equal.default: _equal, aten.allclose.default: _allclose}


def install() -> None:
    """Give `Sharded` its `__torch_dispatch__`."""
    Sharded.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment, method-assign]
