"""Reject a partitioned graph that contradicts itself, before any rank runs it.

rejected:  y = convolution(x, w)     x is Shard(3), but the op's choice reads Halo(3)
"""

from collections.abc import Iterator
from itertools import pairwise

from torch import fx

from spmd_compiler import ir
from spmd_compiler.errors import PlanError
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Layout,
    RowPlacement,
    Shard,
    describe,
    is_coherent,
    with_placement,
)


def verify(program: ir.Program) -> None:
    for node in program.graph.nodes:
        for problem in _problems(node, program):
            raise PlanError(
                f"The plan is inconsistent at {node.name} ({ir.op_name(node)}, from {ir.source_line(node)}): "
                f"{problem}. If you registered a rule for this op, check it; otherwise please report this as a bug."
            )


def _problems(node: fx.Node, program: ir.Program) -> Iterator[str]:
    yield from _record_problems(node)
    if ir.is_tensor(node):
        yield from _layout_problems(ir.type_of(node).shape, ir.layout_of(node), program.mesh)
    operands = ir.operands_of(node)
    if node.op != "output" and not ir.is_backward(node) and any(map(ir.is_backward, node.all_input_nodes)):
        yield "it is in the forward, but reads a value of the backward"
    if any(source > node for source in node.all_input_nodes):
        yield "it reads a value that is computed later"

    if node.op == "output":
        yield from _mismatches(
            operands, [program.output_layout(at) for at, x in enumerate(program.outputs) if ir.is_tensor(x)]
        )
    elif node.op in ("placeholder", "get_attr"):
        if ir.is_tensor(node):
            yield from _mismatches([node], [program.input_layout(node)])
    elif step := ir.step_of(node):
        yield from _mismatches([*operands, node], [step.source, step.target])
        if step.kind is None or with_placement(step.source, step.axis, step.after) != step.target:
            yield f"no single collective turns [{describe(step.source)}] into [{describe(step.target)}]"
    elif node.target is ir.reduce_bucket:
        yield from _mismatches(
            operands, [tuple(SUM if ranks > 1 else REPLICATE for ranks in program.mesh)] * len(operands)
        )
    elif ir.is_op(node):
        choice = ir.choice_of(node)
        yield from _mismatches(operands, list(choice.layouts))
        for number, result in ir.results_of(node):
            yield from _mismatches([result], [choice.layouts[choice.operands + number]])


def _record_problems(node: fx.Node) -> Iterator[str]:
    """Check that the node has the records of its kind, and no others."""
    info, is_op = ir.info(node), ir.is_op(node)
    expected = {
        "layout": (info.placed, ir.is_tensor(node)),
        "strategy": (info.decision, is_op),
        "step": (info.communication, node.target in (ir.halo_exchange, ir.redistribute)),
        "list of messages": (info.serves, node.target in (ir.start, ir.kept_rows, ir.sent_rows)),
        "kernel": (info.kernel, is_op and info.kernel),
    }
    for name, (record, is_needed) in expected.items():
        if bool(record) != bool(is_needed):
            yield f"it has no {name}" if is_needed else f"it has a {name}, which such a node cannot have"
    if info.recomputed and info.origin.backward:
        yield "it is in the backward, but marked as recomputed there"


def _mismatches(values: list[fx.Node], expected: list[Layout]) -> Iterator[str]:
    for value, layout in zip(values, expected):
        if (placed := ir.info(value).placed) is None or placed.produced != layout:
            yield f"{value.name} has the layout {placed and placed.produced}, where {layout} is needed"


def _layout_problems(shape: tuple[int, ...], layout: Layout, mesh: tuple[int, ...]) -> Iterator[str]:
    if len(layout) != len(mesh):
        yield f"it has {len(layout)} placements for {len(mesh)} mesh axes"
    for placement, ranks in zip(layout, mesh):
        if not isinstance(placement, RowPlacement):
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
