"""Which of a call's results must share memory when they become plain tensors."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from spmd_compiler.eager.values import Base, Geometry, Value, View

MAX_WORK = 10_000  # of NumPy's search for a common element


def common_sources(outputs: Sequence[Value], state: Sequence[Value]) -> dict[Base, Value]:
    """For each base of which an output has elements in common with another result, the view that leads to them all."""
    groups: dict[Base, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate((outputs, state)):
        for value in values:
            groups[value.base][side].append(value)
    found = {}
    for base, (returned, kept) in groups.items():
        pairs = itertools.chain(itertools.combinations(returned, 2), itertools.product(returned, kept))
        if any(_overlap(one.geometry, other.geometry) for one, other in pairs):
            paths = zip(*map(_path, (*returned, *kept)))
            found[base] = [steps[0] for steps in paths if all(step is steps[0] for step in steps)][-1]
    return found


def _path(value: Value) -> list[Value]:
    """From its base."""
    path = [value]
    while isinstance(value, View):
        path.append(value := value.parent)
    return path[::-1]


def _overlap(one: Geometry, other: Geometry) -> bool:
    anchor = np.empty(1, np.uint8)

    def addresses(geometry: Geometry) -> np.ndarray:
        """NumPy only computes with them."""
        size = geometry.dtype.itemsize
        start = as_strided(anchor, (geometry.offset * size + 1,), (1,))[-1:]
        return as_strided(start, (*geometry.shape, size), (*(stride * size for stride in geometry.strides), 1))

    try:
        return np.shares_memory(addresses(one), addresses(other), MAX_WORK)  # type: ignore[arg-type]
    except (RuntimeError, ValueError):  # too hard to tell
        return True
