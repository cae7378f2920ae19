"""Fill a rank's window in place: first its shard, and then the halo of each mesh axis beside that.

Concatenating would copy the shard once for each axis. Inductor runs these writes in place, and touches no other row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from spmd_compiler.local import rows
from spmd_compiler.local.memory_order import inverse, permuted
from spmd_compiler.transport.halos import HaloExchange

Tensor = torch.Tensor


@dataclass(frozen=True)
class Window:
    buffer: Tensor  # its dimensions are in their order in memory
    order: tuple[int, ...]
    filled: tuple[range, ...]  # by dimension

    @classmethod
    def around(
        cls, parts: Sequence[Tensor], dim: int, order: tuple[int, ...], exchanges: Sequence[HaloExchange] = ()
    ) -> Window:
        """Make a window with room for these halos. Write the shard into it, which is `parts` joined along `dim`."""
        like = parts[0]
        shape = list(rows.resized(like.shape, dim, sum(part.shape[dim] for part in parts)))
        filled = list(map(range, shape))
        for exchange in exchanges:
            shape[exchange.dim], filled[exchange.dim] = exchange.length, exchange.own_span
        buffer = torch.empty([shape[each] for each in order], dtype=like.dtype, device=like.device)
        window, start = cls(buffer, order, tuple(filled)), filled[dim].start
        for part in parts:
            window = window._with(dim, [range(start, start + part.shape[dim])], part)
            start += part.shape[dim]
        return window

    @property
    def tensor(self) -> Tensor:
        """A view of the rows that have been written."""
        x = permuted(self.buffer, inverse(self.order))
        for dim, span in enumerate(self.filled):
            x = rows.take(x, dim, span)
        return x

    def extended(self, exchange: HaloExchange, slices: Sequence[Tensor], fill: float) -> Window:
        """Write the halo slices and the padding of one axis."""
        dim, own, window = exchange.dim, exchange.own_span, self
        if sides := [span for span in (range(own.start), range(own.stop, exchange.length)) if span]:
            parts = [exchange.join(self.tensor, slices, fill, span) for span in sides]
            window = self._with(dim, sides, rows.join(parts, parts[0], dim, wanted=self.order))
        return replace(window, filled=(*self.filled[:dim], range(exchange.length), *self.filled[dim + 1 :]))

    def _with(self, dim: int, spans: Sequence[range], values: Tensor) -> Window:
        """Write `values` into `spans` of one dimension, and into the filled rows of the others."""
        by_place = [spans if each == dim else [self.filled[each]] for each in self.order]
        partial = [at for at, runs in enumerate(by_place) if runs != [range(self.buffer.shape[at])]] or [0]
        indices: list[Tensor | None] = [None] * partial[0]
        for at in range(partial[0], partial[-1] + 1):  # indices with a gap between them would move to the front
            index = torch.cat([torch.arange(run.start, run.stop, device=values.device) for run in by_place[at]])
            indices.append(index.view([-1] + [1] * (partial[-1] - at)))
        return replace(self, buffer=torch.ops.aten.index_put(self.buffer, indices, permuted(values, self.order)))
