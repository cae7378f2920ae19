"""Trace the nodes of messages. Each function takes a node's arguments, as `ir/targets.py` describes them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import is_fused_halo
from spmd_compiler.ir.targets import HaloSlices
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.passes.localize.rank import Rank
from spmd_compiler.passes.localize.windows import buffers_of, make_window
from spmd_compiler.sharding.placements import Layout, held_dtype, local_shape
from spmd_compiler.transport.packing import Packed, pack
from spmd_compiler.transport.transfers import Transfer

Tensor = torch.Tensor


def transfer_of(rank: Rank, message: fx.Node) -> Transfer:
    communication = ir.info(message).communication
    assert communication
    step, value, is_compiled = communication.step, ir.value_of(message), not rank.program.is_one_op
    return Transfer(
        step,
        rank.coordinate,
        rank.program.mesh[step.axis],
        ir.type_of(message).shape,
        communication.memory_order or dim_order(value),
        rank.axis_collective(message, step.axis),
        communication.swaps,
        adds_in_place=is_compiled,
        dtype=held_dtype(value.dtype, step.target),
        is_fused=is_compiled and is_fused_halo(message),
        is_relative=rank.is_relative(step.axis),
    )


def change_placement(rank: Rank, node: fx.Node, x: Tensor, received: Any = None) -> Tensor:
    transfers = [transfer_of(rank, each) for each in ir.halos_from(node)]
    transfer = transfers[0]
    if (result := make_window(rank, node, transfers, received)) is None:
        result = transfer.run(x) if received is None else transfer.finish(x, received)
    expected = rank.shard_info(ir.value_of(node), transfer.step.target)
    rank.check_shapes(node, [result], [expected])
    return result.to(expected.dtype)


def start(rank: Rank, node: fx.Node, tensors: list[Tensor]) -> Packed:
    transfers = [transfer_of(rank, message) for message in ir.served_by(node)]
    return pack([buffers_of(rank, *pair) for pair in zip(ir.operands_of(node), transfers)], transfers[-1].collective)


def wait(rank: Rank, node: fx.Node, started: Packed, index: int) -> Any:
    return transfer_of(rank, ir.served_by(node.all_input_nodes[0])[index]).received(started, index)


def map_slices(rank: Rank, node: fx.Node, op: Callable[..., Tensor], *_: Any, **__: Any) -> HaloSlices:
    sliced = list(filter(ir.is_auxiliary, node.all_input_nodes))

    def apply(slices: tuple[Tensor, ...]) -> Tensor:
        given = dict(zip(sliced, slices))
        args, kwargs = ir.map_arguments(node, lambda x: given[x] if x in given else rank.values[x])
        return op(*args[1:], **kwargs)

    return list(map(apply, zip(*(rank.values[x] for x in sliced))))


def reshape_slices(
    rank: Rank, node: fx.Node, slices: HaloSlices, shape: tuple[int, ...], layout: Layout, dim: int
) -> HaloSlices:
    leading = local_shape(shape, layout, rank.coordinate)[:dim]
    return [x.reshape(*leading, *x.shape[dim:]) for x in slices]


def kept_rows(rank: Rank, node: fx.Node, partial: Tensor) -> Tensor:
    return transfer_of(rank, *ir.served_by(node)).finish(partial, [])


def sent_rows(rank: Rank, node: fx.Node, partial: Tensor) -> HaloSlices:
    return transfer_of(rank, *ir.served_by(node)).exchange.slices_of(partial)


def add_slices(rank: Rank, node: fx.Node, total: Tensor, slices: HaloSlices) -> Tensor:
    return sum(slices, total)
