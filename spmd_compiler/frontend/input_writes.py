"""Applies to the user's tensors what a call did in place to the `Sharded` tensors that stood for them."""

from collections.abc import Collection, Sequence

import torch
from torch.distributed.tensor import DTensor

from spmd_compiler.eager import memory, tensor_types
from spmd_compiler.eager.executor import Executor
from spmd_compiler.eager.observers import stands_for
from spmd_compiler.eager.special_functions import Follow
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.writes import TWO_NAMES
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.exports import Entry
from spmd_compiler.frontend.sharing import overlap
from spmd_compiler.local.memory_order import copy_into
from spmd_compiler.runtime.stand_ins import pass_on_data
from spmd_compiler.torch_private import dtensor
from spmd_compiler.torch_private.subclasses import version_of


def write_back(entries: Collection[Entry], executor: Executor, arguments: Sequence[torch.Tensor]) -> None:
    """Apply writes, and changes of shape or `.data`."""
    for entry in entries:
        theirs, ours, value, writes, version, _ = entry
        is_replaced = ours.spmd_value is not value  # by `.data =`, or by an op such as `unsqueeze_`
        if not (is_replaced and ours.spmd_origin is not None) and executor.after_use(theirs, ours, writes):
            continue
        is_written = value.base.writes != writes or (value.base.is_exposed and isinstance(theirs, DTensor))
        if is_written and not value.base.is_shared:
            _write(entry, executor, arguments)
        elif version_of(theirs) != version and value.base.memory is None and not value.base.is_shared:
            raise SpmdError(TWO_NAMES.format(shape=tuple(theirs.shape)))
        if is_replaced:
            _replace(entry, executor)


def _is_counted(entry: Entry) -> bool:
    """Return whether the call has written the input other than through `.data`."""
    return version_of(entry.ours) != entry.own_version or entry.theirs.is_inference()


def _has_new_history(entry: Entry) -> bool:
    is_trained = entry.theirs.is_leaf and entry.theirs.requires_grad
    return _is_counted(entry) and entry.ours.requires_grad and torch.is_grad_enabled() and not is_trained


def _write(entry: Entry, executor: Executor, arguments: Sequence[torch.Tensor]) -> None:
    theirs, ours, value = entry[:3]
    is_replaced, target = ours.spmd_value is not value, tensor_types.plain(theirs)
    is_counted = _is_counted(entry)
    has_history = _has_new_history(entry)
    if value.base.is_exposed and not (has_history or isinstance(theirs, DTensor)):
        return
    if value.base.is_exposed:
        _refuse_shared_history(theirs, arguments)
    elif version_of(theirs) != entry.version:
        raise SpmdError(TWO_NAMES.format(shape=tuple(theirs.shape)))
    written = ours if is_counted and not is_replaced else Sharded(value)
    with torch.set_grad_enabled(has_history):
        copy_into(target if is_counted else target.data, executor.export_like(written, theirs))
    if value.base.memory is not None:  # the two are equal again
        value.base.stand_for(value.base.memory)
    stands_for(theirs, written)
    if isinstance(theirs, DTensor) and not is_replaced:
        # An output that is a view of this input must share the DTensor's memory.
        value.base.part = executor.adopt(theirs.detach()).spmd_value.base.part  # type: ignore[attr-defined]


def _refuse_shared_history(x: torch.Tensor, arguments: Sequence[torch.Tensor]) -> None:
    if any(each is not x and overlap(x, each) and dtensor.root_of(each) is dtensor.root_of(x) for each in arguments):
        raise SpmdError(
            f"The model writes values that need a gradient into an input of shape {tuple(x.shape)} that it also gets "
            "under another name, such as a view of it. That one's gradient would miss the write. Pass a clone."
        )


def _replace(entry: Entry, executor: Executor) -> None:
    theirs, ours = entry[:2]
    if version_of(ours) != entry.own_version and ours.spmd_value.base is entry.value.base and not theirs.is_leaf:
        raise SpmdError(
            f"The model changes the shape of an input of shape {tuple(theirs.shape)} in place. Assign a view instead."
        )
    memory.give_data(theirs, ours)
    pass_on_data(theirs, ours)
    if _has_new_history(entry):
        Follow.apply(theirs, executor.export_like(ours, theirs))
        stands_for(theirs, ours)
