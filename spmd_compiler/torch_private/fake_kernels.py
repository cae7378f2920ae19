"""Corrections to torch's kernels for fake tensors, where tracing would depart from the real ones."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten
META = torch.DispatchKey.Meta
_LIBRARY = torch.library.Library("aten", "IMPL")


def _shuffle(original: Callable[..., Any], x: torch.Tensor, groups: int) -> torch.Tensor:
    """A CPU's kernel returns new memory even if it moves nothing."""
    result = original(x, groups)
    return result.clone() if getattr(x, "fake_device", x.device).type == "cpu" else result


def _shift(original: Callable[..., Any], x: torch.Tensor, count: Any) -> torch.Tensor:
    """Booleans take the type of the count."""
    return original(x.to(torch.result_type(x, count)) if x.dtype == torch.bool else x, count)


def _pad(original: Callable[..., Any], x: torch.Tensor, padding: Sequence[int]) -> torch.Tensor:
    """A reflection may crop one padded dimension to nothing, as long as it leaves another."""
    count = len(padding) // 2
    sizes = [x.shape[dim] + padding[-2 * dim - 2] + padding[-2 * dim - 1] for dim in range(-count, 0)]
    is_cropped = all(type(size) is int for size in sizes) and min(sizes) == 0 < max(sizes)
    return x.new_empty(*x.shape[:-count], *sizes) if is_cropped else original(x, padding)


def _select_backend(
    original: Callable[..., Any], input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A CPU's backend depends on the sizes, but only a channels-last volume shows which ran. Else skip the guards."""
    size: Any = next((each for each in input.shape if isinstance(each, torch.SymInt)), None)
    if (
        size is None
        or input.device.type != "cpu"
        or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    ):
        return original(input, weight, *args, **kwargs)
    formats = map(torch._prims_common.suggest_memory_format, (input, weight))
    with contextlib.nullcontext() if torch.channels_last_3d in formats else size.node.shape_env.suppress_guards():
        return original(input, weight, *args, **kwargs)


@functools.cache
def correct_fake_kernels() -> None:
    torch._C._select_conv_backend = functools.partial(_select_backend, torch._C._select_conv_backend)  # type: ignore[attr-defined]
    shifts = (op for packet in (aten.__lshift__, aten.__rshift__) for op in (packet.Scalar, packet.Tensor))
    pads = aten.reflection_pad2d.default, aten.reflection_pad3d.default
    kernels = {aten.channel_shuffle.default: _shuffle, **dict.fromkeys(shifts, _shift), **dict.fromkeys(pads, _pad)}
    for op, kernel in kernels.items():
        op.py_kernels[META] = functools.partial(kernel, op.py_kernels[META])
        op._dispatch_cache.clear()
        with warnings.catch_warnings():  # torch registers each twice: for Python's dispatcher, and for that in C++
            warnings.simplefilter("ignore")
            _LIBRARY.impl(op, op.py_kernels[META], "Meta", allow_override=True)
