"""The order of a tensor's dimensions in memory."""

from collections.abc import Sequence

import torch

from spmd_compiler.torch_private.tracing import size_hint


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    return order_of_strides(list(map(size_hint, tensor.shape)), list(map(size_hint, tensor.stride())))


def order_of_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """List the dimensions from outermost to innermost in memory. Broadcast and size-1 ones keep their position."""
    movable = [dim for dim in range(len(shape)) if strides[dim] and shape[dim] != 1]
    moved = iter(sorted(movable, key=lambda dim: -strides[dim]))
    return tuple(next(moved) if dim in movable else dim for dim in range(len(shape)))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * (shape[dim] if size_hint(shape[dim]) else 1)
    return strides


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether elements may share memory, as after `expand` or `unfold`."""
    extent = 1
    for stride, size in sorted((stride, size) for size, stride in zip(shape, strides) if size > 1 and 0 not in shape):
        if stride < extent:
            return True
        extent += (size - 1) * stride
    return False


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Run `target.copy_(source)`, also for an expanded target. Return the target."""
    first = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    (target[first] if 0 in target.stride() else target).copy_(source[first] if 0 in target.stride() else source)
    return target


def channels_last(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def permuted(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return tensor if list(order) == sorted(order) else tensor.permute(list(order))


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Make a dense copy whose memory order is `order`."""
    return permuted(permuted(tensor, order).clone(memory_format=torch.contiguous_format), inverse(order))


def is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim in (4, 5) and dim_order(tensor) == channels_last(tensor.ndim)


def as_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    order = channels_last(tensor.ndim)
    return tensor if dim_order(tensor) == order else in_order(tensor, order)


def with_dim_cut(order: Sequence[int], dim: int) -> list[int]:
    """Return the memory order after `dim` has been unflattened into two dimensions."""
    return [new for old in order for new in ([dim, dim + 1] if old == dim else [old + (old > dim)])]


def unflattened(tensor: torch.Tensor, dim: int, sizes: tuple[int, int]) -> torch.Tensor:
    """Unflatten `dim` and keep the memory order. A plain `unflatten` makes Inductor store the tensor contiguously."""
    order = dim_order(tensor)
    return permuted(permuted(tensor, order).unflatten(order.index(dim), sizes), inverse(with_dim_cut(order, dim)))


def has_strides_of(tensor: torch.Tensor, like: torch.Tensor) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), like.stride()))


def with_order_of(tensor: torch.Tensor, like: torch.Tensor | None) -> torch.Tensor:
    return tensor if like is None or has_strides_of(tensor, like) else in_order(tensor, dim_order(like))
