"""Convolutions that have a single window along some dimension, as a thin shard may.

oneDNN 3.12 miscomputes some of them if that dimension has a stride or padding. So the input is padded and cut to just
that window, which then needs neither.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from spmd_compiler.local.own_ops import per_dim
from spmd_compiler.torch_private import schemas
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
GEOMETRY = "stride", "padding", "dilation", "output_padding"


def _plain_geometry(given: Mapping[str, Any]) -> tuple[dict[str, list[int]], list[int]]:
    """Return the new geometry, and the padding that fits the larger of input and output to it, as `F.pad` takes it."""
    x, kernel = given["input"], given["weight"].shape[2:]
    geometry, pads = {name: per_dim(given[name], len(kernel)) for name in GEOMETRY}, list[int]()
    for at, (size, taps, stride, padding, dilation, extra) in enumerate(zip(x.shape[2:], kernel, *geometry.values())):
        spare = extra if given["transposed"] else size + 2 * padding - dilation * (taps - 1) - 1
        is_single = (stride > 1 or padding > 0) and (size == 1 if given["transposed"] else spare < stride)
        pads = [padding, padding - spare, *pads] if is_single else [0, 0, *pads]
        if is_single:
            geometry["stride"][at], geometry["padding"][at], geometry["output_padding"][at] = 1, 0, 0
    return geometry, pads


def _padded(x: torch.Tensor, pads: list[int], sign: int = 1) -> torch.Tensor:
    """Pad and then crop. A window may lie wholly in the padding, and `F.pad` would crop first."""
    for keep in (max, min):
        some = [keep(sign * each, 0) for each in pads]
        x = F.pad(x, some) if any(some) else x
    return x


def convolve_safely(op: Op, kernel: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    """Run a convolution or its backward, with `kernel` if that is given."""
    given = schemas.bind(op, args, kwargs)
    x, is_forward = given["input"], op is CONVOLUTIONS[0]
    is_onednn = x.is_cpu and x.dtype in (torch.float32, torch.bfloat16, torch.float16) and x.numel()
    if not is_onednn or x.ndim < given["weight"].ndim:  # only ATen's slow convolutions leave out the batch
        return (kernel or op)(*args, **kwargs)
    geometry, pads = _plain_geometry(given)
    run = functools.partial(schemas.call, op, stand_in=kernel)
    if not any(pads):
        return run(given | geometry)
    if not given["transposed"]:
        result = run(given | geometry | {"input": _padded(x, pads)})
        return result if is_forward or not given["output_mask"][0] else (_padded(result[0], pads, -1), *result[1:])
    # The bias also reaches the rows that no window adds into.
    if is_forward:
        result, bias = _padded(run(given | geometry | {"bias": None}), pads, -1), given["bias"]
        return result if bias is None else result + bias.view(-1, *[1] * (x.ndim - 2))
    grad = given["grad_output"]
    *results, grad_bias = run(given | geometry | {"grad_output": _padded(grad, pads)})
    return *results, grad.sum([0, *range(2, x.ndim)]) if given["output_mask"][2] else grad_bias
