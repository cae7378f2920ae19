"""Finds the results of a call that overlap in memory, and so must still do so as plain tensors."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from spmd_compiler.eager.values import Base, Geometry, Value, View
from spmd_compiler.torch_private import subclasses

MAX_WORK = 10_000  # of NumPy's search for a common element


def common_sources(outputs: Sequence[Value], state: Sequence[Value]) -> dict[Base, Value]:
    """For each base of which an output overlaps another result, find the last view that they all derive from."""
    groups: dict[Base, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate((outputs, state)):
        for value in values:
            groups[value.base][side].append(value)
    found = {}
    for base, (returned, kept) in groups.items():
        pairs = itertools.chain(itertools.combinations(returned, 2), itertools.product(returned, kept))
        if any(_overlap(one.geometry, other.geometry) for one, other in pairs):
            for first, *others in zip(*map(_path, (*returned, *kept))):
                if all(other is first for other in others):
                    found[base] = first
    return found


def _path(value: Value) -> list[Value]:
    """List the values from the base to `value`."""
    path = [value]
    while isinstance(value, View):
        path.append(value := value.parent)
    return path[::-1]


def share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Return whether two tensors are plain, and lie in one storage."""
    are_plain = all(type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ for x in (one, other))
    with subclasses.without_subclass_functions():
        return are_plain and subclasses.share_memory(one, other)


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Return whether two tensors are plain, and have an element in common."""
    return share_storage(one, other) and _overlap(*(Geometry.of(x, int(x.storage_offset())) for x in (one, other)))


def _overlap(one: Geometry, other: Geometry) -> bool:
    """Return whether two views of one base have an element in common."""
    anchor = np.empty(1, np.uint8)

    def addresses(geometry: Geometry) -> np.ndarray:
        """Make an array with the view's bytes at their addresses. NumPy only computes with those, and reads none."""
        size = geometry.dtype.itemsize
        start = as_strided(anchor, (geometry.offset * size + 1,), (1,))[-1:]
        return as_strided(start, (*geometry.shape, size), (*(stride * size for stride in geometry.strides), 1))

    try:
        return np.shares_memory(addresses(one), addresses(other), MAX_WORK)  # type: ignore[arg-type]
    except (RuntimeError, ValueError):  # too hard to tell
        return True
