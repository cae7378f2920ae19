"""`OpCall`: an ATen op with its arguments but without its tensors, in a hashable form that can key a cache."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from spmd_compiler.rules.registry import is_random
from spmd_compiler.torch_private import pytree, schemas, subclasses
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
TENSOR = ...  # stands for the next operand
RUNNING_STATISTICS = ("running_mean", "running_var")
_is_random = functools.cache(is_random)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)


class _Number(str):
    """Keys a number by its text. To Python, 1, 1.0 and True are equal, so are 0.0 and -0.0, and NaN is not."""

    value: complex


def _number(value: complex) -> _Number:
    number = _Number(repr(value))
    number.value = value
    return number


_FALSE, _TRUE = _number(False), _number(True)


class OpCall(NamedTuple):
    op: Op
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()

    def arguments(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the args and kwargs, with `operands` in the places of the tensors."""
        remaining = iter(operands)
        return _thawed(self.args, remaining), {name: _thawed(value, remaining) for name, value in self.kwargs}

    def run(self, operands: Sequence[Any]) -> Any:
        args, kwargs = self.arguments(operands)
        return self.op(*args, **kwargs)


def apply_views(x: Any, views: Sequence[OpCall]) -> Any:
    """Apply a chain of view ops to a tensor."""
    for view in views:
        x = view.run([x])
    return x


def separate_tensors(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[OpCall, list[Any]]:
    """Split a call into an `OpCall` and the list of its tensors, in order."""
    operands: list[Any] = []
    frozen = _frozen(args, operands)
    return OpCall(op, frozen, tuple(zip(kwargs, _frozen(kwargs.values(), operands))) if kwargs else ()), operands


def _frozen(values: Iterable[Any], operands: list[Any]) -> tuple[Any, ...]:
    frozen = []
    for value in values:
        if (kind := type(value)) is int or value is None:
            pass
        elif kind is bool:
            value = _TRUE if value else _FALSE
        elif isinstance(value, (list, tuple)):
            value = _frozen(value, operands)
        elif isinstance(value, torch.Tensor):
            operands.append(value)
            value = TENSOR
        elif isinstance(value, (float, complex)):
            value = _number(value)
        frozen.append(value)
    return tuple(frozen)


def _thawed(value: Any, operands: Iterator[Any]) -> Any:
    if isinstance(value, tuple):
        return [_thawed(each, operands) for each in value]
    if value is TENSOR:
        return next(operands)
    return value.value if isinstance(value, _Number) else value


class _Position(NamedTuple):
    at: int


def _bound(call: OpCall) -> dict[str, Any]:
    """Return the arguments by parameter name, with a `_Position` for each tensor."""
    count = sum(leaf is TENSOR for leaf in pytree.tree_leaves((call.args, call.kwargs)))
    return schemas.bind(call.op, *call.arguments([_Position(at) for at in range(count)]))


@functools.cache
def may_write(op: Op) -> bool:
    return schemas.is_mutable(op) or _hides_writes(op)


def has_generator(call: OpCall) -> bool:
    return _is_random(call.op) and any(isinstance(x, torch.Generator) for x in pytree.tree_leaves(call))


def _hides_writes(op: Op) -> bool:
    """Return whether `op` is a batch norm, whose schema does not declare that it updates its running statistics."""
    return op.overloadpacket in (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)


@functools.lru_cache(maxsize=4096)
def written_positions(call: OpCall) -> tuple[int, ...]:
    """Return the positions, among the call's tensors, of those that it writes in place."""
    names, bound = subclasses.written_names(call.op), _bound(call)
    if _hides_writes(call.op) and bound["training"]:
        names += RUNNING_STATISTICS
    values = (value for name in names for value in (bound[name] if isinstance(bound[name], list) else [bound[name]]))
    return tuple(value.at for value in values if isinstance(value, _Position))


def single_views(call: OpCall, shape: Sequence[int]) -> list[OpCall] | None:
    """Rewrite `split` or `unbind` of a tensor of `shape` as one view op for each result. None for other ops."""
    if call.op not in _SPLITS:
        return None
    given = _bound(call)
    dim, size = given["dim"], shape[given["dim"]]
    if call.op is aten.unbind.int:
        return [OpCall(aten.select.int, (TENSOR, dim, index)) for index in range(size)]
    if call.op is aten.split.Tensor:
        spans = [(start, start + given["split_size"]) for start in range(0, size or 1, given["split_size"] or 1)]
    else:
        spans = list(zip(accumulate([0, *given["split_sizes"]]), accumulate(given["split_sizes"])))
    return [OpCall(aten.slice.Tensor, (TENSOR, dim, *span)) for span in spans]
