"""Convolution in 1 to 3 dimensions, plain or transposed, and the related `unfold`, `im2col` and `col2im`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from spmd_compiler.local import rows
from spmd_compiler.local.local_op import LocalOp, ShardInfo
from spmd_compiler.local.memory_order import dim_order, permuted
from spmd_compiler.local.own_ops import per_dim
from spmd_compiler.rules.builtin.windows import local_padding, sliding, with_skipped_rows
from spmd_compiler.rules.factors import (
    Completion,
    Factor,
    Roles,
    RowWindow,
    Scattered,
    ShardingOption,
    SubDim,
    TensorSpec,
    untouched,
)
from spmd_compiler.rules.registry import Cost, Family, local
from spmd_compiler.sharding.placements import SUM, is_half

aten = torch.ops.aten
CONVOLUTION = Family("convolution", Cost.LIBRARY_CALL)
GEOMETRY = "stride", "padding", "dilation"
Ints = Sequence[int]
Tensor = torch.Tensor


def _spatial_roles(
    x: TensorSpec, weight: TensorSpec, stride: Ints, padding: Ints, dilation: Ints, transposed: bool
) -> Iterator[tuple[int | RowWindow, int | RowWindow]]:
    """Yield each spatial dimension's role in the input and in the output. A transposed convolution swaps the two."""
    geometry = zip(weight.shape[2:], *(per_dim(values, weight.ndim - 2) for values in (stride, padding, dilation)))
    for dim, numbers in enumerate(geometry, 2):
        window = sliding(dim, *numbers)
        yield (dim, window) if transposed else (window, dim)
        if not transposed and len(window.rows(0, 1)[0]) < numbers[1]:
            yield with_skipped_rows(window, numbers[1], x.shape[dim]), dim


def _completion(
    operand: TensorSpec, result: TensorSpec | None, role: int | RowWindow, stride: Ints
) -> Completion | None:
    """Let a rank read a halo instead of adding one back."""
    if not (result and isinstance(role, RowWindow)):
        return None
    (first,), step = role.rows(0, 1), per_dim(stride, result.ndim - 2)[role.dim - 2]
    return Completion(operand, result, lambda a, b: range((a - first.stop) // step + 1, -((first.start - b) // step)))


def _by_group(groups: int, dims: dict[TensorSpec | None, int]) -> Factor:
    return Factor({spec: SubDim(dim, inner=spec.shape[dim] // groups) for spec, dim in dims.items() if spec})


@CONVOLUTION.rule(aten.convolution)
def convolution(
    x: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    out: TensorSpec,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    groups: int,
) -> Iterator[ShardingOption]:
    yield Factor({x: 0, out: 0})
    for of_input, of_output in _spatial_roles(x, weight, stride, padding, dilation, transposed):
        yield Factor({x: of_input, out: of_output}, completion=_completion(x, out, of_output, stride))
    # A second derivative convolves two activations. The taps are then the work: tap j reads the rows
    # j*dilation - padding + stride*i, for every position i of the small result.
    if not transposed:
        geometry = zip(*(per_dim(values, weight.ndim - 2) for values in (dilation, padding, stride)))
        for dim, numbers in enumerate(geometry, 2):
            yield Factor({weight: dim, x: sliding(dim, out.shape[dim], *numbers), bias: SUM, out: SUM}, leader=weight)
    if groups > 1:
        yield _by_group(groups, {x: 1, weight: 0, bias: 0, out: 1})
    else:
        yield Factor({weight: int(transposed), bias: 0, out: 1})
        yield Factor({x: 1, weight: int(not transposed), bias: SUM, out: Scattered(1)})


@CONVOLUTION.rule(aten.convolution_backward)
def convolution_backward(
    grad_output: TensorSpec,
    input: TensorSpec,
    weight: TensorSpec,
    out: tuple[TensorSpec | None, ...],
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    groups: int,
) -> Iterator[ShardingOption]:
    grad_input, grad_weight, grad_bias = out
    summed: Roles = {grad_weight: SUM, grad_bias: SUM}
    for of_input, of_output in [(0, 0), *_spatial_roles(input, weight, stride, padding, dilation, transposed)]:
        roles = {grad_output: of_output, input: of_input, grad_input: of_input, **summed}
        yield Factor(roles, completion=_completion(grad_output, grad_input, of_input, stride))
    if groups > 1:
        yield _by_group(groups, {grad_output: 1, input: 1, weight: 0, grad_input: 1, grad_weight: 0, grad_bias: 0})
        return
    outer, inner = int(transposed), int(not transposed)
    yield Factor({grad_output: 1, weight: outer, grad_input: Scattered(1), grad_weight: outer, grad_bias: 0})
    yield Factor({input: 1, weight: inner, grad_input: 1, grad_weight: inner, grad_bias: SUM})


@local(aten.convolution, aten.convolution_backward)
def convolve_shard(call: LocalOp) -> Any:
    x, weight, groups = call.infos["input"], call.infos["weight"], call.args["groups"]
    changes: dict[str, Any] = {
        name: local_padding(call.args[name], x, len(x.global_shape) - 2) for name in ("padding", "output_padding")
    }
    if groups > 1:
        changes["groups"] = groups * weight.shape[0] // weight.global_shape[0]
    if call.args.get("bias_sizes"):
        changes["bias_sizes"] = [call.x.shape[1]]
    if call.args["transposed"] != (call.op is aten.convolution_backward.default) and _has_spatial_halo(call.x_info):
        results = _transpose_halo(call, changes) if call.args["transposed"] else _gradients_of_halo(call, changes)
    else:
        results = call.run(**changes)
    if call.args.get("output_mask", [False])[-1] and groups == 1 and x.is_sharded(1) and 0 not in x.spans(1)[0]:
        # Ranks that shard the input's channels each compute the full gradient of the bias. Only one may count it.
        return *results[:2], torch.zeros_like(results[2])
    return results


def _geometry(call: LocalOp, dim: int) -> tuple[int, int, int]:
    """Return the stride, the global padding and the kernel's extent along a dimension of the input."""
    weight = call.args["weight"]
    stride, padding, dilation = (per_dim(call.args[name], weight.ndim - 2)[dim - 2] for name in GEOMETRY)
    return stride, padding, dilation * (weight.shape[dim] - 1) + 1


# Under a `Completion`, a rank computes all rows that its halo adds into, and keeps its own.


def _has_spatial_halo(x: ShardInfo) -> bool:
    return any(map(x.has_window, range(2, len(x.global_shape))))


def _reached(call: LocalOp, dim: int) -> range:
    """Return the global rows into which the rank's rows of the first operand add."""
    (own,), (stride, padding, extent) = call.x_info.rows(dim), _geometry(call, dim)
    return range(own.start * stride - padding, own[-1] * stride - padding + extent)


def _own_rows(call: LocalOp, result: Tensor, margins: Ints) -> Tensor:
    """Take the rank's rows from a result that lacks `margins` of the rows that were `_reached`."""
    for dim in (dim for dim in call.out.sharded_dims if dim > 1):
        (own,), start = call.out.rows(dim), _reached(call, dim).start + margins[dim - 2]
        result = rows.read_rows(result, dim, (range(own.start - start, own.stop - start),))
    return result


def _margins(call: LocalOp, padding: Ints) -> list[int]:
    """Return the padding that drops rows of other ranks at both ends, but no more than libraries are quick at."""
    margins = list(padding)
    for dim in (dim for dim in call.out.sharded_dims if dim > 1):
        (own,), reached = call.out.rows(dim), _reached(call, dim)
        margins[dim - 2] = max(min(own.start - reached.start, reached.stop - own.stop, _geometry(call, dim)[2] // 2), 0)
    return margins


def _transpose_halo(call: LocalOp, changes: dict[str, Any]) -> Tensor:
    margins = _margins(call, changes["padding"])
    return _own_rows(call, call.run(**changes | {"padding": margins}), margins)


def _gradients_of_halo(call: LocalOp, changes: dict[str, Any]) -> Any:
    """Compute the input's gradient from all of the halo, and the others from the rank's own rows of it."""
    grad, x, margins = call.x, call.args["input"], _margins(call, changes["padding"])
    shape, wanted = list(x.shape), [False, *call.args["output_mask"][1:]]
    for dim in (dim for dim in call.out.sharded_dims if dim > 1):
        (window,), (stride, padding, extent) = call.infos["input"].rows(dim), _geometry(call, dim)
        first = (window.start + padding) // stride - call.x_info.start(dim)
        grad = rows.take(grad, dim, range(first, first + (len(window) - extent) // stride + 1))
        if shape[dim] - (size := len(_reached(call, dim)) - 2 * margins[dim - 2]) not in range(stride):
            shape[dim] = size
    like = x  # only its shape counts, but ATen would copy one with gaps
    if shape != list(x.shape) or not permuted(x, dim_order(x)).is_contiguous():
        like = torch.empty_permuted(shape, dim_order(x), dtype=x.dtype, device=x.device)
    grad_input = call.run(**changes | {"input": like, "padding": margins, "output_mask": [True, False, False]})[0]
    others = call.run(**changes | {"grad_output": grad, "output_mask": wanted})[1:] if any(wanted) else (None, None)
    return _own_rows(call, grad_input, margins), *others


# The outputs of a transposed convolution overlap between ranks, so its bias is an op of its own.


@CONVOLUTION.rewrite(aten.convolution)
def add_bias_apart(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    if bias is None or not geometry[3]:
        return NotImplemented
    if x.is_cpu and is_half(x.dtype):  # only a GPU rounds before it adds the bias
        return add_bias_apart(x.float(), weight.float(), bias.float(), *geometry).to(x.dtype)
    return aten.convolution(x, weight, None, *geometry) + bias.view([-1] + [1] * (x.ndim - 2))


@CONVOLUTION.rewrite(aten.convolution_backward)
def sum_bias_apart(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Ints | None, *geometry_and_mask: Any) -> Any:
    *geometry, (for_input, for_weight, for_bias) = geometry_and_mask
    if x.ndim < weight.ndim:  # ATen's slow convolutions hand their backward a sample with no batch
        grad_input, *others = aten.convolution_backward(grad[None], x[None], weight, bias_sizes, *geometry_and_mask)
        return grad_input[0] if for_input else None, *others
    if not (for_bias and geometry[3]):
        return NotImplemented
    grad_input, grad_weight, _ = aten.convolution_backward(
        grad, x, weight, None, *geometry, [for_input, for_weight, False]
    )
    return grad_input, grad_weight, grad.sum([0, *range(2, grad.ndim)])


@CONVOLUTION.rule(aten.unfold)
def unfold(x: TensorSpec, out: TensorSpec, dimension: int, size: int, step: int) -> list[ShardingOption]:
    if not x.ndim:
        return []
    dim = dimension % x.ndim
    return [Factor({x: sliding(dim, size, step), out: dim}), *untouched([x, out], x.ndim, [dim])]


@CONVOLUTION.rule(aten.unfold_backward)
def unfold_backward(x: TensorSpec, out: TensorSpec, dim: int, size: int, step: int) -> list[ShardingOption]:
    return unfold(out, x, dim, size, step)


@local(aten.unfold_backward)
def fold_shard(call: LocalOp) -> Tensor:
    return call.run(input_sizes=list(call.out.shape))


@CONVOLUTION.rewrite(aten.im2col)
def im2col(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    x = F.pad(x, [padding[1], padding[1], padding[0], padding[0]])
    for k, d, s in zip(kernel, dilation, stride):
        x = x.unfold(x.ndim - 2, d * (k - 1) + 1, s)[..., ::d]
    return x.movedim((-2, -1), (-4, -3)).flatten(-5, -3).flatten(-2)


@CONVOLUTION.rewrite(aten.col2im)
def col2im(columns: Tensor, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    """Compute the adjoint of `im2col`, step by step in reverse."""
    padded = [n + 2 * p for n, p in zip(size, padding)]
    extent = [d * (k - 1) + 1 for k, d in zip(kernel, dilation)]
    positions = [(n - r) // s + 1 for n, r, s in zip(padded, extent, stride)]
    x = columns.unflatten(-1, positions).unflatten(-3, (-1, *kernel)).movedim((-4, -3), (-2, -1))
    for axis in (1, 0):
        x = aten.slice_backward(x, [*x.shape[:-1], extent[axis]], x.ndim - 1, 0, extent[axis], dilation[axis])
        sizes = [*x.shape[:-3], padded[axis], x.shape[-2]]
        x = aten.unfold_backward(x, sizes, len(sizes) - 2, extent[axis], stride[axis])
    return F.pad(x, [-padding[1], -padding[1], -padding[0], -padding[0]])
