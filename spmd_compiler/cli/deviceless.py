"""Runs code that names devices without those devices, and without the memory for its large tensors."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from spmd_compiler.torch_private import pytree, tracing

Result = TypeVar("Result")
SMALL = 1 << 12  # elements. Constructors read the values of small tensors, such as a schedule of drop rates.


def _is_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class WithoutGpu(TorchFunctionMode):
    """Leaves on the CPU what is sent to a GPU or made on one."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.to and len(args) > 1 and (_is_gpu(args[1]) or type(args[1]) is int):
            args = [args[0], args[0].device, *args[2:]]
        device = kwargs.get("device")
        if device is None and tracing.is_factory(function):
            device = tracing.default_device()
        if _is_gpu(device) or type(device) is int:
            kwargs["device"] = args[0].device if function is torch.Tensor.to else torch.device("cpu")
        return function(*args, **kwargs)


@contextlib.contextmanager
def without_gpu() -> Iterator[None]:
    """Enter `WithoutGpu`, and also ignore the calls with which a script sets up its GPU."""
    with WithoutGpu(), contextlib.ExitStack() as stack:
        for name in ("cuda.set_device", "cuda.synchronize", "set_default_device"):
            stack.enter_context(mock.patch(f"torch.{name}"))
        yield


def with_gpu_calls_ignored(action: Callable[[], Result]) -> Result:
    """Run `action`, and again under `WithoutGpu` if it asks for a GPU. That mode slows tracing down."""
    try:
        return action()
    except Exception as error:
        if not re.search("cuda|nvidia", str(error), re.IGNORECASE):
            raise
    with WithoutGpu():
        return action()


class WithoutMemory(TorchFunctionMode):
    """Makes large tensors on the meta device, and keeps them there."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if tracing.is_factory(function) and not tensors:
            shape = function(*args, **{**kwargs, "device": "meta"})
            return shape if shape.numel() > SMALL else function(*args, **kwargs)
        if function in (torch.Tensor.to, torch.Tensor.cpu) and args[0].is_meta:
            like = function(torch.empty([0] * args[0].ndim, dtype=args[0].dtype), *args[1:], **kwargs)
            return args[0].to(like.dtype, memory_format=kwargs.get("memory_format", torch.preserve_format))
        if any(tensor.is_meta for tensor in tensors) and not getattr(function, "__name__", "").endswith(("_", "_type")):
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda x: x if x.is_meta else x.to("meta"), (args, kwargs)
            )
        return function(*args, **kwargs)
