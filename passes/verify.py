"""Reject a partitioned graph that contradicts itself, before any rank runs it.

rejected:  y = convolution(x, w)     x is Shard(3), but the op's choice reads Halo(3)
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from torch import fx

from spmd_compiler import ir
from spmd_compiler.errors import PlanError
from spmd_compiler.sharding.placements import REPLICATE, SUM, Cut, Layout, Shard, describe, is_coherent, with_placement


def verify(program: ir.Program) -> None:
    for node in program.graph.nodes:
        for problem in _problems(node, program):
            raise PlanError(
                f"The plan is inconsistent at {node.name} ({ir.op_name(node)}, from {ir.source_line(node)}): "
                f"{problem}. If you registered a rule for this op, check it; otherwise please report this as a bug."
            )


def _problems(node: fx.Node, program: ir.Program) -> Iterator[str]:
    if ir.is_tensor(node):
        if "layout" not in node.meta:
            yield "it has no layout"
        yield from _layout_problems(ir.type_of(node).shape, ir.layout_of(node), program.mesh)
    operands = ir.operands_of(node)
    if node.op != "output" and not ir.is_backward(node) and any(map(ir.is_backward, operands)):
        yield "it is in the forward, but reads a value of the backward"

    if node.op == "output":
        yield from _mismatches(
            operands, [program.departure(at) for at, x in enumerate(program.outputs) if ir.is_tensor(x)]
        )
    elif node.op in ("placeholder", "get_attr"):
        yield from _mismatches([node] * ir.is_tensor(node), [program.arrival(node)])
    elif step := ir.step_of(node):
        yield from _mismatches([*operands, node], [step.source, step.target])
        if step.kind is None or with_placement(step.source, step.axis, step.after) != step.target:
            yield f"no single collective turns [{describe(step.source)}] into [{describe(step.target)}]"
    elif node.target is ir.reduce_bucket:
        yield from _mismatches(
            operands, [tuple(SUM if ranks > 1 else REPLICATE for ranks in program.mesh)] * len(operands)
        )
    elif ir.is_op(node):
        if "choice" not in node.meta:
            yield "it has no strategy"
        choice = ir.choice_of(node)
        yield from _mismatches(operands, list(choice.layouts))
        for number, result in ir.results_of(node):
            yield from _mismatches([result], [choice.layouts[choice.operands + number]])


def _mismatches(values: list[fx.Node], expected: list[Layout]) -> Iterator[str]:
    for value, layout in zip(values, expected):
        if value.meta.get("layout") != layout:
            yield f"{value.name} lies as {value.meta.get('layout')}, where {layout} is needed"


def _layout_problems(shape: tuple[int, ...], layout: Layout, mesh: tuple[int, ...]) -> Iterator[str]:
    if len(layout) != len(mesh):
        yield f"it has {len(layout)} placements for {len(mesh)} mesh axes"
    for placement, ranks in zip(layout, mesh):
        if not isinstance(placement, Cut):
            continue
        if not 0 <= placement.dim < len(shape):
            yield f"{placement} names no dimension of shape {shape}"
        if (len(placement.sizes) if isinstance(placement, Shard) else len(placement.rows)) != ranks:
            yield f"{placement} is not cut for {ranks} ranks"
        if isinstance(placement, Shard):
            ordered = placement.bounds[0] == 0 and all(a <= b for a, b in pairwise(placement.bounds))
            if not ordered or placement.period * placement.repeats != shape[placement.dim]:
                yield f"bounds {placement.bounds} do not tile dimension {placement.dim} of shape {shape}"
    if not is_coherent(layout):
        yield f"the axes of [{describe(layout)}] collide"
