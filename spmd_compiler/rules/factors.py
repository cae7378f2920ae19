"""The vocabulary of sharding rules.

A factor is one loop of an op, such as m, k or n in a matrix product, and its iterations are work items. A rule lists
the op's factors, and the role of each factor in each tensor. Dividing one factor's work items among the ranks of a
mesh axis gives a `Strategy`: a placement for every operand and result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch

from spmd_compiler.errors import PlanError
from spmd_compiler.sharding.blocks import BlockSchedule, Visibility
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Bounds,
    Halo,
    Overlap,
    Partial,
    Placement,
    RowPlacement,
    Rows,
    Shard,
    even_bounds,
    is_half,
)


@dataclass(frozen=True)
class TensorSpec:
    """The shape and dtype of an operand or result, as a rule sees it. `index` counts operands first, then results."""

    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class SubDim:
    """A role: the factor is the middle index of a dimension of size outer x extent x inner."""

    dim: int
    outer: int = 1
    inner: int = 1


@dataclass(frozen=True)
class RowWindow:
    """A role: work items [a, b) touch `rows(a, b)` of `dim`. An operand's rows are read, a result's are added into."""

    dim: int
    rows: Callable[[int, int], Rows]
    fill: float = 0


@dataclass(frozen=True)
class Scattered:
    """A role: the result is a sum over the factor, and is then reduce-scattered along `dim`."""

    dim: int


Role = int | SubDim | RowWindow | Partial | Scattered  # an int is a dimension, and a Partial reduces over the factor
Roles = dict[TensorSpec | None, Role]


@dataclass(frozen=True)
class Completion:
    """Lets a rank compute all terms of its shard of `result`, from a halo of `operand`, so that none is added back.

    That is done in half precision, where it spares a result in float32, and for a wide halo.
    `items(a, b)` are the work items that add into rows [a, b).
    """

    operand: TensorSpec
    result: TensorSpec
    items: Callable[[int, int], range]

    def halo(self, work: Shard, terms: Placement, shard: Placement) -> Halo | None:
        """Return the operand's halo, or None if the `terms` need no sum, or if a rank has only work or only rows."""
        if not (isinstance(terms, Overlap) and terms.shares_rows and isinstance(shard, Shard)):
            return None
        if list(map(bool, work.sizes)) != list(map(bool, shard.sizes)):
            return None
        needed = (self.items(*pair) for pair in pairwise(shard.bounds))
        pairs = zip(pairwise(work.bounds), needed)
        return Halo(work.dim, tuple((range(min(a, x.start), max(b, x.stop)),) if a < b else () for (a, b), x in pairs))


@dataclass(frozen=True)
class Lines:
    """An option for an op with one operand that works on each 1-D line along `dim` alone, as a sort or a scan does."""

    dim: int


@dataclass(frozen=True)
class RingSchedule:
    """The schedule of a `Ring` on one mesh axis: the placements under its two factors, and the tensors that rotate."""

    stationary: tuple[Placement, ...]  # for each tensor
    rotating: tuple[Placement, ...]
    work: Bounds  # each ring step's share of the rotating factor
    sent_tensors: tuple[int, ...]  # the indices of the tensors that are sent
    updated: int | None  # the index of `Ring.updated`
    blocks: BlockSchedule | None = None  # if set, nothing rotates, and operands go straight to whoever computes a block


@dataclass(frozen=True)
class Strategy:
    """One way to run an op on one mesh axis."""

    placements: tuple[Placement, ...]  # for each tensor, as the op takes or returns it
    reduced: tuple[Placement, ...]  # the same, after the collective that directly follows the op
    work: Bounds | None = None  # each rank's share of the factor; None if all ranks do the same
    sends: RingSchedule | Lines | None = None  # set if the op itself communicates


@dataclass(frozen=True)
class Factor:
    """One loop of an op, and its role in each tensor. A tensor that has no role must be replicated.

    Keys that are None or Python scalars are ignored, so that rules need not test for optional operands.
    """

    roles: Mapping[TensorSpec | None, Role]
    suggest: Callable[[Shard], Bounds] | None = None  # work bounds to suit a sharded window; by default even
    may_gather: bool = True  # whether a sharded operand that has no role may be gathered, as part of the algorithm
    leader: TensorSpec | None = None  # if given, the factor is used only when this tensor is sharded
    completion: Completion | None = None
    specs: dict[TensorSpec, Role] = field(init=False)  # `roles` for tensors only, with each dimension a `SubDim` from 0

    def __post_init__(self) -> None:
        specs = {spec: role for spec, role in self.roles.items() if isinstance(spec, TensorSpec)}
        for spec, role in specs.items():
            if isinstance(role, int):
                specs[spec] = SubDim(role % spec.ndim)
            elif not isinstance(role, Partial) and role.dim < 0:
                specs[spec] = replace(role, dim=role.dim % spec.ndim)
        object.__setattr__(self, "specs", specs)

    @property
    def extent(self) -> int:
        spec, part = next((spec, role) for spec, role in self.specs.items() if isinstance(role, SubDim))
        return spec.shape[part.dim] // max(part.outer * part.inner, 1)

    @property
    def reduces(self) -> bool:
        return any(isinstance(role, Partial | Scattered) for role in self.specs.values())

    def follow(self, spec: TensorSpec, shard: Shard) -> Shard | None:
        """Divide the work so that this tensor can stay placed as `shard`, or return None. The result's `dim` is 0."""
        role, ranks = self.specs.get(spec), len(shard.bounds) - 1
        if not isinstance(role, SubDim | RowWindow) or role.dim != shard.dim or self.leader not in (None, spec):
            return None
        even = Shard(0, even_bounds(self.extent, ranks))
        if isinstance(role, RowWindow):
            if shard.repeats > 1:
                return even
            if self.suggest:
                return Shard(0, self.suggest(shard))
            return Shard(0, shard.bounds) if shard.period == self.extent else even
        period, rest = divmod(shard.period, role.inner)
        is_size_one = self.extent + role.inner + role.outer <= 3
        if rest or self.extent % period or (period == 1 and not is_size_one):
            return None
        if period < self.extent and any(isinstance(other, RowWindow) for other in self.specs.values()):
            return even
        return Shard(0, tuple((bound + role.inner // 2) // role.inner for bound in shard.bounds), self.extent // period)

    def divide(self, work: Shard, specs: Sequence[TensorSpec], operands: int, near: Sequence[Shard] = ()) -> Strategy:
        """Build the strategy that gives each rank its share of `work`. Results take fitting bounds from `near`."""
        ranks = len(work.bounds) - 1
        if not work.sizes[0] and any(isinstance(self.specs.get(spec), Partial) for spec in specs[:operands]):
            work = Shard(0, even_bounds(self.extent, ranks))  # the first rank adds the bias, so it must not idle
        placements = [_place(spec, self.specs.get(spec), work, spec.index >= operands) for spec in specs]
        reduced = list(placements)
        for spec in specs[operands:]:
            role = self.specs.get(spec)
            if role is None:
                raise PlanError(f"A rule's factor gives no role to result {spec.index - operands}.")
            if isinstance(role, Scattered | RowWindow):
                dim, size = role.dim, spec.shape[role.dim]
                fitting = (shard.bounds for shard in near if (shard.dim, shard.period) == (dim, size))
                reduced[spec.index] = Shard(dim, next(fitting, ()) or _in_place(placements[spec.index], size, ranks))
        if self.completion and is_half(self.completion.result.dtype):
            operand, result = self.completion.operand.index, self.completion.result.index
            own = placements[operand]
            if isinstance(own, Shard) and (halo := self.completion.halo(own, placements[result], reduced[result])):
                placements[operand] = reduced[operand] = halo
                placements[result] = reduced[result]
        return Strategy(tuple(placements), tuple(reduced), work.bounds)


@dataclass(frozen=True)
class Linear:
    """An option: the results are linear in these operands together, so partial sums can pass through the op."""

    operands: tuple[TensorSpec, ...]

    def strategy(self, specs: Sequence[TensorSpec], operands: int) -> Strategy:
        placements = tuple(SUM if spec in self.operands or spec.index >= operands else REPLICATE for spec in specs)
        return Strategy(placements, placements)


@dataclass(frozen=True)
class Diverges:
    """An option: ranks that run the op replicated may get different results, so the first rank's is broadcast."""


@dataclass(frozen=True)
class Ring:
    """An option with two factors on one mesh axis, as in ring attention.

    A rank keeps its share of the stationary factor, and gets every share of the rotating one in turn, one per ring
    step. The steps' results are added up, unless the op has registered a merge.
    """

    stationary: Factor
    rotating: Factor
    updated: TensorSpec | None = None  # if given, each step's result replaces this operand in the next step
    splits_replicated: bool = True  # whether it may divide `stationary` even if no operand is sharded along it
    visibility: Visibility | None = None  # of attention, whose queries are `stationary`; lets ranks share their work

    @property
    def density(self) -> float:
        """The share of all pairs of the two factors' work items that need work."""
        if not self.visibility:
            return 1
        queries, keys = range(self.stationary.extent), range(self.rotating.extent)
        return self.visibility.trimmed(queries, keys)[2] / (len(queries) * len(keys))

    def is_mask(self, spec: TensorSpec) -> bool:
        """Return whether the tensor has a dimension for each of the two factors."""
        return all(isinstance(each.specs.get(spec), SubDim) for each in (self.stationary, self.rotating))


ShardingOption = Factor | Linear | Diverges | Ring | Lines


def _place(spec: TensorSpec, role: Role | None, work: Shard, is_result: bool) -> Placement:
    if isinstance(role, SubDim):
        return Shard(role.dim, tuple(bound * role.inner for bound in work.bounds), work.repeats * role.outer)
    if isinstance(role, RowWindow):
        rows = tuple(tuple(filter(None, role.rows(a, b))) if a < b else () for a, b in pairwise(work.bounds))
        if bounds := _tiling(rows, spec.shape[role.dim]):
            return Shard(role.dim, bounds)
        return Overlap(role.dim, rows) if is_result else Halo(role.dim, rows, role.fill)
    if isinstance(role, Scattered):
        return SUM
    return role if isinstance(role, Partial) else REPLICATE


def nearly_even(bounds: Bounds) -> Bounds:
    """Return these bounds, or even ones if the largest shard would be over an eighth too large."""
    even = even_bounds(bounds[-1], len(bounds) - 1)
    return bounds if max(b - a for a, b in pairwise(bounds)) <= even[1] * 9 // 8 + 3 else even


def _in_place(terms: Placement, size: int, ranks: int) -> Bounds:
    """Choose bounds for a result. Rows that no two ranks add into stay where they are, as in a slice's backward."""
    if isinstance(terms, Overlap) and not terms.shares_rows and all(len(rows) == 1 for rows in terms.rows):
        bounds = (0, *(rows[0].start for rows in terms.rows[1:]), size)
        if all(a <= b for a, b in pairwise(bounds)):
            return nearly_even(bounds)
    return even_bounds(size, ranks)


def _tiling(rows: tuple[Rows, ...], size: int) -> Bounds | None:
    """Return the windows as shard bounds if they cover the dimension exactly once, in order. Otherwise None."""
    bounds = [0]
    for spans in rows:
        if spans and spans != (range(bounds[-1], bounds[-1] + len(spans[0])),):
            return None
        bounds.append(bounds[-1] + sum(map(len, spans)))
    return tuple(bounds) if bounds[-1] == size else None


def broadcast_roles(result: TensorSpec, dim: int, operands: Sequence[TensorSpec | None]) -> Roles:
    """Give each operand the role of its dimension that lines up with `dim` of `result`, unless that is broadcast."""
    back = dim - result.ndim
    return {
        spec: back
        for spec in operands
        if isinstance(spec, TensorSpec) and spec.ndim >= -back and spec.shape[back] == result.shape[dim]
    }


def untouched(specs: Sequence[TensorSpec | None], ndim: int, touched: Sequence[int] = ()) -> list[ShardingOption]:
    """Make a factor for each dimension other than `touched`. All the tensors must have it at the same position."""
    skipped = {dim % max(ndim, 1) for dim in touched}
    return [Factor(dict.fromkeys(specs, dim)) for dim in range(ndim) if dim not in skipped]


def is_split(placement: Placement) -> bool:
    """Return whether the tensor is really divided. A dimension of size 1 has one owner, who holds all of it."""
    return isinstance(placement, RowPlacement) and not (isinstance(placement, Shard) and placement.period <= 1)


def numel(spec: TensorSpec) -> int:
    return math.prod(spec.shape)
