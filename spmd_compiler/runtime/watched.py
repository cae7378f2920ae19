"""The tensors that ranks must agree on, and how to find those on which they do not."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

SAME_WEIGHTS = (
    "Seed every rank alike before building the model, load one checkpoint on all, or set broadcast_weights=True."
)

Cut = tuple[tuple[int, ...], tuple[int, ...]]
"""The shape of a mesh, and the axes along which its ranks hold different parts of a tensor."""
WHOLE: Cut = (), ()


@dataclass(frozen=True)
class Watched:
    """A tensor at a graph's edge that ranks must agree on."""

    position: int
    name: str
    is_weight: bool = False
    computed: bool = False  # whether ranks may differ by rounding
    split_axes: tuple[int, ...] = ()  # ranks along these axes hold different parts

    def key(self, number: int, coordinate: Sequence[int]) -> str:
        """Equal on the ranks that hold the same part of the tensor with this number."""
        return f"{number} {[coordinate[axis] for axis in self.split_axes]}"

    def cut(self, mesh: Sequence[int]) -> Cut:
        axes = tuple(axis for axis in self.split_axes if mesh[axis] > 1)
        return (tuple(mesh), axes) if axes else WHOLE


def holders(cut: Cut, members: Sequence[int], rank: int) -> Sequence[int]:
    """The members that hold the same part as `rank`."""
    mesh, axes = cut
    for axis in sorted(axes):
        stride, size = math.prod(mesh[axis + 1 :]), mesh[axis]
        own = members.index(rank) // stride % size
        members = [member for at, member in enumerate(members) if at // stride % size == own]
    return members


def differences(
    prints: Mapping[int, Mapping[str, Any]], differ: Callable[[Any, Any], bool]
) -> list[tuple[int, int, list[int]]]:
    """From each rank's prints by key: a tensor's number, the first rank with a part of it, and those that differ."""
    first: dict[str, tuple[int, Any]] = {}
    differing: dict[str, list[int]] = {}
    for rank, by_key in prints.items():
        for key, own in by_key.items():
            if differ(first.setdefault(key, (rank, own))[1], own):
                differing.setdefault(key, []).append(rank)
    return [(int(key.split()[0]), first[key][0], ranks) for key, ranks in differing.items()]
