"""Ops that move rows along one dimension: slicing, padding, rolling, flipping and concatenating.

Most become `read_rows` or its adjoint. Along a sharded dimension, the halo exchange then does all of their work.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.local import own_ops, rows
from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.rules.factors import (
    Factor,
    Linear,
    Roles,
    RowWindow,
    ShardingOption,
    TensorSpec,
    nearly_even,
    untouched,
)
from spmd_compiler.rules.registry import Cost, Family, local
from spmd_compiler.sharding.exchange import slice_rows
from spmd_compiler.sharding.placements import Bounds, Rows, Shard, even_bounds, row_count
from spmd_compiler.torch_private import schemas, tracing

aten = torch.ops.aten
MOVEMENT = Family("movement", Cost.FUSED)


def _encode(spans: Rows) -> list[int]:
    return [number for span in spans if span for number in (span.start, span.stop, span.step)]


def _decode(numbers: Sequence[int]) -> Rows:
    return tuple(range(*numbers[at : at + 3]) for at in range(0, len(numbers), 3))


@own_ops.define("read_rows(Tensor x, int dim, int[] spans, Scalar fill) -> Tensor")
def read_rows(x: torch.Tensor, dim: int, spans: list[int], fill: float) -> torch.Tensor:
    return own_ops.empty_resized(x, dim, row_count(_decode(spans)))


@own_ops.define("write_rows(Tensor x, int dim, int[] spans, int size) -> Tensor")
def write_rows(x: torch.Tensor, dim: int, spans: list[int], size: int) -> torch.Tensor:
    return own_ops.empty_resized(x, dim, size)


def _on_plain_tensors(function: Callable[..., Any], x: torch.Tensor, dim: int, spans: list[int], last: Any) -> Any:
    """Run `read_rows` or `write_rows` on an unsharded tensor. Op by op, autograd may pass them such a gradient."""
    result = function(x, dim, _decode(spans), last)
    return own_ops.empty_resized(x, dim, result.shape[dim]).copy_(result)


own_ops.implement(read_rows, partial(_on_plain_tensors, rows.read_rows))
own_ops.implement(write_rows, partial(_on_plain_tensors, rows.write_rows))


def _remember_rows(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, dim, spans, _ = inputs
    ctx.adjoint = dim, spans, int(x.shape[dim])
    ctx.set_materialize_grads(False)


def _after_read(ctx: Any, grad: torch.Tensor | None) -> tuple[Any, ...]:
    return None if grad is None else write_rows(grad, *ctx.adjoint), None, None, None


def _after_write(ctx: Any, grad: torch.Tensor | None) -> tuple[Any, ...]:
    return None if grad is None else read_rows(grad, *ctx.adjoint[:2], 0), None, None, None


torch.library.register_autograd(read_rows, _after_read, setup_context=_remember_rows)
torch.library.register_autograd(write_rows, _after_write, setup_context=_remember_rows)


def _bounds_in_place(spans: Rows, shard: Shard) -> Bounds:
    """Choose bounds for the result that leave most rows on their rank, unless that unbalances the ranks."""
    extent, ranks = row_count(spans), len(shard.sizes)
    if extent == shard.period:
        return shard.bounds
    longest = max(spans, key=len)
    offset, even = row_count(spans[: spans.index(longest)]), even_bounds(extent, ranks)
    inner = (offset + len(range(longest.start, min(bound, longest.stop), longest.step)) for bound in shard.bounds[1:-1])
    return nearly_even((0, *inner, extent)) if longest.step > 0 else even


def _reading(x: TensorSpec, out: TensorSpec, dim: int, spans: Rows, fill: float = 0) -> Iterator[ShardingOption]:
    window = RowWindow(dim, partial(slice_rows, spans), fill)
    yield Factor({x: window, out: dim}, suggest=partial(_bounds_in_place, spans))
    yield from untouched([x, out], x.ndim, [dim])
    if fill == 0 and row_count(spans) <= x.shape[dim]:
        yield Linear((x,))


@MOVEMENT.rule(read_rows)
def read_rows_rule(
    x: TensorSpec, out: TensorSpec, dim: int, spans: Sequence[int], fill: float
) -> Iterator[ShardingOption]:
    return _reading(x, out, dim, _decode(spans), fill)


@local(read_rows)
def read_local_rows(call: LocalOp) -> torch.Tensor:
    x, dim, spans, fill = call.args.values()
    return x if call.out.is_sharded(dim) else rows.read_rows(x, dim, _decode(spans), fill)


@MOVEMENT.rule(write_rows)
def write_rows_rule(x: TensorSpec, out: TensorSpec, dim: int, spans: Sequence[int]) -> Iterator[ShardingOption]:
    yield Factor({x: dim, out: RowWindow(dim, partial(slice_rows, _decode(spans)))})
    yield from untouched([x, out], x.ndim, [dim])


@local(write_rows)
def write_local_rows(call: LocalOp) -> torch.Tensor:
    x, dim, spans, size = call.args.values()
    return x if call.out.is_sharded(dim) else rows.write_rows(x, dim, _decode(spans), size)


# Slices


def _sliced(size: int, start: int | None, end: int | None, step: int) -> range:
    return range(int(size))[slice(*(None if bound is None else int(bound) for bound in (start, end, step)))]


@MOVEMENT.rule(aten.slice.Tensor)
def slice_rule(
    x: TensorSpec, out: TensorSpec, dim: int, start: int | None, end: int | None, step: int
) -> Iterator[ShardingOption]:
    if x.shape == out.shape:
        return iter([Linear((x,)), *untouched([x, out], x.ndim)])
    return _reading(x, out, dim % x.ndim, (_sliced(x.shape[dim], start, end, step),))


@local(aten.slice.Tensor)
def slice_shard(call: LocalOp) -> torch.Tensor:
    return call.x if call.out.is_sharded(call.args["dim"]) else call.run()


@MOVEMENT.rewrite(aten.slice_backward)
def slice_backward(grad: torch.Tensor, sizes: list[int], dim: int, start: int, end: int, step: int) -> torch.Tensor:
    if grad.shape[dim] == sizes[dim]:
        return grad.clone()
    return write_rows(grad, dim % grad.ndim, _encode((_sliced(sizes[dim], start, end, step),)), int(sizes[dim]))


def _within(span: range, start: int, stop: int) -> range:
    """Return the positions within `span` of its rows that fall in [start, stop)."""
    return range(*(len(range(span.start, min(bound, span.stop), span.step)) for bound in (start, stop)))


@MOVEMENT.rewrite(aten.slice_scatter)
def scatter_nothing(x: torch.Tensor, src: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return NotImplemented if src.numel() else x.clone()


@MOVEMENT.rule(aten.slice_scatter)
def slice_scatter(
    x: TensorSpec, src: TensorSpec, out: TensorSpec, dim: int, start: int | None, end: int | None, step: int
) -> list[ShardingOption]:
    if src.shape == x.shape:
        return untouched([x, src, out], x.ndim)
    span = _sliced(x.shape[dim], start, end, step)
    window = RowWindow(dim % x.ndim, lambda a, b: (_within(span, a, b),))
    return [Factor({x: dim, out: dim, src: window}), *untouched([x, src, out], x.ndim, [dim])]


@local(aten.slice_scatter)
def scatter_into_shard(call: LocalOp) -> torch.Tensor:
    x, src, dim, start, end, step = call.args.values()
    dim %= x.ndim
    if src.shape == x.shape:
        return src.to(x.dtype)
    if not call.out.is_sharded(dim):
        return call.run()
    if not src.numel():
        return x
    first = _sliced(call.out.global_shape[dim], start, end, step)[call.infos["src"].start(dim)] - call.out.start(dim)
    return call.run(start=first, end=first + (src.shape[dim] - 1) * step + 1)


@MOVEMENT.rule(aten.select.int)
def select(x: TensorSpec, out: TensorSpec, dim: int) -> list[ShardingOption]:
    kept = [old for old in range(x.ndim) if old != dim % x.ndim]
    return [Linear((x,)), *(Factor({x: old, out: new}) for new, old in enumerate(kept))]


@MOVEMENT.expansion(aten.select.int)
def select_as_slice(x: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    return x.narrow(dim, index, 1).squeeze(dim)


@MOVEMENT.rewrite(aten.select_backward)
def select_backward(grad: torch.Tensor, sizes: list[int], dim: int, index: int) -> torch.Tensor:
    index %= sizes[dim]
    return slice_backward(grad.unsqueeze(dim), sizes, dim, index, index + 1, 1)


@MOVEMENT.rewrite(aten.select_scatter)
def select_scatter(x: torch.Tensor, src: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    index %= x.shape[dim]
    return torch.slice_scatter(x, src.unsqueeze(dim), dim, index, index + 1)


@MOVEMENT.rewrite(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def split_with_sizes(x: torch.Tensor, sizes: list[int], dim: int = 0) -> list[torch.Tensor]:
    return [x.narrow(dim, start, size) for start, size in zip(accumulate([0, *sizes]), sizes)]


@MOVEMENT.rewrite(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: torch.Tensor, size: int, dim: int = 0) -> list[torch.Tensor]:
    total = int(x.shape[dim])
    return split_with_sizes(x, [min(size, total - start) for start in range(0, total, size or 1)] or [0], dim)


@MOVEMENT.rewrite(aten.unbind.int)
def unbind(x: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


MOVEMENT.rewrite(aten.glu)(schemas.torch_decomposition(aten.glu.default))


# Concatenation


@MOVEMENT.rule(aten.cat.default)
def cat(tensors: Sequence[TensorSpec], out: TensorSpec, dim: int) -> Iterator[ShardingOption]:
    dim %= out.ndim
    parts = [spec for spec in tensors if spec.ndim == out.ndim and spec.shape[dim]]
    starts = accumulate([0, *(spec.shape[dim] for spec in parts)])
    spans = [range(start, start + spec.shape[dim]) for start, spec in zip(starts, parts)]
    windows = [RowWindow(dim, lambda a, b, span=span: (_within(span, a, b),)) for span in spans]  # type: ignore[misc]
    roles: Roles = {out: dim, **dict(zip(parts, windows))}
    yield Factor(roles)
    if parts:  # beside a class token, say, the longest part can stay where it is
        longest, span = max(zip(parts, spans), key=lambda pair: len(pair[1]))
        padded = (range(-span.start, out.shape[dim] - span.start),)
        yield Factor(roles, suggest=partial(_bounds_in_place, padded), leader=longest)
    yield from untouched([*parts, out], out.ndim, [dim])
    if all(spec.dtype == out.dtype != torch.bool for spec in tensors):
        yield Linear(tuple(tensors))


@local(aten.cat.default)
def cat_shards(call: LocalOp) -> torch.Tensor:
    parts = [part.to(call.out.dtype) for part in call.x if part.numel()]
    return torch.cat(parts, call.args["dim"])


@MOVEMENT.rewrite(aten.stack)
def stack(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


# Padding, rolling and flipping

Padding = Callable[[int, int, int], Rows]
"""Maps a dimension's size, and the padding before and after, to the rows that the padded dimension reads."""


def _constant(size: int, before: int, after: int) -> Rows:
    return (range(-before, size + after),)


def _reflected(size: int, before: int, after: int) -> Rows:
    mirrored = range(size - 1, 0, -1), range(size), range(size - 2, -1, -1)
    return slice_rows(mirrored, size - 1 - before, 2 * size - 1 + after)


def _replicated(size: int, before: int, after: int) -> Rows:
    spans = (*[range(1)] * before, range(size), *[range(size - 1, size)] * after)
    return slice_rows(spans, max(-before, 0), max(before, 0) + size + after)


def _wrapped(size: int, before: int, after: int) -> Rows:
    kept = range(max(-before, 0), size - max(-after, 0))
    laps = -(-max(before, after, 0) // max(len(kept), 1))  # several, if it crops more than it leaves to wrap
    start = laps * len(kept)
    return slice_rows((kept,) * (2 * laps + 1), start - max(before, 0), start + len(kept) + max(after, 0))


def _padded_dims(padding: Padding, x: torch.Tensor, pads: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    for dim, before, after in zip(reversed(range(x.ndim)), pads[::2], pads[1::2]):
        if before or after:
            yield dim, _encode(padding(int(x.shape[dim]), int(before), int(after)))


def _pad(padding: Padding, x: torch.Tensor, pads: Sequence[int], fill: float = 0) -> torch.Tensor:
    for dim, spans in _padded_dims(padding, x, pads):
        x = read_rows(x, dim, spans, fill)
    return x if any(pads) else x.clone()


def _pad_backward(padding: Padding, grad: torch.Tensor, x: torch.Tensor, pads: Sequence[int]) -> torch.Tensor:
    for dim, spans in _padded_dims(padding, x, pads):
        grad = write_rows(grad, dim, spans, int(x.shape[dim]))
    return grad


MOVEMENT.rewrite(aten.constant_pad_nd)(partial(_pad, _constant))
for _name, _padding in (("reflection", _reflected), ("replication", _replicated)):
    MOVEMENT.rewrite(*(getattr(aten, f"{_name}_pad{n}d") for n in "123"))(partial(_pad, _padding))
    MOVEMENT.rewrite(*(getattr(aten, f"{_name}_pad{n}d_backward") for n in "123"))(partial(_pad_backward, _padding))


@MOVEMENT.composite(aten._pad_circular)
def pad_circular(x: torch.Tensor, pads: list[int]) -> torch.Tensor:
    original = partial(tracing.torch_composite, aten._pad_circular.default)
    expected = tracing.torch_result(original, x, [*map(int, pads)])  # it refuses what eager mode refuses
    if (padded := _pad(_wrapped, x, pads)).shape != expected.shape:
        raise SpmdError(f"A circular padding of {pads} crops all rows of {tuple(x.shape)} that it should wrap.")
    return padded.contiguous()


@MOVEMENT.rewrite(aten.roll)
def roll(x: torch.Tensor, shifts: list[int], dims: Sequence[int] = ()) -> torch.Tensor:
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    if not (x.numel() and x.ndim):
        return x
    for shift, dim in zip(shifts, dims):
        size = int(x.shape[dim])
        start = -int(shift) % size
        x = read_rows(x, dim % x.ndim, _encode((range(start, size), range(start))), 0)
    return x


@MOVEMENT.rewrite(aten.flip, torch.ops.prims.rev)
def flip(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    if not (dims and x.ndim):
        return x.clone()
    for dim in dims:
        x = read_rows(x, dim % x.ndim, _encode((range(x.shape[dim] - 1, -1, -1),)), 0)
    return x
