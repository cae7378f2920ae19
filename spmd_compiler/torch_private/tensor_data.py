"""Reading the values of any kind of tensor, unseen by autograd, autocast, subclasses and profilers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from spmd_compiler.torch_private import profiler, subclasses


@contextlib.contextmanager
def reading() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), subclasses.with_default_keys(), torch.no_grad(), profiler.profiled(False):
        yield


def dense_parts(x: Any) -> list[torch.Tensor]:
    """Return the strided tensors that hold this rank's values of `x`. Call it inside `reading`."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    if isinstance(x, AsyncCollectiveTensor):
        return [x.wait()]
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        inner = [getattr(x, name) for name in x.__tensor_flatten__()[0]] if is_traceable_wrapper_subclass(x) else []
        return [part for each in inner if isinstance(each, torch.Tensor) for part in dense_parts(each)]
    if x.is_meta or x.is_nested:
        return []
    if x.layout != torch.strided:
        x = x.to_sparse_coo().coalesce()
        return [x.indices(), x.values()]
    if x.numel() and not x.untyped_storage().size():  # FSDP frees a weight's memory between its uses
        return []
    return [x.int_repr() if x.is_quantized else x]


def is_dense(x: torch.Tensor) -> bool:
    with reading():
        parts = dense_parts(x)
    return len(parts) == 1 and parts[0] is x


def concatenated(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join the elements of tensors of one dtype and device, with no Python for each."""
    return torch._utils._flatten_dense_tensors(tensors)


def memory_ids(tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
    """Identify each tensor's memory, or the tensor itself if it has no single block of it."""
    with torch._C.DisableTorchFunction():  # a lazy module's parameter would raise
        return tuple([x.untyped_storage()._cdata if torch._C._has_storage(x) else id(x) for x in tensors])  # type: ignore[attr-defined]


def is_shared_with_numpy(x: torch.Tensor) -> bool:
    """Tell whether an array may write `x`. `numpy` and `from_numpy` both leave a storage that cannot be resized."""
    with torch._C.DisableTorchFunction():
        return x.is_cpu and torch._C._has_storage(x) and not x.untyped_storage().resizable()  # type: ignore[attr-defined]


def has_optimizer_hooks(modules: Sequence[torch.nn.Module]) -> bool:
    """Tell whether an optimizer may step as soon as a parameter has its gradient, before the backward ends."""
    with torch._C.DisableTorchFunction():
        parameters = (x for module in modules for x in module._parameters.values() if x is not None)
        return any(x._post_accumulate_grad_hooks or "_in_backward_optimizers" in vars(x) for x in parameters)
