"""What a call's sharded tensors become for the user: DTensors or plain tensors, which share memory as they did."""

from __future__ import annotations

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from spmd_compiler.eager import tensor, tensor_types
from spmd_compiler.eager.calls import Call
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Base, Value
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.sharing import common_sources
from spmd_compiler.planner.inputs import LARGE
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import dtensor, subclasses


class Entry(NamedTuple):
    """A tensor of the user's, and what stands for it in the call."""

    theirs: torch.Tensor
    ours: Sharded
    value: Value  # of `ours`, at the start
    writes: int  # of its base, at the start
    version: int  # of `theirs`


class Exports:
    """For one call. `original` gives the user's tensor for one that stands for it, and any other unchanged."""

    def __init__(
        self, call: Call, entries: Collection[Entry], original: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self.call, self.team, self._entries, self._original = call, call.team, entries, original
        self.gathered: list[torch.Tensor] = []  # the results that have become plain
        self._sources: dict[Base, Value] = {}  # of results that share memory, the view that leads to them all
        self._wholes: dict[Base, torch.Tensor] = {}  # those views as plain tensors
        self._left: dict[tuple[int, bool], tuple[Sharded, torch.Tensor]] = {}

    def find_shared_memory(self, returned: list[Value], kept: list[Value]) -> None:
        """Call it before any of these is exported."""
        if not self.call.has_dtensors:
            self._sources = common_sources(returned, kept)

    def state(self, sharers: Counter[Base], x: torch.Tensor) -> torch.Tensor:
        """State stays split. With plain inputs it keeps our type, unless it shares memory with a plain tensor."""
        if not isinstance(x, Sharded) or self._original(x) is not x:
            return self._original(x)
        base, as_dtensor = x.value.base, self.call.has_dtensors
        if not as_dtensor and self._view_of_input(x) is not None:
            return self._public(x, False)
        has_gradient = x.retains_grad or (x.is_leaf and x.requires_grad)
        if not has_gradient and (base in self._sources or (id(x), as_dtensor) in self._left):
            return self._public(x, as_dtensor)
        if has_gradient or sharers[base] > 1 or split_dims(base.part.layout) or base.cut:
            return self._public(x, True, self.team.export_state) if as_dtensor else x
        return self._public(x, False)

    def buffer(self, x: torch.Tensor) -> torch.Tensor:
        is_split = isinstance(x, Sharded) and bool(split_dims(x.value.base.part.layout))
        return self._public(x, self.call.has_dtensors and (is_split or (id(x), True) in self._left))

    def output(self, x: torch.Tensor) -> torch.Tensor:
        x = self._public(x, self.call.has_dtensors)
        return self.team.export(x) if self.call.has_dtensors and not tensor_types.subclass_of(x) else x

    def _public(self, x: torch.Tensor, as_dtensor: bool, export: Any = None) -> torch.Tensor:
        if not isinstance(x := self._original(x), Sharded):
            return x
        if (id(x), as_dtensor) not in self._left:
            kind = tensor_types.subclass_of(x)
            if kind and as_dtensor and split_dims(x.value.base.part.layout):
                raise SpmdError(
                    f"A result of shape {tuple(x.shape)} would be a {kind.cls.__name__} in one process, but with a "
                    f"DTensor among the inputs it is a DTensor, which cannot be both. {tensor_types.REMEDY}"
                )
            with subclasses.without_subclass_functions():
                public = (export or self.team.export)(x) if as_dtensor and not kind else self._plain(x)
            self._left[id(x), as_dtensor] = x, tensor_types.checked(kind).apply_to(public) if kind else public
        return self._left[id(x), as_dtensor][1]

    def _plain(self, x: Sharded) -> torch.Tensor:
        if (view := self._view_of_input(x)) is not None:
            return view
        if (source := self._sources.get(base := x.value.base)) is None:
            self.gathered.append(tensor.whole(x))
            return self.gathered[-1]
        if base not in self._wholes or (x.requires_grad and not self._wholes[base].requires_grad):
            self._wholes[base] = self._gather_source(x, source)
        start = self._wholes[base] if x.requires_grad else self._wholes[base].detach()
        return functools.reduce(lambda each, view: view.run([each]), x.value.chain[len(source.chain) :], start)

    def _gather_source(self, x: Sharded, source: Value) -> torch.Tensor:
        """With the history of `x`, which is a view of it."""
        if math.prod(source.geometry.shape) >= max(LARGE, 4 * x.numel()) and split_dims(source.base.part.layout):
            warnings.warn(
                f"Results of the call share memory, so a tensor of shape {source.geometry.shape} becomes whole on "
                "every rank. Return a clone instead of the view.",
                stacklevel=2,
            )
        root: Any = dtensor.root_of(x)
        if not (x.requires_grad and root.value in (source, source.base)):
            root = x if x.value is source else Sharded(source)
        replayed = () if root.value is source else source.chain
        whole = tensor.whole(functools.reduce(lambda each, view: view.run([each]), replayed, root))
        self.gathered.append(whole)
        return whole

    def _view_of_input(self, x: Sharded) -> torch.Tensor | None:
        for theirs, ours, value, *_ in self._entries:
            is_view = x.value.base is value is ours.value and is_plain_tensor(theirs) and type(theirs) is not Parameter
            if is_view and not any(view.op is torch.ops.aten.as_strided.default for view in x.value.chain):
                start = tensor_types.plain(theirs)
                start = start if x.requires_grad or not start.requires_grad else start.detach()
                if start.requires_grad == x.requires_grad:
                    return functools.reduce(lambda tensor, view: view.run([tensor]), x.value.chain, start)
        return None


def is_plain_tensor(x: torch.Tensor) -> bool:
    return type(x) in (torch.Tensor, Parameter) or subclasses.is_plain_subclass(x)
