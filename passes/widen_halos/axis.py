"""Which rows of each value the ranks of one mesh axis hold, and which rows the value's readers want."""

import copy
import functools
import operator
from collections import ChainMap
from collections.abc import Iterator

from torch import fx

from spmd_compiler import ir
from spmd_compiler.sharding.placements import (
    REPLICATE,
    Halo,
    Overlap,
    Placement,
    Shard,
    WideShard,
    extents,
    is_coherent,
    own_shard,
    widened,
    with_placement,
)
from spmd_compiler.sharding.routes import communicates

Spans = tuple[range, ...]  # by rank
Placements = tuple[Placement, ...]  # of an op's operands, and then of its results


def maker_of(value: fx.Node) -> fx.Node:
    return value.all_input_nodes[0] if value.target is operator.getitem else value


@functools.lru_cache(maxsize=1024)
def hull(one: Spans, other: Spans) -> Spans:
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) if a and b else a or b for a, b in zip(one, other))


@functools.lru_cache(maxsize=1024)
def _rows_beside(wanted: Shard | Halo, own: Shard) -> Spans | None:
    """Return the rows that a reader wants, unless some lie apart from the rank's own, as after a flip or a roll."""
    if isinstance(wanted, Halo):
        runs = [[extents(Halo(own.dim, ((span,),)), own.period)[0] for span in rows] for rows in wanted.rows]
    else:
        runs = [[span] for span in extents(wanted, own.period)]
    pairs = ((span, shard) for spans, shard in zip(runs, extents(own, own.period)) for span in spans if span)
    is_beside = all(shard and span.start <= shard.stop and shard.start <= span.stop for span, shard in pairs)
    return extents(wanted, own.period) if is_beside or isinstance(wanted, WideShard) else None


class AxisRows:
    """The placements on one axis, with those of the ops that have been `widened` so far."""

    def __init__(self, graph: fx.Graph, axis: int) -> None:
        self.axis = axis
        self.widened: ChainMap[fx.Node, Placements] = ChainMap()
        self.values = list(filter(ir.is_tensor, graph.nodes))

    def draft(self) -> "AxisRows":
        """Return a copy whose `changes` count here only once they are accepted."""
        other = copy.copy(self)
        other.widened = self.widened.new_child()
        return other

    @property
    def changes(self) -> dict[fx.Node, Placements]:
        return dict(self.widened.maps[0])

    def placements(self, op: fx.Node) -> Placements:
        return self.widened.get(op) or tuple(layout[self.axis] for layout in ir.choice_of(op).layouts)

    def produced(self, value: fx.Node) -> Placement:
        if (op := maker_of(value)) not in self.widened:
            return ir.layout_of(value)[self.axis]
        number = next(number for number, result in ir.results_of(op) if result is value)
        return self.widened[op][ir.choice_of(op).operands + number]

    def own(self, value: fx.Node) -> Shard | None:
        """Return the shards in which the value's readers find it, or None if it is not sharded on this axis."""
        produced, reduced = self.produced(value), ir.reduced_layout_of(value)[self.axis]
        if produced == REPLICATE or not isinstance(reduced, Shard):
            return None
        is_alike = isinstance(produced, Shard) and (produced.dim, produced.period) == (reduced.dim, reduced.period)
        return own_shard(produced if is_alike else reduced)  # type: ignore[arg-type]

    def held(self, value: fx.Node, own: Shard) -> Shard:
        """Return what ranks have of the value before they fetch any halo."""
        produced = self.produced(value)
        held = produced.complete if isinstance(produced, Overlap) else produced
        return held if isinstance(held, WideShard) else own

    def readers(self, value: fx.Node) -> Iterator[tuple[fx.Node, int]]:
        for op in filter(ir.is_op, value.users):
            yield from ((op, at) for at, operand in enumerate(ir.operands_of(op)) if operand is value)

    def wanted(self, value: fx.Node, own: Shard) -> Spans:
        """Return the rows that ranks own, with all those beside them that a reader wants."""
        spans = extents(own, own.period)
        for op, at in self.readers(value):
            placement = self.placements(op)[at]
            if placement != own and lines_up(placement, own) and (rows := _rows_beside(placement, own)):  # type: ignore[arg-type]
                spans = hull(spans, rows)
        return spans

    def fetches(self, value: fx.Node) -> bool:
        """Tell whether some rank must fetch a halo of the value."""
        if not (own := self.own(value)):
            return False
        held = extents(self.held(value, own), own.period)
        return hull(held, self.wanted(value, own)) != held

    def adds(self, value: fx.Node) -> bool:
        """Tell whether some rank must add partial results into another's rows of the value."""
        produced, own = self.produced(value), self.own(value)
        if not (own and isinstance(produced, Overlap) and lines_up(produced, own)):
            return False
        return not produced.complete and communicates(produced, own)

    def can_fetch(self, value: fx.Node) -> bool:
        """Tell whether the value can have a halo. A dimension into which a view has merged others cannot."""
        own = self.own(value)
        if not own or own.repeats > 1:
            return False
        return is_coherent(with_placement(ir.reduced_layout_of(value), self.axis, Halo(own.dim, ())))

    def shared_halo(self, value: fx.Node) -> tuple[Placement, Placement]:
        """Return the one halo that has all rows that readers want of the value, with its padding and without."""
        if not (own := self.own(value)):
            return (ir.reduced_layout_of(value)[self.axis],) * 2
        if not (self.fetches(value) and self.can_fetch(value)):
            return (self.held(value, own),) * 2
        spans = self.wanted(value, own)
        # If a reader's own window is that halo, it needs no copy with padding.
        asked = (self.placements(op)[at] for op, at in self.readers(value))
        windows = (x for x in asked if isinstance(x, Halo) and x.dim == own.dim and extents(x, own.period) == spans)
        runs = (x for x in windows if all(len(rows) == 1 and rows[0].step == 1 for rows in x.rows))
        return next(runs, Halo(own.dim, tuple((span,) for span in spans))), widened(own, spans)


def lines_up(placement: Placement, own: Shard) -> bool:
    """Tell whether a placement counts rows as the shard does."""
    if isinstance(placement, Shard):
        return (placement.dim, placement.period) == (own.dim, own.period)
    return isinstance(placement, Halo | Overlap) and placement.dim == own.dim and own.repeats == 1
