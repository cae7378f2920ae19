"""Decide which halo exchanges give way to an earlier, wider one."""

import functools
from dataclasses import dataclass

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import timing, topology
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.passes.widen_halos.axis import AxisRows, Placements, lines_up, maker_of
from spmd_compiler.passes.widen_halos.ops import widen
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Halo,
    Overlap,
    Partial,
    Placement,
    Shard,
    WideShard,
    extents,
    row_count,
)
from spmd_compiler.sharding.routes import MAX_PAIRWISE_RANKS

MAX_GROWTH = 9 / 8  # of a rank's rows of any tensor, unless the depth is given; the peak grows with them


@dataclass(eq=False)
class _Exchange:
    """The values whose halos one round fetches. All exist before it, so `merge_rounds` can coalesce them."""

    values: set[fx.Node]
    depth: int = 1  # the exchanges that it stands for
    spent: float = 0  # seconds of repeated work, to be rid of the others


def merge_exchanges(program: ir.Program, rows: AxisRows, depth: int | None) -> None:
    """Offer each exchange, from the last to the first, to the one before it. Note the widened ops in `rows`."""
    exchanges = {x: _Exchange({x}) for x in rows.values if rows.adds(x) or (rows.fetches(x) and rows.can_fetch(x))}
    prices = _Prices(program, rows, len(exchanges)) if exchanges and not depth else None
    for value in reversed(rows.values):
        if not (later := exchanges.get(value)) or value is not max(later.values) or later.depth == depth:
            continue
        walk = _Walk(rows.draft(), exchanges, later, prices)
        if not (walk.to_earlier_exchange() and walk.through_forward()):
            continue
        merged = [later, *filter(None, [walk.earlier])]
        joint = _Exchange(walk.fetched, sum(each.depth for each in merged), sum(each.spent for each in merged))
        if prices:
            seconds = prices.added_seconds(walk.rows, {x for each in merged for x in each.values}, walk.fetched)
            joint.spent += seconds
            if not program.decide(f"widen {rows.axis}", value, functools.partial(prices.is_worth, seconds, later)):
                continue
        elif depth and joint.depth > depth:
            continue
        rows.widened.update(walk.rows.changes)
        for gone in (
            *(x for each in merged for x in each.values),
            *(x for op in walk.rows.changes for _, x in ir.results_of(op)),
        ):
            exchanges.pop(gone, None)
        exchanges |= dict.fromkeys(joint.values, joint) | {x: _Exchange({x}, depth=0) for x in walk.further}


class _Walk:
    """Widens ops in a draft, from the readers of one exchange back towards the inputs."""

    def __init__(
        self, rows: AxisRows, exchanges: dict[fx.Node, _Exchange], later: _Exchange, prices: "_Prices | None"
    ) -> None:
        self.rows, self.exchanges, self.later, self.prices = rows, exchanges, later, prices
        self.backward = ir.is_backward(max(later.values))
        self.pending = {x for x in later.values if exchanges.get(x) is later}  # values that lack rows
        self.saved: set[fx.Node] = set()  # the same, for those of the forward that the backward reads
        self.earlier: _Exchange | None = None
        self.fetched: set[fx.Node] = set()  # by the exchange that replaces both
        self.further: set[fx.Node] = set()  # values of the forward that had no exchange, and now need one

    def to_earlier_exchange(self) -> bool:
        """Walk to the exchange before, and beyond it if fewer values are then to be fetched. Return whether that works.

        In a residual block, for one, it is better to fetch the block's input than both that and its activation.
        """
        best = None
        while self.pending:
            value = max(self.pending)
            if (met := self.exchanges.get(value, self.later)) not in (self.later, self.earlier):
                if self.earlier:
                    break
                self.earlier = met
                self.pending |= {x for x in met.values if self.exchanges.get(x) is met}
            if self.earlier and not self.rows.adds(value) and all(map(self.rows.can_fetch, self.pending)):
                others = {x for x in self.pending if self.exchanges.get(x, met) not in (self.later, self.earlier)}
                if not best or (not others and len(self.pending) < len(best[0])):
                    best = self.pending - others, set(self.saved), self.rows.changes
                if len(self.pending) == 1:
                    break
            if not self._widen(value):
                break
        if not (self.pending or self.prices):  # ranks can compute all rows, as from a plain input
            return True
        if best:
            self.fetched, self.saved, changes = best
            self.rows.widened.maps[0] = changes
        return bool(best)

    def through_forward(self) -> bool:
        """Widen the activations that the backward now reads, back to values that the forward fetches anyway.

        Where an op cannot be widened, its result takes a further exchange. Only a given depth allows that, and only
        ahead of another exchange of the forward, which may then merge with it.
        """
        self.pending, self.backward = self.saved, False
        while self.pending:
            if (value := max(self.pending)) in self.exchanges and not self.rows.adds(value):
                self.pending.remove(value)
            elif not self._widen(value):
                is_followed = any(x > value and not ir.is_backward(x) for x in self.exchanges)
                if self.prices or not (is_followed and self.rows.can_fetch(value)):
                    return False
                self.pending.remove(value)
                self.further.add(value)
        return True

    def _widen(self, value: fx.Node) -> bool:
        op, rows = maker_of(value), self.rows
        if not (placements := widen(op, rows)) or (self.prices and not self.prices.allows(op, placements, self.later)):
            return False
        changed = [
            (operand, new)
            for operand, old, new in zip(ir.operands_of(op), rows.placements(op), placements)
            if old != new and rows.produced(operand) != REPLICATE
        ]
        if not all((own := rows.own(operand)) and lines_up(new, own) for operand, new in changed):
            return False
        rows.widened[op] = placements
        self.pending -= {result for _, result in ir.results_of(op)}
        for operand in filter(rows.fetches, dict(changed)):
            (self.pending if ir.is_backward(operand) == self.backward else self.saved).add(operand)
        return True


def _most_rows(placement: Placement) -> int:
    if isinstance(placement, Halo | Overlap):
        return max(map(row_count, placement.rows))
    return max(placement.sizes) if isinstance(placement, Shard) else 0


class _Prices:
    """What the cost model says of merging two exchanges on one axis."""

    def __init__(self, program: ir.Program, rows: AxisRows, exchanges: int) -> None:
        self.rows, self.machine, self.decide = rows, program.machine, program.decide
        self.price = topology.price("halo", topology.Group.along(program.mesh, (rows.axis,)), self.machine)
        self.saved = timing.round_seconds(program, rows.axis, "halo", timing.host_share(program, exchanges))
        # Among few ranks, a halo after a norm is coalesced with its statistics, and so costs no round.
        self.statistics: set[fx.Node] = set()
        for value in rows.values if program.mesh[rows.axis] <= MAX_PAIRWISE_RANKS else ():
            produced, sources = rows.produced(value), maker_of(value).all_input_nodes
            if isinstance(produced, Partial) or (produced == REPLICATE and not self.statistics.isdisjoint(sources)):
                self.statistics.add(value)

    def allows(self, op: fx.Node, placements: Placements, later: _Exchange) -> bool:
        is_norm = ir.is_backward(op) == ir.is_backward(max(later.values)) and self.statistics & {*op.all_input_nodes}
        pairs = zip((layout[self.rows.axis] for layout in ir.choice_of(op).layouts), placements)
        are_near = (_most_rows(new) <= MAX_GROWTH * _most_rows(old) for old, new in pairs)
        return not is_norm and self.decide(f"grow {self.rows.axis} {max(later.values)}", op, lambda: all(are_near))

    def is_worth(self, seconds: float, later: _Exchange) -> bool:
        """Tell whether to spend these seconds to be rid of an exchange."""
        # Each further layer repeats more. Stop where the seconds for each layer are least.
        if seconds >= (self.saved + later.spent) / later.depth:
            return False
        # A large exchange is better hidden behind its own layer.
        return sum(self._sending_seconds(self.rows, value) for value in later.values) < self.saved

    def added_seconds(self, draft: AxisRows, before: set[fx.Node], after: set[fx.Node]) -> float:
        """Return the time for a draft's repeated work and copies, and for fetching these values instead of those."""
        seconds = sum(self._sending_seconds(draft, value) for value in after)
        seconds -= sum(self._sending_seconds(self.rows, value) for value in before)
        seconds += sum(map(self._joining_seconds, after)) - sum(map(self._joining_seconds, before))
        for op in draft.changes:
            operands = ir.choice_of(op).operands
            old, new = (timing.axis_redundancy(rows.placements(op)[operands:]) for rows in (self.rows, draft))
            seconds += timing.local_seconds(op, self.machine) * (new - old)
            for _, value in ir.results_of(op):
                copies = self._is_copied(draft, value) - self._is_copied(self.rows, value)
                seconds += copies * self._bytes(value) / self.machine.memory_bandwidth
        return seconds

    def _is_copied(self, rows: AxisRows, value: fx.Node) -> bool:
        """Tell whether a library call needs a dense copy of the rank's own rows, and would otherwise not."""
        if not (own := rows.own(value)) or not isinstance(rows.held(value, own), WideShard):
            return False
        for op, at in rows.readers(value):
            if kind_of(op) is not Kind.KERNEL or isinstance(ir.choice_of(op).layouts[at][rows.axis], Halo):
                continue
            is_wide = rows.placements(op)[at] != own
            # A widened op with a sum, such as a convolution's backward, reads both its own rows and the others.
            if SUM in rows.placements(op) if is_wide else timing.is_stored_for(value, op):
                return True
        return False

    def _joining_seconds(self, value: fx.Node) -> float:
        """Return the time to store a window that no library call needs in memory anyway."""
        is_needed = self.rows.adds(value) or any(kind_of(op) is Kind.KERNEL for op, _ in self.rows.readers(value))
        return 0 if is_needed else self._bytes(value) / self.machine.memory_bandwidth

    def _sending_seconds(self, rows: AxisRows, value: fx.Node) -> float:
        own, produced = rows.own(value), rows.produced(value)
        assert isinstance(own, Shard)
        if isinstance(produced, Overlap) and rows.adds(value):
            spans = extents(Halo(own.dim, produced.rows), own.period)
        else:
            spans = rows.wanted(value, own)
        extra = max(len(span) - size for span, size in zip(spans, own.sizes))
        return extra / max(own.sizes) * self._bytes(value) * self.price.wire

    def _bytes(self, value: fx.Node) -> int:
        return timing.local_bytes(ir.type_of(value), ir.reduced_layout_of(value))
