"""`ShardedDTensor`: the DTensor subclass that users get, which wraps one of our `Sharded` tensors.

Every torch function on it runs on that tensor, so rules, views and autograd work as inside a call. It forwards in
`__torch_function__`, above autograd, because below that torch 2.11 applies DTensor's own rules to any subclass. Only
autograd's bookkeeping gets that far: it detaches, and adds gradients that have the same layout.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.autograd.graph import increment_version
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from spmd_compiler import ir
from spmd_compiler.eager import tensor, tensor_types
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.observers import stands_for
from spmd_compiler.eager.tensor import Sharded, untraced
from spmd_compiler.eager.tensor_types import SubclassInfo
from spmd_compiler.eager.values import Base, Geometry, LocalShard, Scalars, Value
from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import in_order
from spmd_compiler.runtime import dtensors
from spmd_compiler.sharding.chunk_layouts import chunk_dims, chunk_layout
from spmd_compiler.sharding.placements import Layout, split_dims
from spmd_compiler.torch_private import distributed, dtensor, profiler, subclasses
from spmd_compiler.torch_private.dtensor import local_of
from spmd_compiler.torch_private.subclasses import version_of, without_subclass_functions

Tensor: Any = torch.Tensor
_PROPERTIES = "shape dtype device ndim layout itemsize nbytes is_cpu is_cuda is_meta is_sparse is_nested is_quantized"
_METHODS = "size stride dim numel element_size is_floating_point is_complex is_inference get_device __len__"
METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.is_complex, torch.is_floating_point, torch.numel),
}
_GRAD = Tensor.grad
_ids = itertools.count(1)


@dataclass(eq=False, slots=True)
class Link:
    """What a `ShardedDTensor` wraps, and the state that keeps the two in step."""

    value: Value
    tensor: Sharded | None = None  # made when an op first needs it
    layout_id: int | None = None  # caches `layout_id_of`
    root: ShardedDTensor | None = None  # the DTensor of which this is a view
    writes: int = 0  # the base's count of writes when the local tensor was taken
    counts_writes: bool = False  # whether the DTensor shares its version counter with its local tensor
    # As they were at the last `update`:
    version: int = 0  # of `tensor`
    history: Any = None  # its grad_fn, or whether it is a leaf that requires grad
    node: Any = None  # the DTensor's own grad_fn

    def __deepcopy__(self, _: Any) -> None:
        """Return None. `async_save` copies a tensor's attributes one by one, onto a tensor with other memory."""


class _LinkAttribute:
    """The descriptor of `_link`. A tensor whose link is set to None becomes a plain DTensor."""

    def __set__(self, x: DTensor, link: Link | None) -> None:
        vars(x)["_link"] = link  # before `x` is given a subclass
        if link is None:
            x.__class__ = DTensor


class ShardedDTensor(DTensor):
    _link: Link = _LinkAttribute()  # type: ignore[assignment]
    call_function: ClassVar[Callable[..., Any]]  # set by calls.py

    # An optimizer asks these of every weight, and the way through `__torch_function__` takes three times as long.
    is_sparse = False

    @property
    @dtensor.skip_dynamo_frame
    def grad(self) -> Any:
        if self._link.history is None:
            with without_subclass_functions():
                if self.is_leaf and type(grad := _GRAD.__get__(self)) is not DTensor:
                    return grad
        return _GRAD.__get__(self)

    @grad.setter
    @dtensor.skip_dynamo_frame
    def grad(self, grad: torch.Tensor | None) -> None:
        _GRAD.__set__(self, grad)

    @classmethod
    @dtensor.skip_dynamo_frame
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in METADATA:
            with without_subclass_functions():
                return function(*args, **kwargs or {})
        if len(types) > 1 and any(issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented  # one that `shard_weights` has replaced
        return ShardedDTensor.call_function(function, args, kwargs or {})

    @untraced
    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        with without_subclass_functions():
            update(self)
            if _is_stale(self):
                raise SpmdError(
                    f"{ir.current_line()} asks for the local tensor of a view whose rows lie on other ranks than its "
                    "base's, and that base has been written since. Take the view anew, or call clone() on all ranks."
                )
            return super().to_local(grad_placements=grad_placements)

    @untraced
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        if grad_placements is not None:
            return DTensor.full_tensor(self.clone(), grad_placements=grad_placements)  # type: ignore[arg-type]
        return ShardedDTensor.call_function(tensor.whole, (self,), {})

    @untraced
    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None, **options: Any
    ) -> DTensor:
        options.pop("async_op", None)
        is_usual = placements is not None and dtensors.are_supported(self.ndim, self.device_mesh, placements)
        if any(options.values()) or not is_usual or device_mesh not in (None, self.device_mesh):
            return DTensor.redistribute(self.clone(), device_mesh, placements, **options)  # type: ignore[arg-type]
        dims = dtensors.split_dims(self.ndim, self.device_mesh.ndim, placements or ())
        with without_subclass_functions():
            x = enter(self)
        return to_dtensor(
            redistributed(x, x.ranks, chunk_layout(x.shape, dims, x.ranks.mesh)), self.device_mesh, placements
        )

    def __copy__(self) -> torch.Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    @untraced
    def __repr__(self, *, tensor_contents: Any = None) -> str:
        local = "<changed on other ranks>" if _is_stale(self) else local_of(self)
        return f"DTensor(local_tensor={local}, device_mesh={self.device_mesh}, placements={self.placements})"


class SubclassDTensor(tensor_types.PassesForSubclass, ShardedDTensor):  # type: ignore[misc]
    """One that stands for a tensor of the user's subclass, such as a MetaTensor that a loader has yielded."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """The subclass's attributes without ours. MONAI copies this from one tensor to another."""
        return self.spmd_kind.attributes

    def full_tensor(self, **options: Any) -> torch.Tensor:
        return self.spmd_kind.copied().apply_to(super().full_tensor(**options))

    def redistribute(self, *args: Any, **options: Any) -> DTensor:
        return with_subclass(super().redistribute(*args, **options), self.spmd_kind.copied())


# As for `Sharded`: libraries choose a backend by the type's module.
ShardedDTensor.__module__ = SubclassDTensor.__module__ = DTensor.__module__


def with_subclass(x: Any, kind: SubclassInfo | None) -> Any:
    """Make a new `ShardedDTensor` pass for an instance of the user's subclass, in place."""
    if kind and isinstance(x, ShardedDTensor):
        x.spmd_kind, x.__class__ = kind, SubclassDTensor  # type: ignore[attr-defined]
    return x


class _Enter(tensor.Entrance):
    """The autograd edge from a DTensor to its `Sharded`, if autograd expects a gradient at that very DTensor."""

    @staticmethod
    def forward(ctx: Any, x: ShardedDTensor, ours: list[Sharded]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.convert = _gradient_converter(x, ours[0])
        return ours[0].detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[DTensor | None, None]:
        if grad is None:
            return None, None
        return ctx.convert(grad), None


def _gradient_converter(x: DTensor, ours: Sharded) -> Callable[[torch.Tensor], DTensor]:
    """Return what makes a gradient of `ours` one of `x`. It keeps neither alive."""
    mesh, placements, ranks, layout = x.device_mesh, x.placements, ours.ranks, layout_of(x)
    leaf = ours.spmd_value.geometry if x.is_leaf else None
    return lambda grad: to_dtensor(redistributed(grad, ranks, layout, leaf), mesh, placements)


class _Leave(torch.autograd.Function):
    """The autograd edge from a `Sharded` to its DTensor, for autograd functions that take the DTensor directly."""

    @staticmethod
    def forward(ctx: Any, ours: Sharded, x: list[ShardedDTensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.ranks = ours.ranks
        return x[0]

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        profiler.unprofile_nodes((node for node, _ in ctx.next_functions), tensor.Entrance)
        return None if grad is None else tensor.as_sharded(grad, ctx.ranks), None


class _FromPlain(tensor.Entrance):
    """The autograd edge from a plain tensor. Unlike `tensor.from_local_shard`, it lets each rank keep its own gradient.

    The graph that made the tensor then compares those gradients.
    """

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, ours: list[Sharded]) -> Sharded:
        ctx.set_materialize_grads(False)
        ctx.ranks = ours[0].ranks
        return ours[0]

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return None if grad is None else tensor.to_local_shard(grad, ctx.ranks, ctx.ranks.whole), None


def redistributed(x: torch.Tensor, ranks: MeshExecutor, layout: Layout, leaf: Geometry | None = None) -> Sharded:
    """Redistribute `x` to `layout`.

    The gradient of a `leaf` is copied, since autograd may give it to two. It gets the leaf's memory order.
    """
    x = tensor.as_sharded(x, ranks)
    part = tensor.to_local_shard(x, ranks, layout, agree=leaf is not None or (not split_dims(layout) and is_split(x)))
    part = in_order(part, leaf.order) if leaf else part
    result = tensor.from_local_shard(part, ranks, layout, leaf or x.spmd_value.geometry)
    result.spmd_value.base.part.agreed = True
    return result


def is_split(x: Any) -> bool:
    if isinstance(x, Sharded):
        return bool(split_dims(x.spmd_value.base.part.layout) or x.spmd_value.base.cut)
    return isinstance(x, DTensor) and not all(each.is_replicate() for each in x.placements)


def is_tracked(x: torch.Tensor) -> bool:
    """Return whether `x`, or the `Sharded` that it wraps, requires grad."""
    ours = x._link.tensor if isinstance(x, ShardedDTensor) else None
    return x.requires_grad or (ours is not None and ours.requires_grad)


def layout_of(x: DTensor) -> Layout:
    return chunk_layout(x.shape, dtensors.split_dims_of(x), tuple(x.device_mesh.shape))


def layout_id_of(x: Any) -> int | None:
    """Return an id that is equal for equal mesh, placements, shape and strides. None for a view or another type."""
    if type(x) is not ShardedDTensor:
        return None
    if (link := x._link).layout_id is None and type(base := link.value) is Base:
        link.layout_id = _id_for(x.device_mesh, x.placements, *base.geometry[:2])
    return link.layout_id


def layout_ids_of(tensors: Sequence[Any]) -> list[int | None]:
    """Return `layout_id_of` for each tensor, quickly if all have been asked before."""
    try:
        layout_ids = [x._link.layout_id for x in tensors]
    except AttributeError:
        layout_ids = [None]
    return list(map(layout_id_of, tensors)) if None in layout_ids else layout_ids


@functools.lru_cache(maxsize=4096)
def _id_for(*_: Any) -> int:
    return next(_ids)


def ranks_of(x: ShardedDTensor) -> MeshExecutor:
    return x._link.value.base.ranks


def to_dtensor(
    ours: Sharded, mesh: DeviceMesh, placements: Sequence[Placement] | None = None, agree: bool = True
) -> ShardedDTensor:
    """Wrap a `Sharded` as a DTensor. Any communication happens now, so that `to_local` needs none.

    With `agree`, ranks that hold replicas get the same bits.
    """
    part, (shape, strides, *_) = ours.ranks.share(ours.spmd_value, agree), ours.spmd_value.geometry
    placements = placements or dtensors.placements_of(chunk_dims(part.layout))
    with without_subclass_functions(), tensor.with_inference_mode_of(ours):
        x = dtensor.new_dtensor(ShardedDTensor, part.tensor.detach(), mesh, placements, shape, strides)
        x._link = Link(ours.spmd_value, ours, writes=ours.spmd_value.base.writes, version=version_of(ours))
        update(x)
        if dtensor.root_of(ours) is not ours or ours.grad_fn is not None:  # these never become parameters
            ours.spmd_value.base.watch(x)
    return with_subclass(x, tensor_types.subclass_of(ours))


def take_over(x: DTensor, ranks: MeshExecutor, is_weight: bool = False) -> ShardedDTensor:
    """Turn a plain DTensor into a `ShardedDTensor`, in place."""
    if not isinstance(x, ShardedDTensor):
        local = subclasses.with_version_of(x, distributed.waited(local_of(x)))
        geometry = Geometry(tuple(x.shape), x.stride(), 0, x.dtype, local.device)
        part = LocalShard(local, chunk_layout(x.shape, dtensors.split_dims_of(x), ranks.mesh), agreed=True)
        dtensor.set_local(x, local)
        x.__class__ = ShardedDTensor
        base = Base(geometry, part, ranks, is_shared=True, is_weight=is_weight)
        x._link = Link(base, counts_writes=True)  # type: ignore[attr-defined]
    return x  # type: ignore[return-value]


def join_history(x: torch.Tensor, ours: Sharded) -> None:
    """Convert a plain DTensor of which a result is a view, so that a write to either changes the other's gradient."""
    base = ours.spmd_value
    if type(x) is DTensor and x.grad_fn is not None and isinstance(base, Base) and base.is_shared:
        with without_subclass_functions():
            if not any(each.is_partial() for each in x.placements):
                if not base.writes:  # its earlier hooks and uses stay on the history that it has had
                    stands_for(ours, x, for_source=_gradient_converter(x, ours))
                dtensor.set_local(x, base.part.tensor.detach())
                x.__class__, ours.spmd_origin = ShardedDTensor, None
                link = Link(base, ours, writes=base.writes, counts_writes=True, version=version_of(ours))
                x._link = link  # type: ignore[attr-defined]
                update(x)  # type: ignore[arg-type]
                base.watch(x)


def like(x: ShardedDTensor, local: torch.Tensor, scalars: Scalars | None = None) -> ShardedDTensor:
    """Wrap `local` as a new DTensor with the mesh, layout and global shape of `x`."""
    result, base = dtensor.dtensor_like(ShardedDTensor, x, local), x._link.value.base
    geometry, part = base.geometry, LocalShard(local, base.part.layout, True)
    if local.dtype != geometry.dtype or local.device != geometry.device:
        geometry = Geometry(*geometry[:3], local.dtype, local.device)
    value = Base(geometry, part, base.ranks, None, 0, True, base.is_weight, scalars=scalars or base.scalars)
    result.__dict__["_link"] = Link(value, layout_id=x._link.layout_id)
    return result


def from_replicated(
    local: torch.Tensor, ranks: MeshExecutor, mesh: DeviceMesh, scalars: Scalars | None = None
) -> ShardedDTensor:
    placements = dtensors.placements_of(chunk_dims(ranks.whole))
    x = dtensor.new_dtensor(ShardedDTensor, local, mesh, placements, local.shape, local.stride())
    part = LocalShard(local, ranks.whole, agreed=True)
    x._link = Link(Base(Geometry.of(local), part, ranks, is_shared=True, scalars=scalars))
    return x


def from_plain(x: torch.Tensor, ranks: MeshExecutor, mesh: DeviceMesh) -> ShardedDTensor:
    """Wrap a plain tensor as a replicated DTensor that shares its memory and its autograd history."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return from_replicated(x.detach(), ranks, mesh)
    ours = _FromPlain.apply(x, [Sharded(Base(Geometry.of(x), LocalShard(x.detach(), ranks.whole, agreed=True), ranks))])
    stands_for(ours, x)
    return to_dtensor(ours, mesh)


def is_autograd_leaf(x: ShardedDTensor) -> bool:
    """Return whether `x` itself is autograd's leaf, as a parameter is. Otherwise autograd tracks its `Sharded`."""
    return x.requires_grad and x.grad_fn is None


def enter(x: ShardedDTensor, ranks: MeshExecutor | None = None) -> Sharded:
    """Unwrap `x` for an op or a call that `ranks` will run. Subclasses' torch functions must be off."""
    link = x._link
    link.value.base.ranks = ranks = ranks or link.value.base.ranks
    ranks.remember(link.value.base.geometry.shape, link.value.base.part.layout)
    if link.tensor is None:
        with tensor.with_inference_mode_of(x):
            link.tensor = Sharded(link.value)
    if x.grad_fn is not None and x.grad_fn is not link.node:  # an autograd function has returned it
        with torch.inference_mode(False):
            link.tensor = _Enter.apply(x, [link.tensor])
    update(x)
    assert link.tensor is not None
    ours = _Enter.apply(x, [link.tensor]) if is_autograd_leaf(x) and torch.is_grad_enabled() else link.tensor
    return x.spmd_kind.apply_to(ours) if type(x) is SubclassDTensor else ours  # type: ignore[return-value]


def update(x: ShardedDTensor) -> None:
    """Bring the version and autograd history of `x` up to date after writes, without communication.

    Subclasses' torch functions must be off.
    """
    link = x._link
    base, ours = link.value.base, link.tensor
    if base.part.version != version_of(base.part.tensor):
        base.note_write()
        if ours is not None:
            increment_version(ours)
    if ours is None:
        return
    if link.version != version_of(ours):
        link.version = version_of(ours)
        increment_version([] if link.counts_writes else [x])
    try:
        history = ours.grad_fn or ours.requires_grad or None
    except RuntimeError:
        return  # autograd refuses a view from `no_grad` or `chunk` after a write, and will again if it is used
    if history is not link.history and not (is_autograd_leaf(x) or x.is_inference()):
        with torch.inference_mode(False):  # this also turns the grad mode on
            if history:
                _Leave.apply(ours, [x])
            else:
                x.detach_()
        link.history, link.node = history, x.grad_fn


def after_use(x: ShardedDTensor, ours: Sharded, writes: int) -> None:
    """Update `x` and its views after all ranks have used `ours`. `writes` is the base's count before that."""
    link, base = x._link, x._link.value.base
    with without_subclass_functions():
        if ours.spmd_value is not link.value:  # as by `unsqueeze_`
            set_data(x, to_dtensor(Sharded(ours.spmd_value), x.device_mesh))
        elif base.writes != writes and not isinstance(link.value, Base):
            dtensor.set_local(x, ours.ranks.share(link.value, agree=False).tensor.detach())
            link.writes = base.writes
        others = [link.root, *base.watchers.values()] if base.writes != writes and base.watchers else ()
        for each in (x, *others):
            if each is not None:
                update(each)


def set_data(x: ShardedDTensor, data: ShardedDTensor) -> None:
    link = x._link
    dtensor.set_dtensor_data(x, data)
    link.value, link.writes, link.layout_id, link.counts_writes = data._link.value, data._link.writes, None, False
    if link.tensor is not None and not link.tensor.requires_grad and link.tensor.spmd_value is not link.value:
        link.tensor, link.version = None, 0
    elif link.tensor is not None:
        tensor.become(link.tensor, link.value)
        link.history = None  # autograd's node holds the old shape


def _is_stale(x: ShardedDTensor) -> bool:
    """Return whether the local tensor of `x` is a copy of rows that have been written since."""
    base = x._link.value.base
    return x._link.writes != base.writes and not subclasses.share_memory(local_of(x), base.part.tensor)
