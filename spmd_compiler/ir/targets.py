"""The targets of the nodes that passes add to a program. They never run: `localize` expands each into tensor code."""

from typing import Any

import torch

from spmd_compiler.sharding.placements import Layout

Tensor = torch.Tensor
HaloSlices = list[Tensor]  # the rows of a rank's window that other ranks own, one tensor for each run of rows
_NOT_RUNNABLE = "A partitioned graph runs only after localize."


def halo_exchange(tensor: Tensor, received: Any = None) -> Tensor:
    """Fetch a window's rows from their owners, or, in the adjoint, add partial results into the owners' rows.

    The node sends its own message, unless it is given what an earlier `start` has `received`.
    """
    raise TypeError(_NOT_RUNNABLE)


def redistribute(tensor: Tensor, received: Any = None) -> Tensor:
    """Make any other change of placement on one mesh axis. `received` is as for `halo_exchange`."""
    raise TypeError(_NOT_RUNNABLE)


def reduce_bucket(tensors: list[Tensor]) -> list[Tensor]:
    """Sum several tensors over the whole mesh in one message."""
    raise TypeError(_NOT_RUNNABLE)


def start(tensors: list[Tensor]) -> Any:
    """Start one all-to-all that sends, of each tensor, what its message in the node's `Serves` record needs."""
    raise TypeError(_NOT_RUNNABLE)


def wait(started: Any, index: int) -> Any:
    """Return what a `start` has received for its tensor at `index`. For a halo, that is its halo slices."""
    raise TypeError(_NOT_RUNNABLE)


def map_slices(op: Any, *args: Any, **kwargs: Any) -> HaloSlices:
    """Apply a pointwise `op` to each halo slice. Operands that are tensors are the same for every slice."""
    raise TypeError(_NOT_RUNNABLE)


def reshape_slices(slices: HaloSlices, shape: tuple[int, ...], layout: Layout, dim: int) -> HaloSlices:
    """Reshape the dimensions before `dim` of each halo slice, to those of a tensor with this shape and layout."""
    raise TypeError(_NOT_RUNNABLE)


def kept_rows(partial: Tensor) -> Tensor:
    """Take the rows that this rank owns from the operand of an adjoint halo exchange."""
    raise TypeError(_NOT_RUNNABLE)


def sent_rows(partial: Tensor) -> HaloSlices:
    """Take the rows that other ranks own from the operand of an adjoint halo exchange."""
    raise TypeError(_NOT_RUNNABLE)


def add_slices(total: Tensor, slices: HaloSlices) -> Tensor:
    """Add the sum over each halo slice to the sum over the rank's own rows."""
    raise TypeError(_NOT_RUNNABLE)


def convolve_interior(shard: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """Compute the rows of a convolution that read no halo slice. The convolution takes them as `interior=`."""
    raise TypeError(_NOT_RUNNABLE)


# Their values differ in number and shape from rank to rank, so these nodes have no global tensor and no layout.
AUXILIARY = frozenset({start, wait, map_slices, reshape_slices, sent_rows, convolve_interior})
ALL = AUXILIARY | {halo_exchange, redistribute, reduce_bucket, kept_rows, add_slices}
