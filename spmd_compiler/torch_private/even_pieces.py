"""A patch that lets one loop on a CPU copy those pieces of a concatenation that lie evenly spaced in one buffer.

Inductor makes a loop for each piece. A message repeats a norm's statistics for every peer, and theirs arrive side by
side, so a rank would have two loops for each peer and norm.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def _window_of(piece: Any) -> Any:
    """Return the piece as a strided view of a buffer, or None if it is not one yet."""
    from torch._inductor import ir

    view = piece.data if isinstance(piece, ir.TensorBox) else None
    return view if isinstance(view, ir.ReinterpretView) and view.get_device().type == "cpu" else None  # type: ignore[union-attr]


def _continues(run: Sequence[Any], piece: Any) -> bool:
    from torch._inductor.virtualized import V

    last, new = _window_of(run[-1]), _window_of(piece)
    if last is None or new is None or last.data is not new.data or last.get_dtype() != new.get_dtype():
        return False
    are_equal = V.graph.sizevars.statically_known_list_equals
    if not (are_equal(last.get_size(), new.get_size()) and are_equal(last.get_stride(), new.get_stride())):
        return False
    step = new.layout.offset - last.layout.offset
    if len(run) == 1:
        return V.graph.sizevars.statically_known_geq(step, 0)
    return V.graph.sizevars.statically_known_equals(step, last.layout.offset - _window_of(run[-2]).layout.offset)


def _as_one_piece(run: Sequence[Any]) -> Any:
    from torch._inductor import ir

    if len(run) == 1:
        return run[0]
    first, second = (_window_of(piece).layout for piece in run[:2])
    size, stride = [len(run), *first.size], [second.offset - first.offset, *first.stride]
    layout = ir.FixedLayout(first.device, first.dtype, size, stride, first.offset)
    stacked = ir.ReinterpretView(data=_window_of(run[0]).data, layout=layout)
    return ir.TensorBox(ir.View.create(stacked, [len(run) * first.size[0], *first.size[1:]]))


@contextlib.contextmanager
def joining_even_pieces() -> Iterator[None]:
    from torch._inductor.lowering import lowerings

    original = lowerings[torch.ops.aten.cat.default]

    def cat(pieces: Sequence[Any], dim: int = 0) -> Any:
        runs: list[list[Any]] = []
        for piece in pieces:
            if runs and dim == 0 and _continues(runs[-1], piece):
                runs[-1].append(piece)
            else:
                runs.append([piece])
        return original(list(map(_as_one_piece, runs)), dim)

    lowerings[torch.ops.aten.cat.default] = cat
    try:
        yield
    finally:
        lowerings[torch.ops.aten.cat.default] = original
