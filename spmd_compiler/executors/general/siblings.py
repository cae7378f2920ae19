"""Finds the ranks whose programs may differ from this rank's only in a few offsets."""

from spmd_compiler import ir
from spmd_compiler.sharding.placements import Halo, Overlap, Placement, Shard, row_count

MIN_RANKS = 4  # of an axis with two inner ranks


def inner_axes(mesh: tuple[int, ...], coordinate: tuple[int, ...]) -> list[int]:
    """Return the axes on which this rank is neither first nor last, and some other rank is neither."""
    return [axis for axis, size in enumerate(mesh) if size >= MIN_RANKS and 0 < coordinate[axis] < size - 1]


def siblings(program: ir.Program, coordinate: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return, for each axis, the first and the last inner rank that hold as many rows of each tensor as this one."""
    found = []
    layouts = {placed.produced for node in program.graph.nodes if (placed := ir.info(node).placed)}
    layouts |= {each.layout for each in (*program.input_layouts.values(), *program.output_layouts.values())}
    for axis in inner_axes(program.mesh, coordinate):
        placements = list({layout[axis] for layout in layouts})
        sizes = list(zip(*(_rows_by_rank(each, program.mesh[axis]) for each in placements)))
        alike = [rank for rank in range(1, len(sizes) - 1) if sizes[rank] == sizes[coordinate[axis]]]
        ends = sorted({*alike[:1], *alike[-1:]} - {coordinate[axis]})
        found += [(*coordinate[:axis], rank, *coordinate[axis + 1 :]) for rank in ends]
    return found


def _rows_by_rank(placement: Placement, ranks: int) -> tuple[int, ...]:
    if isinstance(placement, Halo | Overlap):
        return tuple(map(row_count, placement.rows))
    return placement.sizes if isinstance(placement, Shard) else (0,) * ranks
