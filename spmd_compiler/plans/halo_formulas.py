"""A halo in closed form: the rows that a rank's outputs read, and the bytes that a rank between two others gets."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import sympy
from torch import fx

from spmd_compiler import ir
from spmd_compiler.rules.factors import Factor, RowWindow
from spmd_compiler.rules.strategies import sharding_options
from spmd_compiler.sharding.placements import Halo, RowPlacement, Shard, TensorType
from spmd_compiler.sharding.routes import exchange_of

FIRST, STOP = sympy.symbols("a b", integer=True)


@dataclass(frozen=True)
class HaloSize:
    node: str
    op: str  # that reads it
    axis: int
    dim: int
    bounds: tuple[int, ...]  # of the shards
    reach: tuple[tuple[int, int], ...]  # by rank: from the first row that it reads to past the last
    received: tuple[int, ...]  # by rank: rows from other ranks
    reads: str  # the rows that outputs [a, b) read; empty if that is not linear in a and b
    rows: str  # beyond a shard that is aligned with the outputs
    bytes: str  # in those rows, with P0, P1, ... for the sizes of the mesh axes


def halo_sizes(program: ir.Program) -> Iterator[HaloSize]:
    """Describe each halo of the forward. The backward sends the same rows the other way."""
    for node in program.graph.nodes:
        step = ir.step_of(node)
        if not (step and step.communicates and isinstance(step.after, Halo)) or ir.is_backward(node):
            continue
        exchange, (reader, window) = exchange_of(step.before, step.after), _reader(node, step.after.dim)
        assert exchange and isinstance(step.before, Shard)
        work = ir.choice_of(reader).work[step.axis] if ir.is_op(reader) else None
        line = _line(window, work) if window and work and _is_read_by(window, work, step.after) else None
        received = tuple(exchange.rows_received())
        cuts = tuple(
            (axis, each.dim)
            for axis, each in enumerate(step.source)
            if isinstance(each, RowPlacement) and axis != step.axis
        )
        ends = [[row for span in rows if span for row in (span[0], span[-1])] for rows in step.after.rows]
        yield HaloSize(
            node.name,
            ir.op_name(reader),
            step.axis,
            step.after.dim,
            step.before.bounds,
            tuple((min(rows), max(rows) + 1) if rows else (0, 0) for rows in ends),
            received,
            *_closed_form(ir.type_of(node), step.after.dim, cuts, line, max(received)),
        )


def _reader(halo: fx.Node, dim: int) -> tuple[fx.Node, RowWindow | None]:
    while ir.step_of(reader := min(halo.users, key=lambda user: (ir.is_backward(user), not ir.is_op(user)))):
        halo = reader
    if not ir.is_op(reader):
        return reader, None
    query = ir.decision_of(reader).query
    spec = query.specs[ir.operands_of(reader).index(halo)]
    roles = (option.specs.get(spec) for option in sharding_options(query) if isinstance(option, Factor))
    return reader, next((role for role in roles if isinstance(role, RowWindow) and role.dim == dim), None)


def _is_read_by(window: RowWindow, work: tuple[int, ...], halo: Halo) -> bool:
    """Tell whether the halo is this window's own, and no wider one that serves later layers too."""
    return all(
        a == b or tuple(filter(None, window.rows(a, b))) == rows for (a, b), rows in zip(pairwise(work), halo.rows)
    )


def _line(window: RowWindow, work: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return (slope, start, stop) if outputs [a, b) read rows [slope * a + start, slope * b + stop)."""
    spans = [(0, 1), (1, 2), *((a, b) for a, b in pairwise(work) if a < b)]
    reads = [window.rows(a, b) for a, b in spans]
    if any(len(rows) != 1 for rows in reads):
        return None
    slope = reads[1][0].start - reads[0][0].start
    start, stop = reads[0][0].start, reads[0][0].stop - slope
    fits = all(rows == (range(slope * a + start, slope * b + stop),) for rows, (a, b) in zip(reads, spans))
    return (slope, start, stop) if fits else None


@functools.lru_cache(maxsize=1024)
def _closed_form(
    tensor: TensorType, dim: int, cuts: tuple[tuple[int, int], ...], line: tuple[int, int, int] | None, most: int
) -> tuple[str, str, str]:
    sizes = list(map(sympy.Integer, tensor.shape))
    for axis, cut in cuts:
        sizes[cut] = sympy.ceiling(sizes[cut] / sympy.Symbol(f"P{axis}", positive=True))
    row_bytes = tensor.dtype.itemsize * sympy.prod(sizes[:dim] + sizes[dim + 1 :])
    if not line:
        return "", f"at most {most}", str(most * row_bytes)
    slope, start, stop = line
    first, last = slope * FIRST + start, slope * STOP + stop
    before, after = sympy.Max(slope * FIRST - first, 0), sympy.Max(last - slope * STOP, 0)
    return f"[{first}, {last})", f"{before} + {after}", str((before + after) * row_bytes)
