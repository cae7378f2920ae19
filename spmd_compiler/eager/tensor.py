"""`Sharded`: the tensor subclass that carries shards between graphs.

It has the shape and strides that one process would see, and no memory of its own. Autograd runs above it, so every rank
records the backward of one process, and any derivative of that is again ops on `Sharded` tensors.

Here are the class and its conversions from and to local tensors. The ops on it make new ones, so they come after it:
torch_function.py and torch_dispatch.py give the class those two methods when the package is imported.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch

from spmd_compiler import ir
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.op_calls import apply_views
from spmd_compiler.eager.values import Base, Geometry, LocalShard, Value
from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import in_order, permuted
from spmd_compiler.sharding.placements import Layout, describe, split_dims
from spmd_compiler.torch_private import distributed, profiler, subclasses
from spmd_compiler.torch_private.subclasses import named_as_tensor

untraced = torch.compiler.disable


@named_as_tensor
class Sharded(subclasses.TracedAsPlain):
    """A tensor whose data is spread over ranks. To the user's code and to Dynamo, it looks like a plain tensor."""

    # The prefix keeps these apart from attributes that the user's code sets or asks for.
    spmd_value: Value
    spmd_origin: torch.Tensor | None = None  # the user's tensor, if this one stands for it in a call
    spmd_writes_at_origin = 0  # the base's count of writes when it was equal to that tensor
    spmd_follows: torch.Tensor | None = None  # the plain tensor, if this one stands for it in a single op

    @staticmethod
    def __new__(cls, value: Value) -> Sharded:
        shape, strides, offset, dtype, device = value.geometry
        tensor = subclasses.new_wrapper(cls, shape, strides, offset, dtype=dtype, device=device)
        tensor.spmd_value = value
        return tensor

    @property
    def ranks(self) -> MeshExecutor:
        return self.spmd_value.base.ranks

    @untraced
    def __repr__(self, *, tensor_contents: Any = None) -> str:
        """Describe the tensor without communicating, so that one rank alone may print it."""
        if (tensor := if_replicated(self)) is not None:
            return repr(tensor)
        part, (shape, _, _, dtype, _) = self.spmd_value.part, self.spmd_value.geometry
        placed = f", placements=[{describe(part.layout)}]" if part else ""
        return f"tensor(<on {self.ranks.executor.count} ranks>, size={shape}, dtype={dtype}{placed})"

    @untraced
    def __format__(self, spec: str) -> str:
        if (tensor := if_replicated(self)) is not None:
            return format(tensor, spec)
        return format(self.item(), spec) if spec else repr(self)

    @untraced
    def tolist(self) -> Any:
        return self.ranks.gather(self.spmd_value).tolist()

    @untraced
    def numpy(self, *, force: bool = False) -> Any:
        array = whole(self).numpy(force=force)
        array.flags.writeable = False  # it shares no memory with this tensor, so a write would be lost
        return array

    @untraced
    def as_subclass(self, cls: type) -> Any:
        if cls is not torch.Tensor:
            raise SpmdError(
                f"{ir.current_line()} makes a {cls.__name__} of a tensor that lies on several ranks. Do that outside "
                "the compiled call, with a whole tensor."
            )
        with subclasses.without_subclass_functions():
            return torch.ops.aten.alias.default(self)

    @untraced
    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._exported(), memo)

    @untraced
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._exported().__reduce_ex__(protocol)

    def _exported(self) -> torch.Tensor:
        return self.ranks.gather(self.spmd_value).detach().requires_grad_(self.requires_grad)


# Conversions between local tensors and `Sharded` ones


class Entrance(torch.autograd.Function):
    """The base of the autograd functions that make `Sharded` tensors of plain ones, which the profiler looks for."""


class _FromPart(Entrance):
    """Like `DTensor.from_local`. Its backward is `to_local_shard`."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, base: Base) -> Sharded:
        ctx.set_materialize_grads(False)
        ctx.ranks, ctx.layout = base.ranks, base.part.layout
        return Sharded(base)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if grad is not None and not split_dims(ctx.layout):
            return whole(grad), None
        return None if grad is None else to_local_shard(grad, ctx.ranks, ctx.layout, agree=True), None


class _ToPart(torch.autograd.Function):
    """Like `DTensor.to_local`. Its backward is `from_local_shard`."""

    @staticmethod
    def forward(ctx: Any, x: Sharded, part: LocalShard, home: Layout) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.place = x.spmd_value.geometry, x.ranks, part.layout, home, x.spmd_value.base.is_weight
        return part.tensor.detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[Sharded | None, None, None]:
        profiler.unprofile_nodes((node for node, _ in ctx.next_functions), Entrance)
        if grad is None or isinstance(grad, Sharded):
            return grad, None, None
        like, ranks, layout, home, is_weight = ctx.place
        if split_dims(home) and not split_dims(layout):  # each rank is about to use one shard of its own copy
            ranks.executor.check_gradient(grad)
        result = from_local_shard(distributed.waited(grad), ranks, layout, like)
        result.spmd_value.base.cut = home if home != layout else None
        result.spmd_value.base.is_weight = is_weight
        return result, None, None


def from_local_shard(
    tensor: torch.Tensor, ranks: MeshExecutor, layout: Layout, like: Geometry | None = None
) -> Sharded:
    """Wrap a local tensor as a `Sharded` one, differentiably. `like` gives the global shape, if that differs."""
    geometry = like.dense()._replace(dtype=tensor.dtype) if like else Geometry.of(tensor)
    ranks.remember(geometry.shape, layout)
    base = Base(geometry, LocalShard(tensor.detach(), layout), ranks)
    return _FromPart.apply(tensor, base) if tensor.requires_grad and torch.is_grad_enabled() else Sharded(base)


def to_local_shard(x: torch.Tensor, ranks: MeshExecutor, layout: Layout, agree: bool = False) -> torch.Tensor:
    """Redistribute `x` to `layout` and return the local tensor, differentiably. `agree` makes replicas equal."""
    x = on_ranks(x, ranks)
    if not isinstance(x, Sharded):
        if not split_dims(layout):
            return x
        x = from_local_shard(x, ranks, ranks.whole)
    source = ranks.read_uncut(x.spmd_value)
    part, order = ranks.convert(x.spmd_value.geometry, source, layout, agree), x.spmd_value.geometry.order
    if not permuted(part.tensor, order).is_contiguous():
        part = LocalShard(in_order(part.tensor, order), layout, part.agreed)
    return local_tensor(x, part, source.layout)


def local_tensor(x: Sharded, part: LocalShard, home: Layout) -> torch.Tensor:
    """Return the tensor of `part`, a shard of `x`. Its gradient flows to `x`, redistributed to the layout `home`."""
    return _ToPart.apply(x, part, home) if x.requires_grad and torch.is_grad_enabled() else part.tensor.detach()


def whole(x: torch.Tensor) -> torch.Tensor:
    """Gather a `Sharded` tensor into a plain one, differentiably. Any other is returned as it is."""
    return to_local_shard(x, x.ranks, x.ranks.whole, agree=True) if isinstance(x, Sharded) else x


def as_sharded(x: torch.Tensor, ranks: MeshExecutor) -> Sharded:
    """Return any tensor as a `Sharded` one. A plain one counts as replicated."""
    x = ranks.executor.adopt(x)
    return x if isinstance(x, Sharded) else from_local_shard(x, ranks, ranks.whole)


def if_replicated(x: Sharded) -> torch.Tensor | None:
    """Return the plain tensor if this rank holds all of it."""
    base = x.spmd_value.base
    if split_dims(base.part.layout):
        return None
    with subclasses.with_default_keys():
        return apply_views(base.part.tensor, x.spmd_value.chain)


def ranks_of(x: torch.Tensor) -> MeshExecutor | None:
    return x.ranks if isinstance(x, Sharded) else None


def as_gradient_on(ranks: MeshExecutor | None, grad: torch.Tensor | None) -> torch.Tensor | None:
    """Convert a gradient for a `Sharded` tensor on these ranks, or for a plain one if there are none."""
    if grad is None:
        return None
    return whole(grad) if ranks is None else as_sharded(grad, ranks)


def with_inference_mode_of(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which to make a view of `x`. That of a normal tensor is normal, even in inference mode."""
    is_alike = x.is_inference() == torch.is_inference_mode_enabled()
    return contextlib.nullcontext() if is_alike else torch.inference_mode(x.is_inference())


def on_ranks(x: torch.Tensor, ranks: MeshExecutor) -> torch.Tensor:
    """Return `x` for use on `ranks`. One that another model has left on another mesh is gathered."""
    is_foreign = isinstance(x, Sharded) and x.ranks is not ranks and x.ranks.identity != ranks.identity
    return whole(x) if is_foreign else x


def become(x: Sharded, value: Value) -> None:
    """Make `x` stand for another value, with that value's shape and strides."""
    x.spmd_value = value
    subclasses.set_geometry(x, *value.geometry[:3])
