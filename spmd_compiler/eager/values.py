"""What a sharded tensor stands for.

A rank's part of a view need not be a view of its part of the base: rows may have changed rank. So no op writes
a part. A write gives the base a new one, and a view is computed from the base when it is next read.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from spmd_compiler.eager.op_calls import OpCall
from spmd_compiler.local.memory_order import order_of_strides
from spmd_compiler.sharding.placements import Layout
from spmd_compiler.torch_private import subclasses


class Geometry(NamedTuple):
    """Of a tensor as one process would have it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: torch.Tensor, offset: int = 0) -> Geometry:
        return cls(tuple(x.shape), x.stride(), offset, x.dtype, x.device)

    @property
    def order(self) -> tuple[int, ...]:
        return order_of_strides(self.shape, self.strides)

    def dense(self) -> Geometry:
        """With no gaps and no overlaps, in the same order."""
        return _dense(self)


@functools.lru_cache(maxsize=4096)
def _dense(geometry: Geometry) -> Geometry:
    strides, step = list(geometry.strides), 1
    for dim in reversed(geometry.order):
        strides[dim], step = step, step * max(geometry.shape[dim], 1)
    # The stride of a dimension of size 1 tells ATen the memory format.
    is_dense = all(size == 1 or a == b for size, a, b in zip(geometry.shape, strides, geometry.strides))
    return geometry._replace(strides=geometry.strides if is_dense else tuple(strides), offset=0)


@dataclass(eq=False, slots=True)
class Part:
    """What this process holds of a value."""

    tensor: torch.Tensor
    layout: Layout
    agreed: bool = False  # whether the ranks that hold copies are known to hold the same bits
    version: int = field(init=False)  # the user may hold `tensor` too, and write it

    def __post_init__(self) -> None:
        self.version = subclasses.version_of(self.tensor)


@dataclass(eq=False, slots=True)
class Base:
    """The memory that a tensor and its views share in one process."""

    geometry: Geometry
    part: Part
    ranks: Any  # the mesh executor that it is on (ranks.py)
    cut: Layout | None = None  # the layout that it takes once an op reads it
    writes: int = 0
    is_shared: bool = False  # whether the user holds the part's memory, so that a new part is copied into it
    is_weight: bool = False  # or computed from weights alone
    watchers: weakref.WeakValueDictionary[int, Any] | None = None  # DTensors whose history a write may change

    def note_write(self) -> None:
        """The part's memory has been written."""
        self.part, self.writes = Part(self.part.tensor, self.part.layout, self.part.agreed), self.writes + 1

    def watch(self, x: torch.Tensor) -> None:
        if self.watchers is None:
            self.watchers = weakref.WeakValueDictionary()
        self.watchers[id(x)] = x

    @property
    def base(self) -> Base:
        return self

    @property
    def chain(self) -> tuple[OpCall, ...]:
        return ()


@dataclass(eq=False, slots=True)
class View:
    geometry: Geometry
    base: Base
    parent: Base | View
    call: OpCall
    part: Part | None = None
    writes: int = 0  # of the base, when `part` was computed

    @property
    def chain(self) -> tuple[OpCall, ...]:
        """The calls that lead here from the base."""
        calls, value = [], self
        while isinstance(value, View):
            calls.append(value.call)
            value = value.parent  # type: ignore[assignment]
        return tuple(reversed(calls))

    @property
    def is_current(self) -> bool:
        return self.part is not None and self.writes == self.base.writes


Value = Base | View
