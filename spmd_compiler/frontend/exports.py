"""Turns the `Sharded` results of a call into DTensors or plain tensors, which alias each other as they did."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from spmd_compiler.eager import tensor, tensor_types
from spmd_compiler.eager.calls import Call
from spmd_compiler.eager.observers import stands_for
from spmd_compiler.eager.op_calls import OpCall, apply_views
from spmd_compiler.eager.structures import Walk
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Base, LocalShard, Value, View
from spmd_compiler.frontend.sharing import common_sources
from spmd_compiler.planner.inputs import LARGE
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import autograd_engine, dtensor, subclasses
from spmd_compiler.torch_private.dynamo import hides_its_history

aten = torch.ops.aten


class Entry(NamedTuple):
    """A tensor of the user's, and the `Sharded` tensor that stands for it in the call."""

    theirs: torch.Tensor
    ours: Sharded
    value: Value  # of `ours`, at the start
    writes: int  # of its base, at the start
    version: int  # of `theirs`
    own_version: int  # of `ours`


class Exports:
    """Exports the results of one call. `original` maps a stand-in to the user's tensor, and leaves any other."""

    def __init__(
        self, call: Call, entries: Collection[Entry], original: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self.call, self.executor, self._entries, self._original = call, call.executor, entries, original
        self.gathered: list[torch.Tensor] = []  # the results that were gathered into plain tensors
        self._sources: dict[Base, Value] = {}  # for results that overlap, the last view that they have in common
        self._gathered_sources: dict[Base, torch.Tensor] = {}
        self._roots: dict[Base, torch.Tensor] = {}
        self._views: dict[Value, list[Sharded]] = {}  # the results that are views, and have a gradient
        self._left: dict[tuple[int, bool], tuple[Sharded, torch.Tensor]] = {}

    def find_shared_memory(self, returned: list[Sharded], kept: list[Sharded]) -> None:
        """Find the results that overlap, and so must be gathered together. Call it before any is exported."""
        if not self.call.has_dtensors:
            self._sources = common_sources([x.spmd_value for x in returned], [x.spmd_value for x in kept])
            for x in (*returned, *kept):
                if isinstance(x.spmd_value, View) and x.requires_grad:
                    self._views.setdefault(x.spmd_value, []).append(x)

    def state(self, sharers: Counter[Base], x: torch.Tensor) -> torch.Tensor:
        """Export a tensor that the call has left in a module or an argument. `sharers` counts the results by base.

        State stays sharded: as a DTensor if the inputs were DTensors, and otherwise as the `Sharded` tensor itself. It
        becomes plain if it is replicated anyway, or aliases a plain tensor.
        """
        if not isinstance(x, Sharded) or self._original(x) is not x:
            return self._original(x)
        base, as_dtensor = x.spmd_value.base, self.call.has_dtensors
        if not as_dtensor and self._view_of_input(x) is not None:
            return self._public(x, False)
        is_leaf = not hides_its_history(x) and x.is_leaf
        has_gradient = x.retains_grad or (is_leaf and x.requires_grad)
        if (base in self._sources or (id(x), as_dtensor) in self._left) and not (has_gradient and is_leaf):
            return self._public(x, as_dtensor)
        if has_gradient or sharers[base] > 1 or split_dims(base.part.layout) or base.cut:
            return self._public(x, True, self.executor.export_state) if as_dtensor else x
        return self._public(x, False)

    def buffer(self, x: torch.Tensor) -> torch.Tensor:
        """Export a module's buffer: as a DTensor if the inputs were and it is sharded, and otherwise gathered."""
        is_split = isinstance(x, Sharded) and bool(split_dims(x.spmd_value.base.part.layout))
        return self._public(x, self.call.has_dtensors and (is_split or (id(x), True) in self._left))

    def output(self, x: torch.Tensor) -> torch.Tensor:
        """Export a returned tensor: as a DTensor if the inputs were, and otherwise gathered."""
        x = self._public(x, self.call.has_dtensors)
        return self.executor.export(x) if self.call.has_dtensors and not tensor_types.subclass_of(x) else x

    def _public(self, x: torch.Tensor, as_dtensor: bool, export: Any = None) -> torch.Tensor:
        """Convert a `Sharded` tensor, only once, and give it back the user's subclass if it has one."""
        if not isinstance(x := self._original(x), Sharded):
            return x
        if (id(x), as_dtensor) not in self._left:
            kind = tensor_types.subclass_of(x)
            kind = kind and tensor_types.checked(kind)
            is_dtensor = as_dtensor and (not kind or bool(split_dims(x.spmd_value.base.part.layout)))
            with subclasses.without_subclass_functions():
                public = (export or self.executor.export)(x) if is_dtensor else self._plain(x)
            is_direct = any(public is each for each in self.gathered)
            public = kind.apply_to(public) if kind and not is_dtensor else public
            stands_for(public, x, is_direct)
            self._left[id(x), as_dtensor] = x, public
            if not kind and (attributes := tensor_types.users_attributes(x)):  # a subclass shares them anyway
                vars(public).update(Walk(lambda each: self._public(each, as_dtensor))(attributes))
        return self._left[id(x), as_dtensor][1]

    def _plain(self, x: Sharded) -> torch.Tensor:
        """Gather `x`. If it aliases an input or another result, return a view of that instead."""
        view, source, base = self._view_of_input(x), self._sources.get(x.spmd_value.base), x.spmd_value.base
        source = source if _can_replay(x.spmd_value) else None
        if (view is not None or source is not None) and (parent := self._parent_among_results(x)) is not None:
            start = tensor_types.plain(self._public(parent, False))
            return _replayed(start, x.spmd_value.chain[len(parent.spmd_value.chain) :])
        if view is not None:
            return view
        if x.numel() >= math.prod(base.geometry.shape) and not base.is_shared:  # it is gathered anyway
            base.ranks.join_copies(base, reports=False)
        if base.is_exposed and (source is None or not x.requires_grad):  # a plain tensor has this memory as its `.data`
            part = LocalShard(apply_views(base.part.tensor.data, x.spmd_value.chain), x.ranks.whole, agreed=True)
            self.gathered.append(tensor.local_tensor(x, part, part.layout))
            return self.gathered[-1]
        if source is None or not self._follows_first_root(x):
            self.gathered.append(tensor.whole(x))
            return self.gathered[-1]
        gathered = self._gathered_sources.get(base)
        if gathered is None or (x.requires_grad and not gathered.requires_grad):
            gathered = self._gathered_sources[base] = self._gather_source(x, source)
        start = gathered if x.requires_grad else gathered.detach()
        # The others' gradients must not pass an alias of the base, such as `y[...]`, nor a view after a write.
        if x.spmd_value is source and dtensor.root_of(x) is not x and (source is base or base.writes):
            return start.view_as(start)
        return apply_views(start, x.spmd_value.chain[len(source.chain) :])

    def _parent_among_results(self, x: Sharded) -> Sharded | None:
        """Return the nearest result that is a view, and that `x` is a view of. The gradient of `x` must pass it."""
        value = x.spmd_value
        while x.requires_grad and isinstance(value, View):
            # An alias, such as `y[...]`, has the value of `y`.
            parents = [y for y in self._views.get(value, ()) if _is_strict_view(x, y)]
            if parents:
                return next(y for y in parents if not any(_is_strict_view(other, y) for other in parents))
            value = value.parent
        return None

    def _follows_first_root(self, x: Sharded) -> bool:
        """Return whether replaying views gives `x` its history, from the first result that shares its memory."""
        if not x.requires_grad:
            return True
        root: Any = dtensor.root_of(x)
        if root.spmd_value.base is not x.spmd_value.base:  # it has been given other `.data`
            return False
        return autograd_engine.is_plain_view(x, root) and self._roots.setdefault(x.spmd_value.base, root) is root

    def _gather_source(self, x: Sharded, source: Value) -> torch.Tensor:
        """Gather `source`, of which `x` is a view, with the autograd history of `x`."""
        if math.prod(source.geometry.shape) >= max(LARGE, 4 * x.numel()) and split_dims(source.base.part.layout):
            warnings.warn(
                f"Results of the call share memory, so a tensor of shape {source.geometry.shape} becomes whole on "
                "every rank. Return a clone instead of the view.",
                stacklevel=2,
            )
        root: Any = dtensor.root_of(x)
        is_rooted = x.requires_grad and root.spmd_value in (source, source.base)
        if x.spmd_value is source and not (is_rooted and (source.base.writes or root.spmd_value is source)):
            root = x
        elif not is_rooted:
            root = Sharded(source)
        replayed = () if root.spmd_value is source else source.chain
        self.gathered.append(tensor.whole(apply_views(root, replayed)))
        return self.gathered[-1]

    def _view_of_input(self, x: Sharded) -> torch.Tensor | None:
        """If `x` is a view of a plain input, return the same view of the user's own tensor."""
        for theirs, ours, value, *_ in self._entries:
            is_theirs = x.spmd_value.base is ours.spmd_value and (
                ours.spmd_value is value or x.spmd_value.base.is_exposed
            )
            is_view = is_theirs and is_plain_tensor(theirs) and type(theirs) is not Parameter
            if (
                is_view
                and _can_replay(x.spmd_value)
                and not any(view.op is aten.as_strided.default for view in x.spmd_value.chain)
            ):
                start = tensor_types.plain(theirs)
                start = start if x.requires_grad or not start.requires_grad else start.detach()
                if not x.requires_grad or (start.requires_grad and autograd_engine.is_plain_view(x, ours)):
                    return _replayed(start, x.spmd_value.chain)
                if start.requires_grad and dtensor.root_of(x) is ours:  # its gradient must pass a hook or a function
                    view = _WithHistory.apply(tensor.whole(x), start, x.spmd_value)
                    self.gathered.append(autograd_engine.as_plain_view(view))
                    return view
        return None


class _WithHistory(torch.autograd.Function):
    """Makes the view `value` of `start`. Its gradient flows to `equal`, which has the same values, instead."""

    @staticmethod
    def forward(ctx: Any, equal: torch.Tensor, start: torch.Tensor, value: Value) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return _replayed(start, value.chain)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        return grad, None, None


def _replayed(start: torch.Tensor, views: Sequence[OpCall]) -> torch.Tensor:
    return apply_views(start, views) if views else start.view_as(start)


def _is_strict_view(x: torch.Tensor, other: torch.Tensor) -> bool:
    return x is not other and autograd_engine.is_plain_view(x, other) and not autograd_engine.is_plain_view(other, x)


def _can_replay(value: Value) -> bool:
    """Return False for a part of a conjugate. A plain tensor's is lazy, and refuses the view that ours has recorded."""
    return not {aten._conj.default, aten.view_as_real.default} <= {view.op for view in value.chain}


def is_plain_tensor(x: torch.Tensor) -> bool:
    return type(x) in (torch.Tensor, Parameter) or subclasses.is_plain_subclass(x)
