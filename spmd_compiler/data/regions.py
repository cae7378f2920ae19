"""The argument `at`: a region of an array, of which each rank reads or writes a part.

zarr and h5py have no views: their `array[t]` reads the whole step. So the two indices are joined into one.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spmd_compiler import package
from spmd_compiler.errors import SpmdError


@dataclass(frozen=True)
class Region:
    indices: tuple[int | range, ...]  # for each dimension of the array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(each) for each in self.indices if isinstance(each, range))

    def part(self, slices: Sequence[slice]) -> "Region":
        remaining = iter(slices)
        return Region(tuple(each[next(remaining)] if isinstance(each, range) else each for each in self.indices))

    @property
    def index(self) -> tuple[int | slice, ...]:
        """The index into the array. A step of 1 is left out, since simple readers take none."""
        return tuple(
            each if isinstance(each, int) else slice(each.start, each.stop, None if each.step == 1 else each.step)
            for each in self.indices
        )

    @property
    def bounds(self) -> list[tuple[int, int]]:
        """The first and the last index along each dimension of the array. The region must not be empty."""
        return [(each, each) if isinstance(each, int) else (each[0], each[-1]) for each in self.indices]


def region_of(array: Any, at: Any, what: str) -> Region:
    """Apply `at`, which may have integers, slices and one ellipsis, to the array's shape."""
    if not hasattr(array, "shape"):
        raise SpmdError(
            f"At {package.current_line()}, {what} is a {type(array).__name__}, which has no shape. Pass a tensor, or "
            "an array of NumPy, zarr, h5py or xarray. Of a file or a dataset, open one variable."
        )
    shape, given = tuple(map(int, array.shape)), list(at) if isinstance(at, tuple) else [at]
    gap = next((place for place, each in enumerate(given) if each is ...), len(given))
    rest = given[gap + 1 :]
    given = [*given[:gap], *[slice(None)] * (len(shape) - gap - len(rest)), *rest]
    try:
        indices = tuple(
            range(size)[each if isinstance(each, slice) else operator.index(each)]
            for size, each in zip(shape, given, strict=True)
        )
        if not any(isinstance(each, range) and each.step < 0 for each in indices):
            return Region(indices)
    except (IndexError, TypeError, ValueError):
        pass
    raise SpmdError(
        f"At {package.current_line()}, at={at!r} is no index into {what}, of shape {shape}. Give integers within "
        "that shape, and slices that run forwards."
    )
