"""Handlers for the functions that concern a tensor's memory: `.data = ...`, `data_ptr` and their like.

A `Sharded` tensor has no memory, but code compares addresses to find aliases, and keys caches by them. So a base that
stands for a plain tensor has that tensor's address, and any other gets one that no memory has and no other base gets.
"""

import functools
import itertools
import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager import op_calls, special_functions, torch_function
from spmd_compiler.eager.tensor import Sharded, as_sharded, untraced, whole
from spmd_compiler.eager.values import Base, PlainCopy
from spmd_compiler.eager.writes import with_geometry
from spmd_compiler.errors import SpmdError
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import data_attribute, dtensor, subclasses, tracing

Tensor: Any = torch.Tensor
TABLES = [torch_function.SPECIAL_FUNCTIONS]  # of handlers by function, which know `data` by its descriptor
_addresses = itertools.count(1 << 62, 1 << 44)  # beyond all memory, and further apart than any tensor is long


class _Storage(torch.UntypedStorage):
    """The storage of a base. It is on the meta device, so that nothing can read at its address."""

    address: int

    def data_ptr(self) -> int:
        return self.address


def _storage(x: Sharded) -> torch.UntypedStorage:
    base = x.spmd_value.base
    if base.storage is None:
        shape, strides, offset, dtype, _ = base.geometry
        extent = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        size, address = extent * dtype.itemsize if math.prod(shape) else 0, next(_addresses)
        if (memory := base.memory) is not None and not tracing.any_fake([memory]):
            size, address = memory.untyped_storage().nbytes(), memory.untyped_storage().data_ptr()
        base.storage = _Storage(size, device="meta")
        base.storage.address = address if size else 0
    return base.storage


def _typed_storage(x: Sharded) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=_storage(x), dtype=x.dtype)


def _start(base: Base) -> int:
    """Return the bytes before the base in its storage. Plans and guards leave them out, to serve every slice."""
    return 0 if base.memory is None else int(base.memory.storage_offset()) * base.memory.element_size()


def _storage_offset(x: Sharded) -> int:
    return x.spmd_value.geometry.offset + _start(x.spmd_value.base) // x.element_size()


def data_ptr(x: Sharded) -> int:
    return _storage(x).data_ptr() + _storage_offset(x) * x.element_size() if x.numel() else 0


def _is_set_to(x: torch.Tensor, other: torch.Tensor) -> bool:
    def place(x: torch.Tensor) -> Any:
        return x.untyped_storage().data_ptr(), x.storage_offset(), x.shape, x.stride()

    return place(x) == place(other)


def _as_strided(function: Any, x: Sharded, size: Any, stride: Any, storage_offset: int | None = None) -> Any:
    if (
        storage_offset is not None
        and (storage_offset := storage_offset - _start(x.spmd_value.base) // x.element_size()) < 0
    ):
        raise SpmdError(f"as_strided at {ir.current_line()} reads memory before an input. Pass the larger tensor.")
    with subclasses.without_subclass_functions():
        return function(x, size, stride, storage_offset)


def _set_data(x: torch.Tensor, data: torch.Tensor) -> None:
    """Run `x.data = data`."""
    if not isinstance(x, Sharded):
        x.data = plain_alias(data, x) if isinstance(data, Sharded) else data
        return
    is_alike = (x.shape, x.dtype, x.device) == (data.shape, data.dtype, data.device)
    is_weight, ours = x.spmd_value.base.is_weight, as_sharded(data.detach(), x.ranks)
    if type(data) in (Tensor, torch.nn.Parameter):
        ours.spmd_value.base.stand_for(data.detach())
        ours.ranks.expose(ours.spmd_value.base)
    ours.spmd_value.base.is_weight |= is_weight
    with subclasses.without_subclass_functions():
        x.data, x.spmd_value = ours, ours.spmd_value
    if not is_alike and x.spmd_origin is not None and x.spmd_origin.is_leaf and x.requires_grad:
        # Autograd's edge to the user's tensor expects the old shape and type.
        give_data(x.spmd_origin, ours)
        special_functions.follow_origin(x)


def give_data(theirs: torch.Tensor, ours: Sharded) -> None:
    """Run `theirs.data = ours` for any tensor of the user's."""
    if not isinstance(theirs, DTensor):
        theirs.data = plain_alias(ours, theirs)
    elif type(theirs) is DTensor:
        dtensor.set_dtensor_data(theirs, ours.ranks.executor.export(ours.detach().clone()))  # type: ignore[arg-type]
    else:
        theirs.data = ours.ranks.executor.export(ours.detach())


def plain_alias(x: Sharded, holder: torch.Tensor) -> torch.Tensor:
    """Gather `x` as the `.data` of `holder`. A part of a sharded tensor stays a copy until either side is written."""
    base = x.spmd_value.base
    torch_function.warn_of_plain_target(x, x)
    is_split = split_dims(base.part.layout) and base.memory is None
    if is_split and (base.is_shared or x.numel() < math.prod(base.geometry.shape)):
        values = with_geometry(whole(x.detach()), x.spmd_value.geometry.dense())
        others = (each for each in base.copies if each.holder is not None)
        base.copies = *others, PlainCopy(holder, values, x.spmd_value.chain, ir.current_line())
        return values
    return op_calls.apply_views(x.ranks.expose(base).data, x.spmd_value.chain)


def _make_parameter(x: Sharded) -> torch.nn.Parameter:
    return torch.nn.Parameter(whole(x.detach()).clone(), x.requires_grad)


@untraced
def _for_plain_tensor(x: torch.Tensor, data: Any) -> Any:
    """Convert the right side of `x.data = data`, if `x` is plain and `data` is a wrapper."""
    if isinstance(x, DTensor | Sharded) or not isinstance(data, DTensor | Sharded):
        return data
    with subclasses.with_subclass_functions():
        return data.detach().full_tensor() if isinstance(data, DTensor) else plain_alias(data, x)  # type: ignore[attr-defined]


@functools.cache
def patch_data() -> None:
    """Let a plain tensor's `.data` be given a `Sharded` tensor or a DTensor, from now on."""
    original = Tensor.data
    data_attribute.before_setting_data(_for_plain_tensor)
    for table, name in itertools.product(TABLES, ("__get__", "__set__")):
        if handler := table.get(getattr(original, name)):
            table[getattr(Tensor.data, name)] = handler


def install() -> None:
    """Register the handlers with `Sharded.__torch_function__`."""
    pointers = (getattr(Tensor, name) for name in ("data_ptr", "const_data_ptr") if hasattr(Tensor, name))
    strided = (Tensor.as_strided, Tensor.as_strided_, torch.as_strided, torch.as_strided_)
    torch_function.SPECIAL_FUNCTIONS.update(
        {
            Tensor.data.__set__: _set_data,
            Tensor.untyped_storage: _storage,
            Tensor.storage: _typed_storage,
            Tensor.storage_offset: _storage_offset,
            Tensor.is_set_to: _is_set_to,
            **dict.fromkeys(pointers, data_ptr),
            **{each: functools.partial(_as_strided, each) for each in strided},
        }
    )
    subclasses.when_made_a_parameter(Sharded, _make_parameter)
