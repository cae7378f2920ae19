"""The state of the rank that is being traced: its values, and its chain of collectives.

Each phase's collectives form a chain that ends in one of its outputs. Inductor's passes run on each rank alone, and
the chain keeps them from dropping, moving or repeating a collective that the other ranks wait for.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.errors import PlanError
from spmd_compiler.local.local_op import ShardInfo
from spmd_compiler.sharding.placements import Layout, held_dtype
from spmd_compiler.transport.comm_config import CommConfig
from spmd_compiler.transport.packing import Collective, by_distance
from spmd_compiler.transport.transfers import in_sendable_type
from spmd_compiler.transport.windows import Window


@dataclass
class Rank:
    program: ir.Program
    coordinate: tuple[int, ...]
    comm_config: CommConfig
    values: dict[fx.Node, Any] = field(default_factory=dict)  # by the program's node
    windows: dict[fx.Node, Window] = field(default_factory=dict)  # of the halos that are fetched in place
    chain_ends: dict[bool, torch.Tensor] = field(default_factory=dict)  # by whether in the backward

    def collective(self, node: fx.Node, group: str) -> Collective:
        """Return a function that traces a collective of `node` on a process group, as the next in the chain."""
        backward = ir.is_backward(node)

        def run(op: Callable[..., torch.Tensor], x: torch.Tensor, *args: Any) -> torch.Tensor:
            if (narrow := self.program.narrow_sum_type(node)) and x.dtype != narrow:
                return run(op, x.to(narrow), *args).to(x.dtype)
            if self.comm_config.staging and x.device.type != self.comm_config.staging.type:
                return run(op, x.contiguous().to(self.comm_config.staging), *args).to(x.device)
            # Reading a tangent is what holds a collective in the backward.
            start = [self.values[tangent] for tangent in self.program.tangents[:1] if backward]
            after = [self.chain_ends[backward]] if backward in self.chain_ends else start
            self.chain_ends[backward] = op(x.contiguous(), *args, group, after)
            return self.chain_ends[backward]

        return functools.partial(in_sendable_type, run)

    def axis_collective(self, node: fx.Node, axis: int) -> Collective:
        collective = self.collective(node, self.comm_config.groups[axis,])
        return (
            functools.partial(by_distance, collective, self.coordinate[axis]) if self.is_relative(axis) else collective
        )

    def is_relative(self, axis: int) -> bool:
        return self.comm_config.relative and 0 < self.coordinate[axis] < self.program.mesh[axis] - 1

    def shard_info(self, value: Any, layout: Layout, coordinate: tuple[int, ...] = ()) -> ShardInfo:
        """Describe this rank's shard of a global value, or the shard of the rank at `coordinate`."""
        dtype = held_dtype(value.dtype, layout)
        return ShardInfo(ir.type_of(value).shape, dtype, value.device, layout, coordinate or self.coordinate)

    def check_shapes(self, node: fx.Node, results: list[Any], expected: list[Any]) -> None:
        for result, shard in zip(results, expected):
            if shard and result is not None and tuple(result.shape) != shard.shape:
                raise PlanError(
                    f"{ir.op_name(node)} at {ir.source_line(node)} gives shape {tuple(result.shape)} on the "
                    f"rank at {self.coordinate}, where its rule promises {shard.shape}."
                )
