"""A partitioned program as plain data, for people and tests to read."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from torch import fx

from . import ir
from .fallbacks import Fallback, find_fallbacks
from .memory import peak_bytes
from .placements import SUM
from .routes import step_bytes, wire_itemsize


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    placements: tuple[str, ...]  # one for each mesh axis
    phase: str  # "forward" or "backward"
    module: str
    source: str


@dataclass(frozen=True)
class Collective:
    node: str
    kind: str  # "halo", "all_to_all", "all_gather", "all_reduce", "reduce_scatter" or "broadcast"
    axes: tuple[int, ...]
    bytes: int  # that the busiest rank hands over for other ranks
    phase: str


@dataclass(frozen=True)
class CacheFigures:
    hits: int
    misses: int


@dataclass(frozen=True)
class Plan:
    mesh: tuple[int, ...]
    nodes: tuple[Node, ...]
    collectives: tuple[Collective, ...]
    fallbacks: tuple[Fallback, ...]
    cache: CacheFigures
    peak_bytes_per_rank: int

    def __str__(self) -> str:
        from .report import render_table

        return render_table(self)


def summarize(program: ir.Program) -> Plan:
    graph = program.graph
    return Plan(
        program.mesh,
        tuple(_describe(node) for node in graph.nodes if ir.is_tensor(node) and "layout" in node.meta),
        tuple(filter(None, (_collective(node, program.mesh) for node in graph.nodes))),
        tuple(find_fallbacks(program)),
        CacheFigures(program.cache.hits, program.cache.misses),
        peak_bytes(program),
    )


def _phase(node: fx.Node) -> str:
    return "backward" if ir.is_backward(node) else "forward"


def _describe(node: fx.Node) -> Node:
    """One result of an op with several is shown as that op, with the result's number."""
    maker, op, inputs = node, ir.op_name(node), ir.operands_of(node)
    if node.target is operator.getitem:
        maker, number = node.all_input_nodes[0], node.args[1]
        op, inputs = f"{ir.op_name(maker)}[{number}]", ir.operands_of(maker)
        inputs = [inputs[number]] if maker.target is ir.reduce_bucket else inputs  # type: ignore[index]
    tensor = ir.type_of(node)
    return Node(
        node.name,
        op,
        tuple(operand.name for operand in inputs),
        tensor.shape,
        str(tensor.dtype).removeprefix("torch."),
        tuple(map(str, ir.layout_of(node))),
        _phase(node),
        ir.module_path(maker),
        ir.source_line(maker) if maker.meta.get("stack_trace") else "",
    )


def _collective(node: fx.Node, mesh: tuple[int, ...]) -> Collective | None:
    if node.target is ir.reduce_bucket:
        terms = map(ir.type_of, ir.operands_of(node))
        size = sum(math.prod(term.shape) * wire_itemsize(term, SUM) for term in terms)
        return Collective(node.name, "all_reduce", tuple(range(len(mesh))), size, _phase(node))
    step = ir.step_of(node)
    if not (step and step.kind and step.communicates):
        return None
    return Collective(node.name, step.kind, (step.axis,), step_bytes(ir.type_of(node), step, mesh), _phase(node))
