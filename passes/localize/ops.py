"""Trace a rank's share of one of the user's ops."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.kernels import wide_gradients
from spmd_compiler.local import complex_scatters, partial_sums, rows, running_totals, storage_types
from spmd_compiler.local.local_op import LocalOp, ShardInfo, identity_of
from spmd_compiler.local.memory_order import dim_order, has_strides_of, in_order
from spmd_compiler.local.single_windows import CONVOLUTIONS, convolve_safely
from spmd_compiler.passes.localize.blocks import BlockRunner
from spmd_compiler.passes.localize.rank import Rank
from spmd_compiler.passes.localize.rings import RingRunner, Share
from spmd_compiler.rules.factors import Lines
from spmd_compiler.rules.registry import REGISTRY, is_random
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Layout,
    Partial,
    WideShard,
    local_view,
    own_shard,
    with_placement,
)
from spmd_compiler.sharding.routes import find_route
from spmd_compiler.torch_private import inductor, schemas
from spmd_compiler.torch_private.schemas import Op
from spmd_compiler.transport.rings import on_whole_lines

aten = torch.ops.aten
Kernel = Callable[..., Any]
FUSED_ATTENTION = torch.ops.spmd.attention.default, torch.ops.spmd.attention_backward.default
_VIEWS_BY_SHAPE = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)


def share_of(rank: Rank, node: fx.Node) -> Share:
    return Share(rank.coordinate, ir.choice_of(node).layouts, ir.choice_of(node).work)


def run_op(
    rank: Rank,
    node: fx.Node,
    args: Any,
    kwargs: Any,
    share: Share | None = None,
    for_some_rows: Callable[[Kernel], Kernel] | None = None,
) -> Any:
    """Trace an op that sends nothing.

    `share` replaces the rank's own during a ring step. `for_some_rows` says that the arguments hold only some of the
    rank's rows, and adapts the op's kernel to them.
    """
    if share is None and _sums_wide_shards(node):
        return _run_with_own_sums(rank, node, args, kwargs)
    op, values, share = node.target, ir.result_values(node), share or share_of(rank, node)

    def shard_of(value: Any, layouts: Iterator[Layout]) -> ShardInfo | None:
        return rank.shard_info(value, next(layouts), share.coordinate) if isinstance(value, torch.Tensor) else None

    layouts = iter(share.layouts[ir.choice_of(node).operands :])
    results = [shard_of(value, layouts) for value in values]
    if share.is_idle:
        identities = [shard and _identity(shard) for shard in results]
        return identities[0] if ir.is_tensor(node) else identities
    widened = [bool(shard and shard.dtype != value.dtype) for value, shard in zip(values, results)]
    kernel = _kernel_of(rank, node, args, kwargs, widened)
    if for_some_rows:
        kernel = for_some_rows(kernel or op)  # type: ignore[arg-type]
    if _is_never_sharded(node) or is_random(op) or not REGISTRY.rule_for(op):
        args, kwargs = ir.map_arguments(node, functools.partial(as_in_one_process, rank))
    if op in REGISTRY.local and (share.spans or op.namespace == "spmd" or op is torch.ops.prims.iota.default):
        layouts = iter(share.layouts)
        operands = schemas.bind(op, *ir.map_arguments(node, lambda x: shard_of(ir.value_of(x), layouts)))
        index_ranges = ir.info(node).knowledge.index_ranges
        result = REGISTRY.local[op](
            LocalOp(op, schemas.bind(op, args, kwargs), operands, results, kernel, index_ranges)
        )
    elif op in _VIEWS_BY_SHAPE:
        result = args[0].reshape(args[1])  # a gathered operand may have other strides
    else:
        result = (kernel or op)(*args, **kwargs)  # type: ignore[operator]
    if (choice := ir.info(node).kernel) and choice.stored and choice.function is op and result.numel():
        result = inductor.materialized(result, torch.empty_like(result).stride())
    if not for_some_rows:
        rank.check_shapes(node, list(result) if isinstance(result, list | tuple) else [result], results)
    if any(widened) or op in REGISTRY.local:  # a Python number in a local implementation may have promoted the type
        return _in_type_of(results[0], result) if ir.is_tensor(node) else list(map(_in_type_of, results, result))
    return result


def _sums_wide_shards(node: fx.Node) -> bool:
    choice = ir.choice_of(node)
    return any(
        SUM in placements[choice.operands :] and any(isinstance(x, WideShard) for x in placements[: choice.operands])
        for placements in zip(*choice.layouts)
    )


def _run_with_own_sums(rank: Rank, node: fx.Node, args: Any, kwargs: Any) -> list[Any]:
    """Trace an op that has wide results beside sums, as a layer norm's backward has. A sum must count each row once."""
    wide = share_of(rank, node)
    layouts = [tuple(own_shard(x) if isinstance(x, WideShard) else x for x in layout) for layout in wide.layouts]
    pairs = zip(wide.layouts, layouts)

    def own_rows(operand: fx.Node) -> Any:
        x = rank.values[operand]
        if ir.is_tensor(operand):
            held, own = next(pairs)
            for step in find_route(ir.type_of(operand), held, own, rank.program.mesh):
                others = with_placement(step.source, step.axis, REPLICATE)
                before, after = (local_view(each, others, rank.coordinate) for each in (step.before, step.after))  # type: ignore[arg-type]
                x = rows.cut(x, before, after, rank.coordinate[step.axis])
        return x

    sums = run_op(rank, node, *ir.map_arguments(node, own_rows), dataclasses.replace(wide, layouts=layouts))
    is_wide = (held != own for held, own in pairs)
    results = run_op(rank, node, args, kwargs, wide)
    return [x if value is None or next(is_wide) else y for value, x, y in zip(ir.result_values(node), results, sums)]


def _kernel_of(rank: Rank, node: fx.Node, args: Any, kwargs: Any, widened: list[bool]) -> Kernel | None:
    """Return the function to call instead of the op, if any. `widened` tells which results are held in float32."""
    op, kernel = node.target, None
    if choice := ir.info(node).kernel:
        kernel = functools.partial(choice.function, activated=choice.activated) if choice.activated else choice.function
    if op in CONVOLUTIONS and args[0].is_cpu and not (choice and choice.activated):  # else it runs as a product
        kernel = functools.partial(convolve_safely, op, kernel)
    if not isinstance(op, Op):
        return kernel
    if any(widened) and op is aten.convolution_backward.default:
        may_round = rank.program.gradient_dtype == args[0].dtype
        widened = [widened[0], *(each and not may_round for each in widened[1:])]
        return wide_gradients.in_float32(kernel or op, widened, bool(choice and choice.channels_last))
    # A GPU's fused attention has no quick float32 kernel, and itself rounds each weight before it sums.
    if any(widened) and not (op in FUSED_ATTENTION and args[0].is_cuda):
        return partial_sums.in_float32(op, kernel)
    if storage_types.lacks_kernel(op, args, kwargs):
        return storage_types.in_wider_type(op, ir.result_values(node)[0].dtype)
    if storage_types.adds_booleans(op, args):
        return storage_types.counting(op)
    if op in complex_scatters.ON_PAIRS and ir.result_values(node)[0].is_complex():
        return complex_scatters.ON_PAIRS[op]
    return kernel


def run_sending_op(rank: Rank, node: fx.Node) -> Any:
    """Trace an op that communicates while it computes: in a ring, or on whole lines."""
    choice, values = ir.choice_of(node), ir.result_values(node)
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    shards = list(map(rank.shard_info, tensors, choice.layouts[choice.operands :]))

    def compute(share: Share | None, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        given = iter(operands)
        args, kwargs = ir.map_arguments(node, lambda x: next(given) if ir.is_tensor(x) else rank.values[x])
        result = run_op(rank, node, args, kwargs, share) if share else node.target(*args, **kwargs)  # type: ignore[operator]
        return [result] if ir.is_tensor(node) else [x for x, value in zip(result, values) if value is not None]

    operands, (axis, how) = [rank.values[x] for x in ir.operands_of(node)], choice.sends[0]
    collective = functools.partial(rank.axis_collective, node)
    if isinstance(how, Lines):
        placements: list[Any] = [layout[axis] for layout in choice.layouts]
        dtypes, index = [x.dtype for x in tensors], rank.coordinate[axis]
        results = on_whole_lines(lambda x: compute(None, [x]), operands[0], placements, dtypes, collective(axis), index)
    else:
        merge = REGISTRY.merges.get(node.target, running_totals.add)
        specs, share = ir.decision_of(node).query.specs, share_of(rank, node)
        if how.blocks:
            results = BlockRunner(specs, compute, merge, collective(axis), share, axis, how).run(operands)
        else:
            results = RingRunner(specs, compute, merge, collective).run(share, operands, choice.sends)  # type: ignore[arg-type]
    rank.check_shapes(node, results, shards)
    typed = map(_in_type_of, shards, results)
    return next(typed) if ir.is_tensor(node) else [None if value is None else next(typed) for value in values]


def as_in_one_process(rank: Rank, node: fx.Node) -> Any:
    """Return a replicated value in the memory order that it has in the single-device program."""
    value = rank.values[node]
    if not ir.is_tensor(node) or _is_never_sharded(node):
        return value
    wanted = ir.value_of(node)
    if has_strides_of(value, wanted) and (ir.is_backward(node) or value.storage_offset() == wanted.storage_offset()):
        return value
    return in_order(value, dim_order(wanted))


def _in_type_of(shard: ShardInfo | None, x: Any) -> Any:
    return x.to(shard.dtype) if shard and x is not None else x


def _identity(shard: ShardInfo) -> torch.Tensor:
    """Return what a rank with no share of an op's work contributes: the identity of the pending reduction."""
    op = next((placement.op for placement in shard.layout if isinstance(placement, Partial)), "sum")
    return torch.full(shard.shape, identity_of(op, shard.dtype), dtype=shard.dtype, device=shard.device)


def _is_never_sharded(node: fx.Node) -> bool:
    return ir.info(node).limits.replicated or ir.info(node).limits.opaque
