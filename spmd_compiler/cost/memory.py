"""A rank's live memory over a step, predicted from what Inductor stores, fuses and reuses."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.cost.timing import local_bytes
from spmd_compiler.sharding.routes import step_bytes


@dataclass(eq=False)
class _Run:
    """One evaluation of a node. A node that the backward repeats has two."""

    node: fx.Node
    kind: Kind
    inputs: list[_Run]
    position: int
    epoch: int  # Inductor fuses only between two library calls
    stored: bool = False
    buffers: set[_Run] = field(default_factory=set)  # the stored values that reading this one reads
    last_use: int = 0

    @property
    def base(self) -> _Run:
        return self.inputs[0].base if self.kind is Kind.VIEW and self.inputs else self


def stored_bytes(node: fx.Node) -> int:
    return local_bytes(ir.type_of(node), ir.layout_of(node)) if ir.info(node).placed else 0


def _workspace(node: fx.Node) -> int:
    kernel = ir.info(node).kernel
    return kernel.workspace_bytes if kernel else 0


def trained_bytes(program: ir.Program) -> int:
    """Of the weights that get a gradient."""
    return sum(ir.type_of(node).nbytes for node in program.weights & {*program.gradients.values()})


def timeline(program: ir.Program) -> list[tuple[fx.Node, int]]:
    """The bytes that are live at each node, in the order of execution. Weights, inputs and gradients count."""

    def scratch(node: fx.Node) -> int:
        if node.target is ir.reduce_bucket:  # the terms are copied into it
            return sum(map(stored_bytes, node.all_input_nodes))
        step = ir.step_of(node)
        if not (step and step.communicates):
            return _workspace(node)
        sent = step_bytes(ir.type_of(node), step, program.mesh)
        return sent if step.kind == "all_reduce" else 2 * sent

    return _timeline(program, _schedule(program, kind_of), stored_bytes, scratch)


def peak_bytes(program: ir.Program) -> int:
    return max((live for _, live in timeline(program)), default=0)


def one_device_peak_bytes(program: ir.Program) -> int:
    return max((live for _, live in one_device_timeline(program)), default=0)


def whole_bytes(node: fx.Node) -> int:
    return ir.type_of(node).nbytes if ir.is_tensor(node) else 0


def one_device_timeline(program: ir.Program) -> list[tuple[fx.Node, int]]:
    """For the same program, whole."""

    def kind(node: fx.Node) -> Kind:
        return Kind.VIEW if ir.step_of(node) else kind_of(node)

    def scratch(node: fx.Node) -> int:
        if not _workspace(node):
            return 0
        operand = ir.operands_of(node)[0]
        return _workspace(node) * whole_bytes(operand) // max(stored_bytes(operand), 1)

    return _timeline(program, _schedule(program, kind), whole_bytes, scratch)


def _schedule(program: ir.Program, kind: Callable[[fx.Node], Kind]) -> dict[tuple[fx.Node, bool], _Run]:
    """The runs in order, by node and by whether they are in the backward."""
    runs: dict[tuple[fx.Node, bool], _Run] = {}
    epoch = 0

    def key(node: fx.Node, backward: bool) -> tuple[fx.Node, bool]:
        return node, ir.is_backward(node) or (backward and ir.info(node).recomputed)

    def run(root: fx.Node, backward: bool) -> None:
        nonlocal epoch
        pending = [root]
        while pending:
            node = pending[-1]
            sources = [key(source, backward) for source in node.all_input_nodes]
            if missing := [source for source, phase in sources if (source, phase) not in runs]:
                pending += reversed(missing)
            elif key(pending.pop(), backward) not in runs:
                step = ir.step_of(node)
                is_call = kind(node) in (Kind.KERNEL, Kind.MESSAGE) or bool(step and step.communicates)
                epoch += is_call and kind(node) is not Kind.VIEW
                runs[key(node, backward)] = _Run(node, kind(node), [runs[each] for each in sources], len(runs), epoch)
                # An op's results exist as soon as it has run.
                pending += [
                    user
                    for user in node.users
                    if user.target is operator.getitem and key(user, backward)[1] == backward
                ]

    nodes = [node for node in program.graph.nodes if node.op != "output"]
    for backward in (False, True):
        for node in nodes:
            if ir.is_backward(node) == backward:
                run(node, backward)
        epoch += 1
    return runs


def _timeline(
    program: ir.Program,
    schedule: dict[tuple[fx.Node, bool], _Run],
    size: Callable[[fx.Node], int],
    scratch: Callable[[fx.Node], int],
) -> list[tuple[fx.Node, int]]:
    runs = list(schedule.values())
    results = [schedule[node, ir.is_backward(node)] for node in program.graph.output_node().all_input_nodes]
    _mark_stored(runs, results, size)
    for run in runs:
        read = set().union(*(source.buffers for source in run.inputs))
        is_done = run.node.target is ir.reduce_bucket
        run.buffers, run.last_use = {run} if run.stored else set() if is_done else read, run.position
        if run.stored or run.kind in (Kind.KERNEL, Kind.MESSAGE):
            for buffer in read:
                buffer.last_use = run.position
    for run in (*(run for run in runs if run.kind is Kind.GIVEN), *(result.base for result in results)):
        run.last_use = len(runs)

    dying: dict[int, list[int]] = {}
    for run in runs:
        if run.stored:
            dying.setdefault(run.last_use, []).append(size(run.node))
    live = 0
    points: list[tuple[fx.Node, int]] = []
    turn = next((run for run in runs if ir.is_backward(run.node) and run.kind is not Kind.GIVEN), None)
    for run in runs:
        if run is turn and points:  # what waits for the backward, without the last op's workspace
            points.append((points[-1][0], live))
        born, dead = size(run.node) * run.stored, dying.get(run.position, [])
        # A pointwise result overwrites an operand that is no longer needed.
        in_place = born in dead and run.kind is Kind.FUSED and not ir.step_of(run.node)
        live += born
        if run.kind is not Kind.GIVEN:
            maker = run.node.all_input_nodes[0] if run.node.target is operator.getitem else run.node
            extra = scratch(maker if run.kind is Kind.KERNEL else run.node)
            points.append((run.node, live - born * in_place + extra))
        live -= sum(dead)
    return points


def _mark_stored(runs: list[_Run], results: list[_Run], size: Callable[[fx.Node], int]) -> None:
    for run in runs:
        run.stored = run.kind not in (Kind.VIEW, Kind.FUSED) and ir.is_tensor(run.node)
        for source in (source.base for source in run.inputs if run.kind is not Kind.VIEW):
            # A broadcast of smaller values is cheaper to compute again than to store.
            is_large = any(size(each.base.node) * 2 >= size(source.node) for each in source.inputs)
            is_large |= source.node.target is operator.getitem
            needed = run.kind in (Kind.KERNEL, Kind.MESSAGE) or (run.epoch > source.epoch and is_large)
            source.stored |= needed and ir.is_tensor(source.node)
    for result in results:
        result.base.stored = True
