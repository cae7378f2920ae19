"""Bound the result of a pointwise op from the bounds of its operands. Booleans count as 0 and 1.

An interval says nothing of NaN. `number_for_nan` lists the ops that make a number of it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

Interval = tuple[Any, Any]  # the least and the greatest value, as arrays whose last axis has an entry for each box
ANY: Interval = -np.inf, np.inf


def hull(*intervals: Interval) -> Interval:
    least, greatest = zip(*intervals)
    return functools.reduce(np.minimum, least), functools.reduce(np.maximum, greatest)


def only_where(condition: Any, x: Interval) -> Interval:
    """Restrict an interval to some boxes. Elsewhere it is empty, and adds nothing to a `hull`."""
    return np.where(condition, x[0], np.inf), np.where(condition, x[1], -np.inf)


def in_type(x: Interval, dtype: torch.dtype, is_computed: bool, wraps: bool) -> Interval:
    """Widen an interval to leave room for a float's rounding, and for an integer's overflow, which `wraps` or not."""
    least, greatest = np.where(np.isnan(x[0]), -np.inf, x[0]), np.where(np.isnan(x[1]), np.inf, x[1])
    if dtype == torch.bool:
        return _truth((least, greatest))
    if dtype.is_floating_point:
        slack = 4 * torch.finfo(dtype).eps * is_computed
        return as_rounded((least * (1 - slack * np.sign(least)), greatest * (1 + slack * np.sign(greatest))), [dtype])
    low, high = map((least + greatest).dtype.type, (torch.iinfo(dtype).min, torch.iinfo(dtype).max))
    if wraps:
        laps = 1 * (greatest < low) - (least > high)
        least, greatest = least + laps * (high - low + 1), greatest + laps * (high - low + 1)
    overflows = (least < low) | (greatest > high)
    return np.where(overflows, low, np.trunc(least)), np.where(overflows, high, np.trunc(greatest))


def number_for_nan(name: str, source: torch.dtype, result: torch.Tensor, given: Mapping[str, Any]) -> Interval | None:
    """Return what an op gives for a NaN of type `source`, or None if that is NaN again."""
    if name in ("le", "lt", "ge", "gt", "eq", "ne", "sign", "isnan", "logical_not"):
        return (float(name in ("ne", "isnan")),) * 2
    if name == "nan_to_num":
        return (given["nan"] or 0.0,) * 2
    if result.is_floating_point():
        return None
    if result.dtype == torch.bool:
        return 0.0, 1.0
    # C++ leaves this cast to the processor; for a GPU's, see `cvt` in the PTX manual. A long double holds any int64.
    if result.is_cpu:
        return (np.longdouble(torch.tensor(math.nan).to(result.dtype).item()),) * 2
    is_least = result.dtype == torch.int64 or (result.dtype, source) == (torch.int32, torch.float64)
    return (np.longdouble(torch.iinfo(result.dtype).min if is_least else 0),) * 2


def as_rounded(x: Interval, dtypes: Iterable[torch.dtype]) -> Interval:
    """Widen an interval to hold its values as rounded to each of these types."""
    narrow = [dtype for dtype in dtypes if dtype.is_floating_point and dtype != torch.float64]
    ends = [torch.tensor(np.array(end, np.float64)) for end in x] if narrow else []
    return hull(x, *((ends[0].to(dtype).double().numpy(), ends[1].to(dtype).double().numpy()) for dtype in narrow))


def _truth(x: Interval) -> Interval:
    return 1.0 * ((x[0] > 0) | (x[1] < 0)), 1.0 * ((x[0] != 0) | (x[1] != 0))


def _rising(function: Callable[..., Any]) -> Callable[..., Interval]:
    return lambda *xs: (function(*(x[0] for x in xs)), function(*(x[1] for x in xs)))


def _neg(x: Interval) -> Interval:
    return -x[1], -x[0]


def _mul(x: Interval, y: Interval) -> Interval:
    return hull(*((a * b, a * b) for a in x for b in y))


def int64_product(x: Interval, y: Interval) -> Interval:
    """Multiply modulo 2^64 what was cast from NaN, as the row of a flat index is."""
    half = 2.0**63
    for one, other in ((x, y), (y, x)):
        is_far = (one[1] < -half / 2) & (other[0] == other[1]) & (np.abs(other[0]) < 2**31)
        if np.any(is_far):
            near = _add(_mul((one[0] + half, one[1] + half), other), (-half * (other[0] % 2),) * 2)
            return hull(only_where(is_far, near), only_where(~is_far, _mul(x, y)))
    return _mul(x, y)


def _add(x: Interval, y: Interval, alpha: Interval = (1, 1)) -> Interval:
    return _rising(np.add)(x, _mul(y, alpha))


def _div(x: Interval, y: Interval, rounding_mode: str | None = None) -> Interval:
    quotient = hull(*((np.divide(a, b),) * 2 for a in x for b in y), only_where((y[0] <= 0) & (y[1] >= 0), ANY))
    return _rising(getattr(np, rounding_mode))(quotient) if rounding_mode else quotient


def _remainder(x: Interval, y: Interval) -> Interval:
    first, last = np.remainder(x[0], y[0]), np.remainder(x[1], y[0])
    is_one_lap = (y[0] == y[1]) & (y[0] > 0) & (x[1] - x[0] < y[0]) & (first <= last)
    return np.where(is_one_lap, first, np.minimum(y[0], 0)), np.where(is_one_lap, last, np.maximum(y[1], 0))


def _abs(x: Interval) -> Interval:
    return np.maximum(np.maximum(x[0], -x[1]), 0), np.maximum(-x[0], x[1])


def _pow(x: Interval, y: Interval) -> Interval:
    is_known = (y[0] == y[1]) & (y[0] > 0) & ((y[0] % 2 == 0) | (x[0] >= 0))
    return hull(only_where(is_known, _rising(np.power)(_abs(x), y)), only_where(np.logical_not(is_known), ANY))


def _clamp(x: Interval, min: Interval | None = None, max: Interval | None = None) -> Interval:
    return _rising(np.minimum)(_rising(np.maximum)(x, min or (-np.inf,) * 2), max or (np.inf,) * 2)


def _where(condition: Interval, x: Interval, y: Interval) -> Interval:
    return hull(only_where(condition[1] > 0, x), only_where(condition[0] < 1, y))


def _le(x: Interval, y: Interval) -> Interval:
    return 1.0 * (x[1] <= y[0]), 1.0 * (x[0] <= y[1])


def _not(x: Interval) -> Interval:
    return _add((1, 1), _neg(_truth(x)))


def _and(x: Interval, y: Interval) -> Interval:
    return _rising(np.minimum)(_truth(x), _truth(y))


def _or(x: Interval, y: Interval) -> Interval:
    return _rising(np.maximum)(_truth(x), _truth(y))


_RISING = ("floor", "ceil", "trunc", "round", "tanh", "exp", "sqrt", "sign", "minimum", "maximum")
ARITHMETIC: dict[str, Callable[..., Interval]] = {
    **{name: _rising(getattr(np, name)) for name in _RISING},
    **dict.fromkeys(("sin", "cos", "erf"), lambda x: (-1, 1)),
    "atan": _rising(np.arctan),
    "sigmoid": _rising(lambda x: 1 / (1 + np.exp(-x))),
    "isnan": lambda x: (0, 0),
    "nan_to_num": lambda x, nan=None, posinf=None, neginf=None: hull(
        x, only_where(x[1] == np.inf, posinf or x), only_where(x[0] == -np.inf, neginf or x)
    ),
    "relu": lambda x: _clamp(x, (0, 0)),
    "neg": _neg,
    "abs": _abs,
    "add": _add,
    "sub": lambda x, y, alpha=(1, 1): _add(x, _neg(y), alpha),
    "rsub": lambda x, y, alpha=(1, 1): _add(y, _neg(x), alpha),
    "mul": _mul,
    "div": _div,
    "reciprocal": lambda x: _div((1, 1), x),
    "floor_divide": lambda x, y: _div(x, y, "floor"),
    "remainder": _remainder,
    "pow": _pow,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, limit: _clamp(x, None, limit),
    "hardtanh": lambda x, low=(-1, -1), high=(1, 1): _clamp(x, low, high),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "le": _le,
    "ge": lambda x, y: _le(y, x),
    "gt": lambda x, y: _not(_le(x, y)),
    "lt": lambda x, y: _not(_le(y, x)),
    "eq": lambda x, y: _and(_le(x, y), _le(y, x)),
    "ne": lambda x, y: _not(_and(_le(x, y), _le(y, x))),
    "logical_not": _not,
    "logical_and": _and,
    "logical_or": _or,
}
ON_BOOLEANS: dict[str, Callable[..., Interval]] = {
    "bitwise_not": _not,
    "bitwise_and": _and,
    "bitwise_or": _or,
    "__and__": _and,
    "__or__": _or,
}
