"""Find the large tensors that stay unsharded, and say why. No fallback need be involved."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import memory
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.rules.factors import is_split
from spmd_compiler.sharding.placements import Partial, Shard

LISTED_SHARE = 0.1  # of a rank's peak
MAX_FAIR_SHARES, MAX_EXCESS = 2, 64 << 20  # a peak beyond both is warned of
LARGE_ACTIVATION = 1 << 20  # bytes
EDGE = "the graph's edge"
MAX_NAMED = 3  # in a warning


@dataclass(frozen=True)
class Whole:
    node: str
    shape: tuple[int, ...]
    bytes: int
    source: str
    reason: str

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} ({format_size(self.bytes)}) at {self.source}: {self.reason}"


def find_whole(program: ir.Program, peak: int) -> list[Whole]:
    """Return the tensors that a rank holds in full and that matter beside its `peak`, the largest first."""
    if math.prod(program.mesh) == 1:
        return []
    found = [
        Whole(node.name, ir.type_of(node).shape, size, _source(node), _reason(program, node))
        for node in memory.stored_values(program)
        if (size := memory.stored_bytes(node)) >= max(LISTED_SHARE * peak, 1) and size >= memory.global_bytes(node)
    ]
    return sorted(found, key=lambda each: -each.bytes)


def warning_for(program: ir.Program) -> str:
    """Return a warning if a rank needs far more than its share of one device's peak, and else an empty string."""
    ranks = math.prod(program.mesh)
    if ranks == 1 or (peak := memory.peak_bytes(program)) <= MAX_EXCESS:
        return ""
    fair = memory.peak_bytes(program, on_one_device=True) / ranks
    if peak <= MAX_FAIR_SHARES * fair or peak - fair <= MAX_EXCESS:
        return ""
    lines = distinct(find_whole(program, peak))[:MAX_NAMED]
    weights = sum(memory.stored_bytes(x) for x in program.weights if x not in program.input_layouts)
    if weights >= LISTED_SHARE * peak:
        lines.append(f"The plain weights, {format_size(weights)} in all. spmd_compiler.shard_weights divides them.")
    start = (
        f"A rank is predicted to peak at {format_size(peak)}, where its fair share among {ranks:,} ranks is "
        f"{format_size(fair)}. "
    )
    return start + "\n  ".join(["These stay whole:", *lines]) if lines else start + "spmd-dump-graph shows where."


def has_undivided_activation(program: ir.Program) -> bool:
    """Tell whether the forward sums or gathers one of its largest tensors, which more ranks would not shrink."""
    forward = [node for node in program.graph.nodes if ir.is_tensor(node) and not ir.is_backward(node)]
    largest = max((memory.global_bytes(node) for node in forward if ir.is_op(node)), default=0)
    return largest >= LARGE_ACTIVATION and any(
        step.kind in ("all_gather", "all_reduce", "reduce_scatter") and _reader(node) != EDGE
        for node in forward
        if (step := ir.step_of(node)) and not ir.gathers_weight(node) and 4 * memory.global_bytes(node) >= largest
    )


def distinct(tensors: Sequence[Whole]) -> list[str]:
    return list(dict.fromkeys(map(str, tensors)))


def _source(node: fx.Node) -> str:
    """Return the node's line. An input has none of its own, and so gets that of its first reader."""
    pending = [node, *node.all_input_nodes[:1]]
    for each in pending:
        if each.op == "call_function" and ":" in (line := ir.source_line(each)):
            return line
        pending += [user for user in each.users if user not in pending][:2] if len(pending) < 16 else []
    return ir.source_line(node)


def _reason(program: ir.Program, node: fx.Node) -> str:
    name, step = program.input_names.get(node.name), ir.step_of(node)
    if node in program.constant_indices:
        return f"{name!r} is a table, whose contents every rank reads."
    if node in program.weights:
        return f"{name!r} is a plain weight or buffer. spmd_compiler.shard_weights can divide it."
    if node.op == "placeholder":
        what = "the gradient of a plain output" if node in program.tangents else f"{name!r} is a plain input"
        return f"{what}. Pass DTensors to spmd_compiler.compile."
    if ir.gathers_weight(node):
        return "a sharded weight is gathered for this op, and then freed."
    if node in program.outputs:
        if (primal := program.gradients.get(program.outputs.index(node))) in program.weights:
            return f"the gradient of the plain weight {program.input_names.get(primal.name)!r}."  # type: ignore[union-attr]
        return f"{'the gradient of a plain input' if primal else 'an output'} leaves the graph whole."
    if any(isinstance(placement, Partial) for placement in ir.layout_of(node)):
        return "each rank holds a full-sized term of a sum over the split dimension."
    if step and isinstance(step.before, Partial):
        return "it is a sum over the split dimension, and no later op wants it in shards."
    if step and isinstance(step.before, Shard):
        if (source := node.all_input_nodes[0]) in program.pins and source is not program.main:
            return "the cost model gathers it here." if ir.info(source).limits.movable else "it is pinned so."
        return f"{_reader(node)} needs all of it."
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if ir.is_op(maker) and ir.choice_of(maker).gathered:
        return f"{ir.op_name(maker)} falls back."
    if any(map(is_split, ir.layout_of(node))):
        return "one rank's part or halo spans the whole dimension."
    return "nothing that it is computed from is split. spmd_compiler.pin can split it."


def _reader(node: fx.Node) -> str:
    while node.users and not ir.is_op(node):
        node = next(iter(node.users))
    return ir.op_name(node) if ir.is_op(node) else EDGE
