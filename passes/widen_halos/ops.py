"""Widen one op: give each rank the work that the wanted rows of its results take, and find what that work reads."""

import bisect
import functools
from collections.abc import Iterable

from torch import fx

from spmd_compiler import ir
from spmd_compiler.passes.widen_halos.axis import AxisRows, Placements, hull, lines_up
from spmd_compiler.rules.factors import Factor, Role, RowWindow, SubDim
from spmd_compiler.rules.registry import is_random
from spmd_compiler.rules.strategies import sharding_options
from spmd_compiler.sharding.placements import (
    SUM,
    Halo,
    Overlap,
    Placement,
    Rows,
    Shard,
    extents,
    is_coherent,
    scaled,
    widened,
    with_placement,
)
from spmd_compiler.torch_private import schemas


def widen(op: fx.Node, rows: AxisRows) -> Placements | None:
    """Return placements under which the op gives all rows that its readers want, or None if it has none."""
    if not ir.is_op(op) or is_random(op.target) or schemas.has_effects(op) or ir.info(op).knowledge.index_ranges:
        return None
    decision = ir.decision_of(op)
    if not (found := _division(decision, rows.axis)):
        return None
    (factor, work), specs, operands = found, decision.query.specs, decision.choice.operands
    roles = [factor.specs.get(spec) for spec in specs]
    spans, wanted = extents(work, work.period), {}
    for number, result in ir.results_of(op):
        if (role := roles[at := operands + number]) == SUM:
            continue
        if not ((own := rows.own(result)) and lines_up(decision.choice.layouts[at][rows.axis], own)):
            return None
        wanted[at] = widened(own, rows.wanted(result, own))
        spans = hull(spans, tuple(_work_for(span, role, work.period) for span in extents(wanted[at], own.period)))
    if all(len(span) == work.period for span in spans):
        return None
    work, placements = widened(work, spans), list(rows.placements(op))
    if completion := factor.completion:
        # Its local form takes the rank's own rows of this halo for any sum, and its other operands as they are.
        role = factor.specs[completion.operand]
        assert isinstance(role, SubDim)
        placements[completion.operand.index] = Halo(role.dim, tuple((span,) for span in spans))
        placements[completion.result.index] = wanted[completion.result.index]
    else:
        for at, role in enumerate(roles):
            if isinstance(role, SubDim | RowWindow):
                placements[at] = _place(role, work, at >= operands, wanted.get(at))
    layouts = (with_placement(old, rows.axis, new) for old, new in zip(decision.choice.layouts, placements))
    return tuple(placements) if all(map(is_coherent, layouts)) else None


@functools.lru_cache(maxsize=1024)
def _division(decision: ir.Decision, axis: int) -> tuple[Factor, Shard] | None:
    """Find the factor that divides an op on this axis, with each rank's share, if ranks may repeat that work."""
    query, choice = decision.query, decision.choice
    bounds, placements = choice.work[axis], tuple(layout[axis] for layout in choice.layouts)
    if choice.sends or not bounds or len(set(bounds)) < len(bounds):  # an idle rank runs no op at all
        return None
    near = [layout[axis] for layout in query.layouts if isinstance(layout[axis], Shard)]
    for factor in (option for option in sharding_options(query) if isinstance(option, Factor)):
        roles = [factor.specs.get(spec) for spec in query.specs]
        if not _may_repeat(factor, roles[: query.operands], roles[query.operands :]) or factor.extent % bounds[-1]:
            continue
        work = Shard(0, bounds, factor.extent // bounds[-1])
        if factor.divide(work, query.specs, query.operands, near).placements == placements:  # type: ignore[arg-type]
            return factor, work
    return None


def _may_repeat(factor: Factor, operands: list[Role | None], results: list[Role | None]) -> bool:
    """Accept a factor whose results are rows. It may also have sums, if a rank can take them over its own rows."""
    rows = [role for role in results if role != SUM]
    if not (rows and all(isinstance(role, SubDim | RowWindow) for role in rows)):
        return False
    if not all(role is None or isinstance(role, SubDim | RowWindow) for role in operands):
        return False
    has_windows = any(isinstance(role, RowWindow) for role in (*operands, *results))
    return len(rows) == len(results) or not has_windows or bool(factor.completion)


def _work_for(rows: range, role: Role | None, extent: int) -> range:
    """Return the work items that touch these rows of a result."""
    if isinstance(role, SubDim):
        return range(rows.start // role.inner, -(-rows.stop // role.inner))
    assert isinstance(role, RowWindow)

    def ends(first: int, stop: int) -> Iterable[int]:
        return (row for span in role.rows(first, stop) if span for row in (span[0], span[-1]))

    # The highest row of the items up to one, and the lowest of those from it on, both grow with that item.
    first = bisect.bisect_left(range(extent), True, key=lambda at: any(row >= rows.start for row in ends(0, at + 1)))
    stop = bisect.bisect_left(range(extent), True, key=lambda at: all(row >= rows.stop for row in ends(at, extent)))
    return range(first, stop) if rows else range(0)


def _place(role: SubDim | RowWindow, work: Shard, is_result: bool, wanted: Shard | None) -> Placement:
    if isinstance(role, SubDim):
        own = Shard(role.dim, work.bounds, work.repeats * role.outer)
        return scaled(widened(own, extents(work, work.period)), role.inner)
    windows: tuple[Rows, ...] = tuple(
        tuple(filter(None, role.rows(span.start, span.stop))) for span in extents(work, work.period)
    )
    return Overlap(role.dim, windows, wanted) if is_result else Halo(role.dim, windows, role.fill)
