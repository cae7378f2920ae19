"""Finds the results of a call that overlap in memory, and so must still do so as plain tensors."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from spmd_compiler.eager.values import Base, Geometry, Value, View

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
