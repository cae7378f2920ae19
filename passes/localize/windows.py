"""Trace the windows that plain concatenation would copy twice: those on several axes, and those of a `cat`."""

from dataclasses import replace

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.ir.targets import HaloSlices
from spmd_compiler.passes.localize.rank import Rank
from spmd_compiler.sharding.placements import Halo, WideShard, is_half, split_dims
from spmd_compiler.transport.packing import PeerBuffers
from spmd_compiler.transport.transfers import Transfer
from spmd_compiler.transport.windows import Window

Tensor = torch.Tensor


def make_window(rank: Rank, node: fx.Node, transfers: list[Transfer], received: HaloSlices | None) -> Tensor | None:
    """Trace the first of the `transfers` of `ir.halos_from(node)`. Return None if the transfer alone is as good."""
    transfer, source = transfers[0], node.all_input_nodes[0]
    if rank.program.is_one_op or not (isinstance(halo := transfer.step.after, Halo) and rank.values[source].numel()):
        return None
    parts, dim = _parts_of(rank, source)
    if isinstance(transfer.step.before, WideShard) and len(parts) > 1:
        return Window.around(list(map(transfer.run, parts)), dim, transfer.order).tensor
    if not ir.fetches_halo(node):
        return None
    if source in rank.windows and node in ir.halos_from(source):
        window = rank.windows[source]
    else:
        shard, exchanges = rank.values[source], [each.exchange for each in transfers]
        # Before it concatenates a value that is costly to compute, Inductor stores parts of that, in float32.
        is_costly = shard.is_cuda and is_half(shard.dtype) and ir.is_backward(node)
        if not (is_costly or len(parts) > 1 or len(exchanges) > 1) or not all(x.holds(shard) for x in exchanges):
            return None
        window = Window.around(parts, dim, transfers[-1].order, exchanges)
    slices = transfer.fetch(window.tensor) if received is None else received
    rank.windows[node] = window.extended(transfer.exchange, slices, halo.fill)
    return rank.windows[node].tensor


def buffers_of(rank: Rank, value: fx.Node, transfer: Transfer) -> PeerBuffers:
    """Return what a transfer sends of a value. The rows of a `cat` are taken from its operands."""
    (parts, dim), whole = _parts_of(rank, value), transfer.buffers(rank.values[value])
    if len(parts) < 2 or not isinstance(transfer.step.after, Halo):
        return whole
    by_peer = zip(*(transfer.buffers(part).outgoing for part in parts))
    return replace(whole, outgoing=[[torch.cat(slices, dim) for slices in zip(*each)] for each in by_peer])


def _parts_of(rank: Rank, value: fx.Node) -> tuple[list[Tensor], int]:
    """Return the operands and the dimension of a `cat` that need not be stored, or else the value itself."""
    shard = rank.values[value]
    if value.target is torch.ops.aten.cat.default and sum(x.target is not ir.start for x in value.users) == 1:
        dim: int = (value.args[1] if len(value.args) > 1 else 0) % shard.ndim  # type: ignore[operator, assignment]
        if dim not in split_dims(ir.layout_of(value)):
            return [part.to(shard.dtype) for x in ir.operands_of(value) if (part := rank.values[x]).numel()], dim
    return [shard], 0
