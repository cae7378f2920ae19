"""The edge of a call: the user's tensors become sharded ones on the way in, and public ones on the way out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from spmd_compiler import torch_private
from spmd_compiler.eager import graphs, op_calls, sequences, tensor
from spmd_compiler.eager.ranks import Ranks, Team
from spmd_compiler.eager.structures import Walk
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.planner.inputs import check_shard
from spmd_compiler.sharding.chunk_layouts import WHOLE, edge_dims, edge_layout
from spmd_compiler.sharding.placements import split_dims

aten = torch.ops.aten
FILLS = {torch.zeros: 0, torch.ones: 1, torch.empty: 0, torch.full: None}


class Boundary:
    """For one call. It lists the tensors and modules that the call is given."""

    def __init__(self, arguments: Any, roots: Sequence[torch.nn.Module]) -> None:
        self.arguments = arguments
        found: dict[int, torch.Tensor] = {}
        walk = Walk(lambda x: found.setdefault(id(x), x))
        walk(arguments)
        self.tensors = list(found.values())
        self.roots = [*roots, *walk.modules]
        self.modules = list({id(module): module for root in self.roots for module in root.modules()}.values())
        data = (x for x in self.tensors if x.ndim and not isinstance(x, torch.nn.Parameter))
        self.main = max(data, key=torch.Tensor.numel, default=None)
        self._entered: dict[int, tuple[torch.Tensor, Sharded]] = {}  # by the id of the user's tensor
        self.gathered: list[torch.Tensor] = []  # the results that have become plain
        self._left: dict[tuple[int, bool], tuple[Sharded, torch.Tensor]] = {}

    def run(self, call: graphs.Call, function: Callable[..., Any], op_by_op: bool) -> Any:
        """`function` takes the arguments, and ends with whatever the ranks must do before they part."""
        self.call, self.team = call, call.team
        arguments = self._enter()
        try:
            with graphs.making(call), _op_by_op(call.team) if op_by_op else sequences.written_out(self.modules):
                outputs = function(*arguments[0], **arguments[1])
        except BaseException:
            self._sweep(self._original, self._original)
            raise
        self._write_back()
        return self._leave(outputs)

    def _enter(self) -> Any:
        call, team, main = self.call, self.team, self.main
        call.has_split = call.has_dtensors or any(isinstance(x, Sharded) for x in self.tensors)
        if main is not None and not isinstance(main, Sharded) and (team.options.shard or not call.has_dtensors):
            check_shard(main.shape, team.options.shard)
            self._cut(main)
        call.may_choose_mesh = team.options.leaves_mesh_open and not call.has_dtensors
        self._sweep_modules(Walk(self._adopted), self._adopted)
        return Walk(self._adopted)(self.arguments)

    def _cut(self, main: torch.Tensor) -> None:
        """It is split once an op reads it. A graph may choose otherwise."""
        ranks = self.team.ranks_on(self.team.mesh)
        x = self.team.adopt(main)
        x = x if isinstance(x, Sharded) else tensor.from_part(x, ranks, ranks.whole)
        base = x.value.base
        base.part.agreed = main.is_leaf
        shard = self.team.options.shard
        dims = [dim % main.ndim for dim in shard] if shard else longest_dims(main.shape, len(ranks.mesh))
        layout = edge_layout(main.shape, dims, ranks.mesh)
        if main.numel() and layout != base.part.layout:
            base.cut, self.call.main = layout, base
        self.call.has_split = True
        self._entered[id(main)] = main, x

    def _adopted(self, x: torch.Tensor) -> torch.Tensor:
        if id(x) not in self._entered and (sharded := self.team.adopt(x)) is not x and isinstance(sharded, Sharded):
            self._entered[id(x)] = x, sharded
        return self._entered[id(x)][1] if id(x) in self._entered else x

    def _original(self, x: torch.Tensor) -> torch.Tensor:
        return next((theirs for theirs, ours in self._entered.values() if ours is x), x)

    def _write_back(self) -> None:
        for theirs, ours in self._entered.values():
            if ours.value.base.writes:
                with torch.set_grad_enabled(torch.is_grad_enabled() and not (theirs.is_leaf and theirs.requires_grad)):
                    theirs.copy_(self.team.export_like(ours, theirs))

    def _leave(self, outputs: Any) -> Any:
        state = self._sweep(self._kept, self._buffer)
        walk = Walk(self._output)
        walk.seen = state.seen
        return walk(outputs)

    def _sweep(self, change: Callable[[torch.Tensor], Any], change_buffer: Callable[[torch.Tensor], Any]) -> Walk:
        walk = Walk(change)
        for argument in (*self.arguments[0], *self.arguments[1].values()):
            if not isinstance(argument, torch.Tensor):
                walk(argument)
        self._sweep_modules(walk, change_buffer)
        return walk

    def _sweep_modules(self, walk: Walk, change_buffer: Callable[[torch.Tensor], Any]) -> None:
        for module in self.modules:
            walk.attributes_of(module)
            buffers = torch_private.tensor_tables(module)[1]
            for name, buffer in buffers.items():
                if buffer is not None:
                    buffers[name] = change_buffer(buffer)

    def _kept(self, x: torch.Tensor) -> torch.Tensor:
        """State stays split. With no DTensors to hold it, it keeps our type."""
        if isinstance(x, Sharded) and not self.call.has_dtensors and self._original(x) is x:
            return x if split_dims(x.value.base.part.layout) or x.value.base.cut else self._public(x, False)
        return self._buffer(x)

    def _buffer(self, x: torch.Tensor) -> torch.Tensor:
        is_split = isinstance(x, Sharded) and bool(split_dims(x.value.base.part.layout))
        return self._public(x, self.call.has_dtensors and is_split)

    def _output(self, x: torch.Tensor) -> torch.Tensor:
        x = self._public(x, self.call.has_dtensors)
        return self.team.export(x) if self.call.has_dtensors else x

    def _public(self, x: torch.Tensor, as_dtensor: bool) -> torch.Tensor:
        if not isinstance(x := self._original(x), Sharded):
            return x
        if (id(x), as_dtensor) not in self._left:
            self._left[id(x), as_dtensor] = x, self.team.export(x) if as_dtensor else tensor.whole(x)
            self.gathered += [] if as_dtensor else [self._left[id(x), as_dtensor][1]]
        return self._left[id(x), as_dtensor][1]


def longest_dims(shape: Sequence[int], count: int) -> list[int]:
    """With no graph to put a price on, the split goes where halos are smallest. Channels come last."""
    order = sorted(range(len(shape)), key=lambda dim: (dim == 1 and len(shape) > 3, -shape[dim], -dim))
    return [*[dim for dim in order if shape[dim] > 1], *[WHOLE] * count][:count]


def chunked_part(x: Sharded) -> tuple[torch.Tensor, list[int]]:
    """This process's part as a DTensor would hold it, and the dimension that each mesh axis splits."""
    dims = edge_dims(x.ranks.read(x.value).layout)
    return tensor.to_part(x, x.ranks, edge_layout(x.shape, dims, x.ranks.mesh), agree=True), dims


@contextlib.contextmanager
def _op_by_op(team: Team) -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), _SplitFactories(team.ranks_on(team.mesh)):
        yield


class _SplitFactories(torch.overrides.TorchFunctionMode):
    """`torch.zeros(x.shape)` and its like are made in parts, as a graph would make them."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in FILLS or not kwargs.keys() <= {"size", "fill_value", "dtype", "device"}:
            return function(*args, **kwargs)
        like = function(*args, **{**kwargs, "device": "meta"})
        fill = FILLS[function] if function is not torch.full else kwargs.get("fill_value", args and args[-1])
        if tuple(like.shape) not in self.ranks.layouts_by_shape or isinstance(fill, torch.Tensor):
            return function(*args, **kwargs)
        options = {"dtype": like.dtype, "device": torch.empty(0, device=kwargs.get("device")).device}
        return Sharded(self.ranks.apply(*op_calls.take_apart(aten.full.default, (like.shape, fill), options)))
