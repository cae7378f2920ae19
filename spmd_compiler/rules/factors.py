"""The vocabulary of rules. A rule lists an op's factors: the ways to divide its work along one mesh axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch

from spmd_compiler.errors import PlanError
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
)


@dataclass(frozen=True)
class Port:
    """An operand or result of an op, as a rule sees it. Operands are numbered first."""

    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class SubDim:
    """The factor is the middle of a dimension of size outer x extent x inner."""

    dim: int
    outer: int = 1
    inner: int = 1


@dataclass(frozen=True)
class RowWindow:
    """Work items [a, b) touch `rows(a, b)` of `dim`: an operand's rows are read, a result's are added into."""

    dim: int
    rows: Callable[[int, int], Rows]
    fill: float = 0


@dataclass(frozen=True)
class Scattered:
    """A result that is a sum over the factor, and is then split along `dim`."""

    dim: int


Role = int | SubDim | RowWindow | Partial | Scattered


@dataclass(frozen=True)
class Lines:
    """The op, which has one operand, needs all of `dim` for each index of the other dimensions, and nothing else."""

    dim: int


@dataclass(frozen=True)
class Tour:
    """A `Ring` on one mesh axis."""

    staying: tuple[Placement, ...]  # by port, under each of its factors
    visiting: tuple[Placement, ...]
    work: Bounds  # of the visiting factor
    travelling: tuple[int, ...]  # the ports that are sent
    updated: int | None


@dataclass(frozen=True)
class Strategy:
    """One way to run an op on one mesh axis."""

    placements: tuple[Placement, ...]  # by port: what the op takes and gives
    settled: tuple[Placement, ...]  # by port: what a result is turned into at once
    work: Bounds | None = None  # each rank's share of the factor; None if all ranks do the same
    sends: Tour | Lines | None = None  # if the op communicates itself


@dataclass(frozen=True)
class Factor:
    """An index of the op's iteration space, and its role in each tensor. Tensors left out are needed whole.

    Keys that are None or Python scalars are ignored, so that rules need not test for optional operands.
    """

    roles: Mapping[Port | None, Role]
    suggest: Callable[[Shard], Bounds] | None = None  # the work that suits a sharded window, if not an even split
    may_gather: bool = True  # whether gathering the operands that are left out is part of the algorithm
    leader: Port | None = None  # if given, only this port's split calls for the factor
    ports: dict[Port, Role] = field(init=False)

    def __post_init__(self) -> None:
        ports = {port: role for port, role in self.roles.items() if isinstance(port, Port)}
        for port, role in ports.items():
            if isinstance(role, int):
                ports[port] = SubDim(role % port.ndim)
            elif not isinstance(role, Partial) and role.dim < 0:
                ports[port] = replace(role, dim=role.dim % port.ndim)
        object.__setattr__(self, "ports", ports)

    @property
    def extent(self) -> int:
        port, part = next((port, role) for port, role in self.ports.items() if isinstance(role, SubDim))
        return port.shape[part.dim] // max(part.outer * part.inner, 1)

    @property
    def reduces(self) -> bool:
        return any(isinstance(role, Partial | Scattered) for role in self.ports.values())

    def follow(self, port: Port, shard: Shard) -> Shard | None:
        """The division of the factor that suits `port` being placed as `shard`. Its `dim` means nothing."""
        role, ranks = self.ports.get(port), len(shard.bounds) - 1
        if not isinstance(role, SubDim | RowWindow) or role.dim != shard.dim or self.leader not in (None, port):
            return None
        even = Shard(0, even_bounds(self.extent, ranks))
        if isinstance(role, RowWindow):
            if shard.repeats > 1:
                return even
            if self.suggest:
                return Shard(0, self.suggest(shard))
            return Shard(0, shard.bounds) if shard.period == self.extent else even
        period, rest = divmod(shard.period, role.inner)
        if rest or self.extent % period or period == 1 < self.extent + role.inner + role.outer - 2:
            return None
        if period < self.extent and any(isinstance(other, RowWindow) for other in self.ports.values()):
            return even
        return Shard(0, tuple((bound + role.inner // 2) // role.inner for bound in shard.bounds), self.extent // period)

    def divide(self, work: Shard, ports: Sequence[Port], operands: int, near: Sequence[Shard] = ()) -> Strategy:
        """The strategy that gives each rank its share of `work`. `near` are shards that results should line up with."""
        ranks = len(work.bounds) - 1
        if not work.sizes[0] and any(isinstance(self.ports.get(port), Partial) for port in ports[:operands]):
            work = Shard(0, even_bounds(self.extent, ranks))  # the first rank adds the bias, so it must not idle
        placements = [_place(port, self.ports.get(port), work, port.index >= operands) for port in ports]
        settled = list(placements)
        for port in ports[operands:]:
            role = self.ports.get(port)
            if role is None:
                raise PlanError(f"A rule's factor gives no role to result {port.index - operands}.")
            if isinstance(role, Scattered | RowWindow):
                dim, size = role.dim, port.shape[role.dim]
                fitting = (shard.bounds for shard in near if (shard.dim, shard.period) == (dim, size))
                settled[port.index] = Shard(dim, next(fitting, even_bounds(size, ranks)))
        return Strategy(tuple(placements), tuple(settled), work.bounds)


@dataclass(frozen=True)
class Linear:
    """The results are linear in these operands together, so a pending sum can pass through."""

    operands: tuple[Port, ...]

    def strategy(self, ports: Sequence[Port], operands: int) -> Strategy:
        placements = tuple(SUM if port in self.operands or port.index >= operands else REPLICATE for port in ports)
        return Strategy(placements, placements)


@dataclass(frozen=True)
class Diverges:
    """Ranks that run the op whole may still get different results, so the first rank's is taken."""


@dataclass(frozen=True)
class Ring:
    """Two factors on one axis. A rank keeps its share of the first, and every share of the second comes by in turn.

    The results of the visits are added up, unless the op has registered a merge.
    """

    staying: Factor
    visiting: Factor
    updated: Port | None = None  # if given, each visit's result takes this operand's place in the next
    splits_whole: bool = True  # whether it may divide `staying` where no operand is split along that yet


Hint = Factor | Linear | Diverges | Ring | Lines


def _place(port: Port, role: Role | None, work: Shard, is_result: bool) -> Placement:
    if isinstance(role, SubDim):
        return Shard(role.dim, tuple(bound * role.inner for bound in work.bounds), work.repeats * role.outer)
    if isinstance(role, RowWindow):
        rows = tuple(tuple(filter(None, role.rows(a, b))) if a < b else () for a, b in pairwise(work.bounds))
        if bounds := _tiling(rows, port.shape[role.dim]):
            return Shard(role.dim, bounds)
        return Overlap(role.dim, rows) if is_result else Halo(role.dim, rows, role.fill)
    if isinstance(role, Scattered):
        return SUM
    return role if isinstance(role, Partial) else REPLICATE


def _tiling(rows: tuple[Rows, ...], size: int) -> Bounds | None:
    """The bounds of windows that are simply shards."""
    bounds = [0]
    for spans in rows:
        if spans and spans != (range(bounds[-1], bounds[-1] + len(spans[0])),):
            return None
        bounds.append(bounds[-1] + sum(map(len, spans)))
    return tuple(bounds) if bounds[-1] == size else None


def broadcast_roles(result: Port, dim: int, operands: Sequence[Port | None]) -> dict[Port | None, Role]:
    """The dimension of each operand that lines up with `dim` of `result`, unless it is broadcast."""
    back = dim - result.ndim
    return {
        port: back
        for port in operands
        if isinstance(port, Port) and port.ndim >= -back and port.shape[back] == result.shape[dim]
    }


def untouched(ports: Sequence[Port | None], ndim: int, touched: Sequence[int] = ()) -> list[Hint]:
    """A factor for each dimension, other than `touched`, that all `ports` share by position."""
    skipped = {dim % max(ndim, 1) for dim in touched}
    return [Factor(dict.fromkeys(ports, dim)) for dim in range(ndim) if dim not in skipped]


def einsum(equation: str, ports: Sequence[Port | None], summed: str = "") -> list[Hint]:
    """A factor for each letter that the results keep or that is in `summed`. A "_" is needed whole."""
    inputs, outputs = (side.split(",") for side in equation.split("->"))
    factors: list[Hint] = []
    for letter in dict.fromkeys("".join(inputs + outputs).replace("_", "")):
        roles: dict[Port | None, Role] = {
            port: term.index(letter) for port, term in zip(ports, inputs + outputs) if letter in term
        }
        lacking = [port for port, term in zip(ports[len(inputs) :], outputs) if port and letter not in term]
        if letter in summed or not lacking:
            factors.append(Factor(roles | dict.fromkeys(lacking, SUM)))
    return factors


def is_split(placement: Placement) -> bool:
    """Whether ranks hold real parts. A dimension of size 1 has a single owner, whose copy is all there is."""
    return isinstance(placement, RowPlacement) and not (isinstance(placement, Shard) and placement.period <= 1)


def numel(port: Port) -> int:
    return math.prod(port.shape)
