"""Prove bounds on a tensor's values within boxes of its indices, by following the ops that make it.

    grid = linspace(-1, 1, 256) + flow.tanh() / 128      rows 0 to 63 lie in [-1.008, -0.498], whatever `flow` holds

Many boxes are followed at once, as arrays, so the effort does not grow with the tensor.

Data may hold NaN, and a comparison or a cast makes a number of it: `.long().clamp(0, 255)` names row 0, however near
the flow is otherwise. So each source of NaN adds an axis to the arrays, for the cases with and without it.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.ir.constants import NAMESPACES, Constants
from spmd_compiler.ir.interval_arithmetic import (
    ANY,
    ARITHMETIC,
    ON_BOOLEANS,
    Interval,
    as_rounded,
    hull,
    in_type,
    int64_product,
    number_for_nan,
    only_where,
)
from spmd_compiler.rules.known import Spans
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Op

Box = tuple[Spans, ...]  # by dimension
Visit = tuple[object, ...]  # a node, and the ids of a box's spans
Sources = frozenset[Visit]  # an element is NaN if and only if the element that it reads of one of these is
SMALL_CONSTANT, LARGE_CONSTANT = 1 << 16, 1 << 26  # elements that are computed rather than bounded, and at most
MAX_VISITS = 400  # of nodes, for one question
MAX_CASES, MAX_BOUNDS = 64, 1 << 20  # that are told apart, and of cases times boxes
MAX_TERMS = 8  # of a reduction that is followed term by term
COPIES = ("alias", "clone", "detach", "lift_fresh_copy", "expand")
CASTS = ("_to_copy", "convert_element_type")
SELECTIONS = ("where", "masked_fill")
AVERAGES = re.compile(r"_?upsample_(nearest\w*|\w*linear)\dd|_adaptive_avg_pool\dd")
EXTREMES = {torch.ops.aten.max.dim: "amax", torch.ops.aten.min.dim: "amin"}
REDUCTIONS = {"sum": "add", "amax": "maximum", "amin": "minimum", "any": "logical_or", "all": "logical_and"}


@dataclass
class KnownNode:
    """A node as the rules' `Known`: a tensor whose values can be bounded."""

    node: fx.Node
    constants: Constants
    shape: tuple[int, ...]
    dtype: torch.dtype

    def reads_data(self) -> bool:
        return self.node not in self.constants

    def contents(self) -> torch.Tensor | None:
        return None if self.constants.is_rounded(self.node) else self.constants.value(self.node, LARGE_CONSTANT)

    def bounds(self, spans: Mapping[int, Spans]) -> tuple[np.ndarray, np.ndarray]:
        box = list(_everything(self.shape))
        for dim, span in spans.items():
            box[dim] = span
        count = max(len(first) for first, _ in box)
        question = _Question(self.constants, min(MAX_CASES, MAX_BOUNDS // count))
        with np.errstate(all="ignore"):
            ends = np.broadcast_arrays(*question.bounds(self.node, tuple(box)), np.empty(count))[:2]
        nans = np.full((int(any(question.read)), count), np.nan)
        least, greatest = (np.concatenate([end.reshape(-1, count).astype(np.float64), nans]) for end in ends)
        return least, greatest


def _span(first: int, last: int) -> Spans:
    return np.array([first]), np.array([last])


def _everything(shape: Sequence[int]) -> Box:
    return tuple(_span(0, size - 1) for size in shape)


def _with(box: Box, dim: int, span: Spans) -> Box:
    return (*box[:dim], span, *box[dim + 1 :])


def _shape(node: fx.Node) -> tuple[int, ...]:
    return ir.type_of(node).shape


def _of_any_case(x: Interval) -> Interval:
    least, greatest = np.broadcast_arrays(*map(np.atleast_1d, x))
    return least.reshape(-1, least.shape[-1]).min(0), greatest.reshape(-1, least.shape[-1]).max(0)


def _name(node: fx.Node) -> str:
    op = node.target
    return op.overloadpacket.__name__ if isinstance(op, Op) and op.namespace in NAMESPACES else ""


class _Question:
    def __init__(self, constants: Constants, max_cases: int) -> None:
        self.constants, self.max_cases = constants, max_cases
        self.answers: dict[Visit, tuple[Interval, Sources, Box]] = {}  # the box keeps the ids in its key unique
        self.visits = 0
        self.read: list[Sources] = []  # of the tensors that the current node has read
        self.axes: dict[Visit, int] = {}  # of the sources' cases, counted from the boxes' axis

    def bounds(self, node: fx.Node, box: Box) -> Interval:
        key = node, *(id(span) for span, size in zip(box, _shape(node)) if size > 1)
        if key not in self.answers:
            self.visits += 1
            value = ir.value_of(node)
            if value.is_complex():
                self.read.append(frozenset([(object(),)]))  # it may hold NaN
                return ANY
            outer, self.read = self.read, []
            found = self._find(node, box) if self.visits <= MAX_VISITS and value.numel() else ANY
            read, self.read = self.read, outer
            is_computed = node.op == "call_function" and not getattr(node.target, "is_view", False)
            found = in_type(found, value.dtype, is_computed, wraps=_name(node) in ("add", "sub", "rsub"))
            self.answers[key] = *self._with_nans(key, node, found, read), box
        self.read.append(self.answers[key][1])
        return self.answers[key][0]

    def _with_nans(self, key: Visit, node: Any, found: Interval, read: list[Sources]) -> tuple[Interval, Sources]:
        """Add the cases in which the node makes a number of NaN. Also return the sources of its own NaN."""
        name, value, sources = _name(node), ir.value_of(node), frozenset().union(*read)
        # Only infinities make a NaN, as in inf - inf or in data, and a remainder by 0.
        is_source = value.is_floating_point() and (name == "remainder" or not all(np.isfinite(x).all() for x in found))
        if sources and len(read) > 1 and (name in SELECTIONS or name not in ARITHMETIC):
            sources = frozenset([key])  # not every operand's NaN reaches the result
        if sources and name:
            given = schemas.bind(node.target, node.args, node.kwargs)
            dtype = ir.value_of(given.get("src", node.all_input_nodes[0])).dtype
            if number := number_for_nan(name, dtype, value, given):
                return self._in_cases(sources, found, number), frozenset()
        return found, frozenset([key] if is_source else sources if value.is_floating_point() else [])

    def _in_cases(self, sources: Sources, found: Interval, for_nan: Interval) -> Interval:
        if 2 ** len({*self.axes, *sources}) > self.max_cases:
            return hull(found, for_nan)
        axes = (self.axes.setdefault(source, len(self.axes) + 1) for source in sources)
        is_nan = functools.reduce(np.logical_or, (np.array([False, True]).reshape(2, *[1] * axis) for axis in axes))
        return np.where(is_nan, for_nan[0], found[0]), np.where(is_nan, for_nan[1], found[1])

    def _find(self, node: fx.Node, box: Box) -> Interval:
        op, name = node.target, _name(node)
        if op is operator.getitem and node.args[1] == 0 and (maker := node.all_input_nodes[0]).target in EXTREMES:
            x, dim = maker.args[:2]
            return self._reduced(node, EXTREMES[maker.target], x, dim, box) or ANY  # type: ignore[arg-type]
        # A comparison or cast of floats could come out otherwise in a compiled kernel, so it is bounded.
        may_compute = ir.value_of(node).is_floating_point() or not self.constants.is_rounded(node)
        if may_compute and (constant := self.constants.value(node, SMALL_CONSTANT)) is not None:
            return self._of_constant(node, constant, box)
        if name and (found := self._follow(node, name, box)) is not None:
            return found
        constant = self.constants.value(node, LARGE_CONSTANT) if may_compute else None
        return ANY if constant is None else self._of_constant(node, constant, box)

    def _of_constant(self, node: fx.Node, constant: torch.Tensor, box: Box) -> Interval:
        least, greatest = _bounds_in(constant, box)
        if not constant.is_floating_point() or node in self.constants.given:
            return least, greatest
        ends = np.abs(np.concatenate([least, greatest]))
        slack = 4 * torch.finfo(constant.dtype).eps * ends[np.isfinite(ends)].max(initial=0)
        return least - slack, greatest + slack

    def _broadcast(self, x: Any, box: Box) -> Any:
        """Bound a tensor or number that a pointwise op reads. Other arguments stay as they are."""
        if isinstance(x, int | float):
            return np.float64(x), np.float64(x)
        if not ir.is_tensor(x):
            return x
        own = zip(_shape(x), box[len(box) - len(_shape(x)) :])
        return self.bounds(x, tuple(span if size > 1 else _span(0, 0) for size, span in own))

    def _follow(self, node: Any, name: str, box: Box) -> Interval | None:
        given = schemas.bind(node.target, node.args, node.kwargs)
        x: Any = next(iter(given.values()), None)
        is_logic = name in ON_BOOLEANS and ir.value_of(node).dtype == torch.bool
        if function := ON_BOOLEANS[name] if is_logic else ARITHMETIC.get(name):
            if node.kwargs.keys() - {"alpha", "rounding_mode", "min", "max"}:
                return None
            if name == "mul" and ir.value_of(node).dtype == torch.int64:
                function = int64_product
            # An operand is rounded to the type in which the op computes, and so 0.3 <= 0.3 may hold in float32 alone.
            dtypes = {ir.value_of(each).dtype for each in (node, *ir.operands_of(node))}
            dtypes |= {torch.float32 for each in node.args if isinstance(each, float)}

            def read(operand: Any) -> Any:
                found = self._broadcast(operand, box)
                return as_rounded(found, dtypes) if isinstance(found, tuple) else found

            return function(*map(read, node.args), **{key: read(value) for key, value in node.kwargs.items()})
        if name in COPIES or name in CASTS or name == "copy":
            return self._broadcast(given.get("src", x), box)
        if name in ("full", "full_like", "scalar_tensor", "zeros", "zeros_like", "ones", "ones_like"):
            fill = given.get("fill_value", given.get("s", name.startswith("ones")))
            return self._broadcast(fill, box) if isinstance(fill, int | float) else None
        if name == "iota":
            return hull(*((end * given["step"] + given["start"],) * 2 for end in box[0]))
        if node.target in REGISTRY.reshapes:
            return self.bounds(x, _unreshaped(box, _shape(node), _shape(x)))
        if AVERAGES.fullmatch(name):
            return _of_any_case(self.bounds(x, (*box[:2], *_everything(_shape(x))[2:])))
        if name in REDUCTIONS:
            return self._reduced(node, name, x, given.get("dim", given.get("dims")), box)
        follow: Callable[..., Interval | None] | None = getattr(self, f"_through_{name}", None)
        return follow(box, *given.values()) if follow and node.target.namespace != "prims" else None

    def _reduced(self, node: fx.Node, name: str, x: fx.Node, dim: Any, box: Box) -> Interval | None:
        shape = _shape(x)
        dims = [each % len(shape) for each in ([dim] if isinstance(dim, int) else dim or ())] if shape else []
        if not dims or not 0 < math.prod(shape[each] for each in dims) <= MAX_TERMS:
            return None
        kept = [span for at, span in enumerate(box) if len(box) < len(shape) or at not in dims]
        terms = []
        for place in product(*(range(shape[each]) for each in dims)):
            fixed, others = dict(zip(dims, place)), iter(kept)
            spans = (_span(fixed[at], fixed[at]) if at in fixed else next(others) for at in range(len(shape)))
            terms.append(self.bounds(x, tuple(spans)))
        return functools.reduce(ARITHMETIC[REDUCTIONS[name]], terms)

    # Each of these takes the box and the op's arguments.

    def _through_permute(self, box: Box, x: fx.Node, dims: Sequence[int]) -> Interval:
        order = [dim % len(box) for dim in dims]
        return self.bounds(x, tuple(box[order.index(dim)] for dim in range(len(box))))

    def _through_transpose(self, box: Box, x: fx.Node, one: int, other: int) -> Interval:
        dims = list(range(len(box)))
        if dims:
            dims[one], dims[other] = dims[other], dims[one]
        return self._through_permute(box, x, dims)

    def _through_t(self, box: Box, x: fx.Node) -> Interval:
        return self.bounds(x, box[::-1])

    def _through_select(self, box: Box, x: fx.Node, dim: int, index: int) -> Interval:
        dim, index = dim % (len(box) + 1), index % _shape(x)[dim]
        return self.bounds(x, (*box[:dim], _span(index, index), *box[dim:]))

    def _through_slice(self, box: Box, x: fx.Node, dim: int, *bounds: int | None) -> Interval:
        return self._in_rows(box, x, dim % len(box), range(_shape(x)[dim])[slice(*bounds)])

    def _through_read_rows(self, box: Box, x: fx.Node, dim: int, spans: Sequence[int], _: float) -> Interval | None:
        rows = range(*spans) if len(spans) == 3 else range(0)
        is_inside = rows and 0 <= min(rows[0], rows[-1]) <= max(rows[0], rows[-1]) < _shape(x)[dim]
        return self._in_rows(box, x, dim, rows) if is_inside else None

    def _in_rows(self, box: Box, x: fx.Node, dim: int, rows: range) -> Interval:
        return self.bounds(x, _with(box, dim, hull(*((end * rows.step + rows.start,) * 2 for end in box[dim]))))

    def _through_cat(self, box: Box, parts: Sequence[fx.Node], dim: int) -> Interval:
        parts, dim = [part for part in parts if ir.value_of(part).numel()], dim % len(box)
        sizes = [_shape(part)[dim] for part in parts]
        return hull(*self._of_parts(box, dim, list(zip(parts, accumulate([0, *sizes]), sizes, [0] * len(parts)))))

    def _through_slice_scatter(self, box: Box, x: fx.Node, src: fx.Node, dim: int, *bounds: int | None) -> Interval:
        dim, size = dim % len(box), _shape(x)[dim]
        rows = range(size)[slice(*bounds)]
        if rows.step > 1 and len(rows) > 1:
            return hull(self.bounds(x, box), self.bounds(src, _with(box, dim, _span(0, len(rows) - 1))))
        stop = rows.start + len(rows)
        parts = [(x, 0, rows.start, 0), (src, rows.start, len(rows), 0), (x, stop, size - stop, stop)]
        return hull(*self._of_parts(box, dim, parts))

    def _of_parts(self, box: Box, dim: int, parts: Sequence[tuple[fx.Node, int, int, int]]) -> Iterator[Interval]:
        """Bound a result that is made of parts: (tensor, start in the result, length, start in the tensor)."""
        for part, start, size, offset in parts:
            if size and (meets := (box[dim][0] < start + size) & (box[dim][1] >= start)).any():
                first, last = (np.clip(end - start, 0, size - 1) + offset for end in box[dim])
                yield only_where(meets, self.bounds(part, _with(box, dim, (first, last))))

    def _through_index(self, box: Box, x: fx.Node, indices: Sequence[fx.Node | None]) -> Interval | None:
        used = [(dim, index) for dim, index in enumerate(indices) if index]
        if len(used) != 1 or ir.value_of(used[0][1]).dtype not in (torch.int32, torch.int64):
            return None
        ((dim, index),) = used
        end, size = dim + len(_shape(index)), _shape(x)[dim]
        least, greatest = _of_any_case(self.bounds(index, box[dim:end]))
        ends = np.where(least < 0, 0, least), np.where(least < 0, size, greatest)
        first, last = (np.clip(each, 0, size - 1).astype(np.int64) for each in ends)
        return self.bounds(x, (*box[:dim], (first, last), *box[end:]))


def _unreshaped(box: Box, new: Sequence[int], old: Sequence[int]) -> Box:
    """Return a box of the `old` shape that holds all elements of `box`."""
    sizes = [(size, span) for size, span in zip(new, box) if size > 1]
    found = list(_everything(old))
    dims = [dim for dim, size in enumerate(old) if size > 1]
    while dims:
        # The fewest leading dimensions of each shape that have the same elements.
        mine, theirs = [dims.pop(0)], [sizes.pop(0)]
        while (ratio := math.prod(old[dim] for dim in mine) - math.prod(size for size, _ in theirs)) != 0:
            mine.append(dims.pop(0)) if ratio < 0 else theirs.append(sizes.pop(0))
        if len(mine) == len(theirs) == 1:
            found[mine[0]] = theirs[0][1]
            continue
        first, last = (functools.reduce(lambda flat, x, at=at: flat * x[0] + x[1][at], theirs, 0) for at in (0, 1))  # type: ignore[misc]
        for place, dim in enumerate(mine):
            step = math.prod(old[each] for each in mine[place + 1 :])
            is_one_lap = first // (step * old[dim]) == last // (step * old[dim])
            ends = np.where(is_one_lap, first // step % old[dim], 0), np.where(is_one_lap, last // step, -1) % old[dim]
            found[dim] = ends
    return tuple(found)


def _bounds_in(constant: torch.Tensor, box: Box) -> Interval:
    """Bound known values in each box. Each dimension is reduced once for each distinct span along it."""
    constant = constant.reshape(1) if not constant.ndim else constant
    spans = [np.broadcast_arrays(*span) for span in box] or [_span(0, 0)]
    sizes = constant.shape
    distinct = [np.unique(first * size + last, return_inverse=True) for (first, last), size in zip(spans, sizes)]
    if math.prod(len(codes) for codes, _ in distinct) > LARGE_CONSTANT // 8:
        return _bounds_in(constant, _everything(sizes))
    found = []
    for reduce in (torch.amin, torch.amax):
        x = constant if constant.dtype in (torch.bool, torch.int32, torch.int64, torch.float32) else constant.double()
        for dim in sorted(range(x.ndim), key=lambda dim: len(distinct[dim][0]) / sizes[dim]):
            ends = (divmod(code, sizes[dim]) for code in distinct[dim][0].tolist())
            x = torch.stack([reduce(x.narrow(dim, first, last - first + 1), dim) for first, last in ends], dim)
        found.append(x.double().numpy()[tuple(places for _, places in distinct)])
    return found[0], found[1]
