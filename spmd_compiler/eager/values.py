"""The data behind a `Sharded` tensor: a `Base`, which holds this rank's shard, or a lazy `View` of one.

The shard of a view need not be a view of the base's shard: after `x[..., 1:]`, rows may belong to another rank. So
views cannot share memory as they do in torch. Instead, an in-place op gives the base a new shard, and each view is
computed again from its base when it is next read.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from spmd_compiler.eager.op_calls import OpCall
from spmd_compiler.local.memory_order import dense_strides, order_of_strides
from spmd_compiler.sharding.placements import Layout
from spmd_compiler.torch_private import subclasses, tracing


class Geometry(NamedTuple):
    """The global shape, strides and type of a tensor, as a single process would have it."""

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
        """The dimensions in memory order, outermost first."""
        return order_of_strides(self.shape, self.strides)

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def dense(self) -> Geometry:
        """Return the geometry with the same memory order, but with no gaps and no overlaps."""
        strides = dense_strides(self.shape, self.order)
        # The stride of a dimension of size 1 tells ATen the memory format.
        is_dense = all(size == 1 or a == b for size, a, b in zip(self.shape, strides, self.strides))
        return self._replace(strides=self.strides if is_dense else tuple(strides), offset=0)


@dataclass(eq=False, slots=True)
class LocalShard:
    """This rank's local tensor, with its layout on the mesh. A replicated value has one too."""

    tensor: torch.Tensor
    layout: Layout
    agreed: bool = False  # whether all replicas are known to be bitwise equal. Kernels may round differently by rank.
    version: int = field(init=False)  # of `tensor`, to notice a write by the user, who may hold it too

    def __post_init__(self) -> None:
        self.version = subclasses.version_of(self.tensor)


class Scalars(NamedTuple):
    """The numbers that went into a value outside a call, which ranks have yet to compare."""

    digest: int  # of the Python numbers
    tensors: tuple[torch.Tensor, ...]  # plain ones of one element
    is_tracked: bool = False  # whether the op that is about to use them records a backward


class PlainCopy:
    """A gathered view that a plain tensor has as its `.data`. In one process, it would be the base's own memory."""

    def __init__(self, holder: torch.Tensor, values: torch.Tensor, chain: tuple[OpCall, ...], line: str) -> None:
        self._holder, self._storage = weakref.ref(holder), weakref.ref(values.untyped_storage())
        self.chain, self.line, self._gathered = chain, line, values.clone(memory_format=torch.contiguous_format)

    @property
    def holder(self) -> torch.Tensor | None:
        """The plain tensor, while it has that `.data`."""
        if (x := self._holder()) is None or (x.shape, x.dtype) != (self._gathered.shape, self._gathered.dtype):
            return None
        return x if x.untyped_storage() is self._storage() else None

    @property
    def is_written(self) -> bool:
        """Whether its bits have changed. No version counts a write through `.data`."""
        if (x := self.holder) is None or x.is_meta or tracing.any_fake([self._gathered]):
            return False
        with subclasses.with_default_keys():
            return not torch.equal(*(each.detach().reshape(-1).view(torch.uint8) for each in (x, self._gathered)))


@dataclass(eq=False, slots=True)
class Base:
    """A value that owns its memory, as `Tensor._base` does. All in-place ops on its views update it."""

    geometry: Geometry
    part: LocalShard
    ranks: Any  # the mesh executor that it is on (executor.py)
    cut: Layout | None = None  # a pending layout, to which it is redistributed when an op first reads it
    writes: int = 0  # counts in-place ops, as torch's version counter does
    is_shared: bool = False  # whether a DTensor of the user's holds the local tensor
    is_weight: bool = False  # whether it is a weight, or computed from weights alone
    watchers: weakref.WeakValueDictionary[int, Any] | None = None  # DTensors whose autograd history a write may change
    memory: torch.Tensor | None = None  # the plain tensor that it stands for, if any
    memory_version: int = 0  # its version when the two were last equal
    on_write: Callable[[], None] | None = None  # runs before each write, while it stands for a tensor of the user's
    is_exposed: bool = False  # whether `memory` is its local tensor for good, since plain tensors read and write that
    storage: Any = None  # what `untyped_storage` returns (memory.py)
    scalars: Scalars | None = None
    copies: tuple[PlainCopy, ...] = ()  # they spare it a gather, until it or one of them is written

    @property
    def is_held(self) -> bool:
        """Whether the user holds the local tensor, so that a write must keep its layout and go into it."""
        return self.is_shared or self.is_exposed

    @property
    def is_users(self) -> bool:
        """Whether a write may reach the local tensor, now or when the call returns. No other is ever written."""
        return self.is_held or self.on_write is not None

    @property
    def is_behind(self) -> bool:
        """Whether `memory` has been written under another name."""
        return self.memory is not None and subclasses.version_of(self.memory) != self.memory_version

    def stand_for(self, memory: torch.Tensor) -> None:
        self.memory, self.memory_version = memory, subclasses.version_of(memory)

    def note_write(self) -> None:
        """Record that the local tensor was written in place, which makes all views stale."""
        self.part, self.writes = LocalShard(self.part.tensor, self.part.layout, self.part.agreed), self.writes + 1

    def watch(self, x: torch.Tensor) -> None:
        """Remember a DTensor that shares this value, without keeping it alive."""
        if self.watchers is None:
            self.watchers = weakref.WeakValueDictionary()
        self.watchers[id(x)] = x

    # These two let code treat a base as a view of itself.

    @property
    def base(self) -> Base:
        return self

    @property
    def chain(self) -> tuple[OpCall, ...]:
        return ()


@dataclass(eq=False, slots=True)
class View:
    """A view op on another value, with its result cached until the base is next written."""

    geometry: Geometry
    base: Base
    parent: Base | View
    call: OpCall
    part: LocalShard | None = None
    writes: int = 0  # of the base, when `part` was computed

    @property
    def chain(self) -> tuple[OpCall, ...]:
        """The view ops that lead here from the base."""
        calls, value = [], self
        while isinstance(value, View):
            calls.append(value.call)
            value = value.parent  # type: ignore[assignment]
        return tuple(reversed(calls))

    @property
    def is_current(self) -> bool:
        return self.part is not None and self.writes == self.base.writes and not self.base.is_exposed


Value = Base | View
Input = Value | torch.Tensor  # a plain tensor counts as replicated
