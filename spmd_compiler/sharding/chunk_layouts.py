"""The layouts of a graph's inputs and outputs, which are sharded as `torch.chunk` and DTensor shard them.

`dims` name, for each mesh axis, the dimension that it shards, or NO_DIM if the tensor is replicated along it.
"""

import itertools
from collections.abc import Sequence

from spmd_compiler.sharding.placements import REPLICATE, Layout, Shard, chunk_bounds

NO_DIM = -1


def chunk_layout(shape: Sequence[int], dims: Sequence[int], mesh: Sequence[int]) -> Layout:
    return tuple(
        REPLICATE if dim == NO_DIM or ranks == 1 else Shard(dim, chunk_bounds(shape[dim], ranks))
        for dim, ranks in zip(dims, mesh)
    )


def chunk_slices(
    shape: Sequence[int], dims: Sequence[int], mesh: Sequence[int], coordinate: Sequence[int]
) -> tuple[slice, ...]:
    """Return the index of the shard of the rank at `coordinate`."""
    slices = [slice(0, size) for size in shape]
    for dim, ranks, rank in zip(dims, mesh, coordinate):
        if dim != NO_DIM:
            slices[dim] = slice(*chunk_bounds(shape[dim], ranks)[rank : rank + 2])
    return tuple(slices)


def distinct_chunks(shape: Sequence[int], dims: Sequence[int], mesh: Sequence[int]) -> dict[int, tuple[slice, ...]]:
    """Return the index of each shard that has elements, by the first rank that holds it, in row-major order."""
    found = {}
    for rank, coordinate in enumerate(itertools.product(*map(range, mesh))):
        slices = chunk_slices(shape, dims, mesh, coordinate)
        is_replica = any(at and dim == NO_DIM for at, dim in zip(coordinate, dims))
        if not is_replica and all(each.stop > each.start for each in slices):
            found[rank] = slices
    return found


def chunk_dims(layout: Layout) -> list[int]:
    """Return the `dims` of the DTensor that is closest to `layout`. A DTensor here shards a dimension only once."""
    dims: list[int] = []
    for placement in layout:
        dims.append(placement.dim if isinstance(placement, Shard) and placement.dim not in dims else NO_DIM)
    return dims
