"""Trace the sum of a bucket of gradients. If the ranks' nodes are known, it sums within each node first:

part = reduce_scatter(flat, in the node)
part = all_reduce(part, across nodes)          each rank sends only its part over the network
...                                            the rest of the backward
flat = all_gather(part, in the node)
"""

from collections.abc import Callable, Sequence

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.local import rows
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.passes.localize.rank import Rank
from spmd_compiler.transport import collectives
from spmd_compiler.transport.transfers import reduce_flat


class BucketSum:
    """Starts the sum. Indexing it traces the unpacking of one total, in the place of the program's `getitem`."""

    def __init__(self, rank: Rank, node: fx.Node, partials: Sequence[torch.Tensor]) -> None:
        self.rank, self.node, self.partials = rank, node, partials
        self.dtype = rank.program.narrow_sum_type(node)
        self.orders = [dim_order(total) for total in ir.value_of(node)]
        packed = [rows.pack([x], order, x).to(self.dtype or x.dtype) for x, order in zip(partials, self.orders)]
        flat = rows.join(packed, packed[0].new_empty(0), 0)
        self.scattered_in = nodes = rank.comm_config.nodes if flat.numel() else None
        if nodes:
            flat = rows.join([flat, -flat.numel() % nodes.size], flat.new_empty(0), 0)
            flat = self._sum(nodes.within, collectives.reduce_scatter, flat, nodes.size)
        for group in [nodes.across] if nodes else rank.comm_config.gradient_groups(rank.program.mesh, flat.device):
            flat = self._sum(group, collectives.all_reduce, flat)
        self.flat = flat

    def _sum(self, group: str, op: Callable[..., torch.Tensor], x: torch.Tensor, *args: object) -> torch.Tensor:
        collective = self.rank.collective(self.node, group)
        return collective(op, x, "sum", *args) if self.dtype else reduce_flat(collective, op, x, "sum", *args)

    def __getitem__(self, index: int) -> torch.Tensor:
        if nodes := self.scattered_in:
            self.flat = self.rank.collective(self.node, nodes.within)(collectives.all_gather, self.flat, nodes.size)
            self.scattered_in = None
        start, partial = sum(x.numel() for x in self.partials[:index]), self.partials[index]
        (total,) = rows.unpack(self.flat.narrow(0, start, partial.numel()), [partial.shape], self.orders[index])
        return total.to(ir.value_of(self.node)[index].dtype)
