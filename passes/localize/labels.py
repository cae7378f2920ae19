"""Label a rank's collectives for the profiler, with the words that `explain` has for their messages."""

import dataclasses
import operator

from torch import fx

from spmd_compiler import ir
from spmd_compiler.rules.factors import Lines
from spmd_compiler.transport import collectives


def label_of(source: fx.Node) -> ir.Label:
    """Describe what a node of the program sends."""
    if source.target is operator.getitem:  # the last step of a bucket's sum is traced where the sum is read
        source = source.all_input_nodes[0]
    if source.target is ir.reduce_bucket:
        number = source.graph.find_nodes(op="call_function", target=ir.reduce_bucket).index(source) + 1
        return ir.Label(((f"all_reduce of gradient bucket {number}", "", ""),))
    *others, leader = ir.payload_of(source) or [source]
    return ir.Label(tuple((_kind(each), ir.module_path(each), ir.line_of(each)) for each in (leader, *others)))


def _kind(node: fx.Node) -> str:
    if step := ir.step_of(node):
        return str(step.kind)
    return "all_to_all" if isinstance(ir.choice_of(node).sends[0][1], Lines) else "ring"


def number_labels(graph: fx.Graph, has_backward: bool) -> tuple[list[ir.Members], list[ir.Members]]:
    """Number the collectives of the forward, and those of the backward. Return what each sends, in that order.

    The chain of collectives fixes this order, so code that Inductor has cached for an equal graph has the same numbers.
    """
    phases: tuple[list[ir.Members], list[ir.Members]] = [], []
    for node in graph.nodes:
        if node.target in collectives.COLLECTIVES and (label := ir.info(node).label):
            phase = phases[has_backward and ir.is_backward(node)]
            ir.note(node, dataclasses.replace(label, number=len(phase)))
            phase.append(label.members)
    return phases
