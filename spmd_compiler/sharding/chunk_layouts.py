"""The layouts of a graph's inputs and outputs, which are sharded as `torch.chunk` and DTensor shard them.

`dims` name, for each mesh axis, the dimension that it shards, or NO_DIM if the tensor is replicated along it.
"""

from collections.abc import Sequence

from spmd_compiler.sharding.placements import REPLICATE, Layout, Shard, chunk_bounds

NO_DIM = -1


def chunk_layout(shape: Sequence[int], dims: Sequence[int], mesh: Sequence[int]) -> Layout:
    return tuple(
        REPLICATE if dim == NO_DIM or ranks == 1 else Shard(dim, chunk_bounds(shape[dim], ranks))
        for dim, ranks in zip(dims, mesh)
    )


def chunk_dims(layout: Layout) -> list[int]:
    """Return the `dims` of the DTensor that is closest to `layout`. A DTensor here shards a dimension only once."""
    dims: list[int] = []
    for placement in layout:
        dims.append(placement.dim if isinstance(placement, Shard) and placement.dim not in dims else NO_DIM)
    return dims
