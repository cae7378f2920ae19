"""The part of `localize` that sums a bucket of gradients. Where the wiring knows the nodes, it sums within each first.

part = reduce_scatter(flat, in the node)
part = all_reduce(part, across nodes)          each rank sends only its part over the network
...                                            the rest of the backward
flat = all_gather(part, in the node)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from spmd_compiler.local import rows
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.transport import collectives
from spmd_compiler.transport.trades import Collective
from spmd_compiler.transport.transfers import reduce_flat
from spmd_compiler.transport.wiring import Nodes, Wiring


def reduce_bucket(
    parts: Sequence[torch.Tensor],
    wholes: Sequence[torch.Tensor],
    mesh: tuple[int, ...],
    wiring: Wiring,
    collective: Callable[[str], Collective],
    dtype: torch.dtype | None,
) -> Callable[[int], torch.Tensor]:
    """Start the sum, in `dtype` if there is one. The result gives each total, in the form of its one of `wholes`."""
    orders = [dim_order(whole) for whole in wholes]
    packed = [rows.pack([term], order, term).to(dtype or term.dtype) for term, order in zip(parts, orders)]
    flat, count = rows.join(packed, packed[0].new_empty(0), 0), sum(term.numel() for term in parts)
    nodes = wiring.nodes if count else None

    def add(group: str, op: Callable[..., torch.Tensor], x: torch.Tensor, *args: object) -> torch.Tensor:
        return collective(group)(op, x, "sum", *args) if dtype else reduce_flat(collective(group), op, x, "sum", *args)

    if nodes:
        flat = rows.join([flat, -count % nodes.size], flat.new_empty(0), 0)
        flat = add(nodes.within, collectives.reduce_scatter, flat, nodes.size)
    for group in [nodes.across] if nodes else wiring.gradient_groups(mesh, flat.device):
        flat = add(group, collectives.all_reduce, flat)

    @functools.cache
    def gathered(nodes: Nodes) -> torch.Tensor:
        return collective(nodes.within)(collectives.all_gather, flat, nodes.size)

    def unpack(index: int) -> torch.Tensor:
        start, totals = sum(term.numel() for term in parts[:index]), gathered(nodes) if nodes else flat
        (total,) = rows.unpack(totals.narrow(0, start, parts[index].numel()), [parts[index].shape], orders[index])
        return total.to(wholes[index].dtype)

    return unpack
