"""`grid_sample` from the rows that a rank holds. All other rows count as zeros.

ATen's kernel cannot be given a part of the input: a grid rescaled to that part rounds differently, and at a pixel's
centre the last bit decides the gradient. So coordinates are computed for the whole input, as ATen does.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from spmd_compiler.local.site import Tile

Tensor = torch.Tensor
BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
CUBIC = -0.75  # ATen's parameter of the cubic kernel


class Tap(NamedTuple):
    """One of the rows that each point reads along one dimension."""

    row: Tensor  # local, and valid even where it is not `held`
    held: Tensor
    weight: Any
    slope: Any  # of the weight, by the grid's coordinate


def to_pixels(coordinate: Any, size: int, align_corners: bool) -> Any:
    return (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5


@dataclass(frozen=True)
class Sampling:
    x: Tensor
    tile: Tile
    grid: Tensor
    mode: int
    padding: int
    align_corners: bool

    def forward(self) -> Tensor:
        terms = (self._read(taps) * _product([tap.weight for tap in taps]) for taps in self._corners())
        return functools.reduce(torch.add, terms)

    def backward(self, grad: Tensor, for_input: bool) -> tuple[Tensor | None, Tensor]:
        grad_input = self.x.new_zeros(self.x.shape) if for_input else None
        slopes: list[Any] = [0] * (self.x.ndim - 2)
        for taps in self._corners():
            weights, value = [tap.weight for tap in taps], self._read(taps)
            if grad_input is not None:
                term = (grad * _product(weights)).masked_fill(~_product([tap.held for tap in taps]), 0)
                grad_input = grad_input.index_put(self._indices(taps), term, accumulate=True)
            for at, tap in enumerate(taps):
                slopes[at] = slopes[at] + value * _product([tap.slope, *weights[:at], *weights[at + 1 :]])
        if self.mode == NEAREST:
            return grad_input, torch.zeros_like(self.grid)
        return grad_input, torch.stack([(grad * slope).sum(1) for slope in reversed(slopes)], -1)

    def _corners(self) -> Iterator[tuple[Tap, ...]]:
        return itertools.product(*map(self._taps, range(2, self.x.ndim)))

    def _indices(self, taps: tuple[Tap, ...]) -> tuple[Tensor, ...]:
        batch, channel = (self.tile.along(dim, torch.arange(self.x.shape[dim], device=self.x.device)) for dim in (0, 1))
        return batch, channel, *(tap.row for tap in taps)

    def _read(self, taps: tuple[Tap, ...]) -> Tensor:
        return self.x[self._indices(taps)].masked_fill(~_product([tap.held for tap in taps]), 0)

    def _taps(self, dim: int) -> list[Tap]:
        size, coordinate = self.tile.whole[dim], self.grid[:, None, ..., self.x.ndim - 1 - dim]
        place, scale = to_pixels(coordinate, size, self.align_corners), (size - self.align_corners) / 2
        if not self.align_corners and self.x.is_cpu and self.x.ndim == 4:
            # This kernel rounds the product and the difference only once. On a GPU, so does Triton.
            place = ((coordinate + 1).double() * (size / 2) - 0.5).to(place.dtype)
        if self.mode == BICUBIC:
            first = place.floor()
            return [
                self._tap(dim, self._padded(first + offset, size)[0], *_cubic(place - first, offset, scale))
                for offset in range(-1, 3)
            ]
        place, sign = self._padded(place, size)
        if self.mode == NEAREST:
            return [self._tap(dim, place.round(), 1, 0)]
        first = place.floor()
        return [
            self._tap(dim, first, first + 1 - place, -scale * sign),
            self._tap(dim, first + 1, place - first, scale * sign),
        ]

    def _padded(self, place: Tensor, size: int) -> tuple[Tensor, Any]:
        """Where a place outside reads, and the derivative of that."""
        if self.padding == ZEROS:
            return place, 1
        sign = torch.ones_like(place)
        low, span = (0, size - 1) if self.align_corners else (-0.5, size)
        if self.padding == REFLECTION and span:
            distance = (place - low).abs()
            extra, is_mirrored = distance.fmod(span), (distance / span).floor() % 2 == 1
            sign = torch.where(is_mirrored != (place < low), -sign, sign)
            place = torch.where(is_mirrored, span - extra, extra) + low
        return place.clamp(0, size - 1), sign.masked_fill((place <= 0) | (place >= size - 1), 0)

    def _tap(self, dim: int, row: Tensor, weight: Any, slope: Any) -> Tap:
        is_inside = (row >= 0) & (row < self.tile.whole[dim])
        index = row.masked_fill(~is_inside, 0).long()
        local, held = self.tile.locate(dim, index)
        return Tap(torch.where(held, local, index % self.x.shape[dim]), held & is_inside, weight, slope)


def _cubic(fraction: Tensor, offset: int, scale: float) -> tuple[Tensor, Tensor]:
    """The weight of the row at `offset`, and its slope."""
    distance, sign = (fraction - offset, scale) if offset <= 0 else (offset - fraction, -scale)
    if offset in (0, 1):
        weight = ((CUBIC + 2) * distance - (CUBIC + 3)) * distance * distance + 1
        return weight, (3 * (CUBIC + 2) * distance - 2 * (CUBIC + 3)) * distance * sign
    weight = ((CUBIC * distance - 5 * CUBIC) * distance + 8 * CUBIC) * distance - 4 * CUBIC
    return weight, ((3 * CUBIC * distance - 10 * CUBIC) * distance + 8 * CUBIC) * sign


def _product(factors: list[Any]) -> Any:
    return functools.reduce(operator.mul, factors)
