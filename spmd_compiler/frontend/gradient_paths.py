"""Finds the paths that gradients take inside a Dynamo graph, between the tensors that enter and leave it.

    def forward(x):                   stages:  f:      from x and body's weights
        f = body(x).relu_()                    score:  from f and head's weights
        return f, head(f), aux(x)              aux:    from x and aux's weights

Autograd's own graph of a run on fakes gives them, so `detach`, `no_grad`, views and in-place ops need no special case.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spmd_compiler.frontend.aliasing import FunctionalGraph
from spmd_compiler.torch_private import dynamo
from spmd_compiler.torch_private.autograd_engine import Edge, accumulating_edge, edge_of, replay_view


@dataclass(frozen=True, eq=False)
class Stage:
    """A tensor that leaves a graph with a gradient, and the ops that lead to it from other such tensors and inputs."""

    node: fx.Node  # of the functional graph
    last: int  # the position of the node after which it has its final history, as the last op that writes it
    result: int | None  # its position among the functional graph's results, or None for a view that is replayed
    inputs: frozenset[int]  # the positions of those that it derives from directly
    parents: tuple["Stage", ...]  # the stages that it derives from directly
    ancestors: frozenset["Stage"]
    all_inputs: frozenset[int]  # also those of its ancestors
    reads: frozenset[int]  # the inputs that its value depends on, with or without a gradient


def may_have_stages(module: fx.GraphModule, always: bool = False) -> bool:
    """Return False for a Dynamo graph that has no gradient, or one result whose gradient reaches all its inputs."""
    inputs = [x for x in map(dynamo.traced_value, module.graph.find_nodes(op="placeholder")) if torch.is_tensor(x)]
    outputs = map(dynamo.traced_value, module.graph.output_node().all_input_nodes)
    ends = [x for x in (*outputs, *filter(dynamo.was_written, inputs)) if torch.is_tensor(x) and not x.is_leaf]
    if len(ends) != 1 or always:
        return bool(ends)
    starts = {accumulating_edge(x) for x in inputs if x.requires_grad}
    return len(_sources(edge_of(ends[0]), starts)) < len(starts)


def find_stages(functional: FunctionalGraph, examples: Sequence[Any], always: bool = False) -> list[Stage]:
    """List a graph's stages, each after its parents. Unless `always`, list none if one node describes the graph."""
    values = {node: dynamo.traced_value(node) for node in functional.leaving}
    nodes = [node for node, x in values.items() if isinstance(x, torch.Tensor) and not x.is_leaf]
    with dynamo.fresh_fake_inputs(functional.module, examples) as leaves:
        starts = {accumulating_edge(x): at for at, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad}
        run = _Recording(functional, nodes)
        run.run(*(x.clone() if at in functional.returned else x for at, x in enumerate(leaves)))
    stages: list[Stage] = []
    by_edge: dict[Edge, Stage] = {}
    for node in sorted(run.edges, key=run.last.__getitem__):
        edge, result = run.edges[node], functional.result_positions.get(node)
        if edge in by_edge and result is None:  # another name for the same tensor
            continue
        sources = [edge] if edge in by_edge else _sources(edge, starts.keys() | by_edge.keys())
        parents = tuple(by_edge[each] for each in sources if each in by_edge)
        inputs = frozenset(starts[each] for each in sources if each in starts)
        ancestors = frozenset(parents).union(*(each.ancestors for each in parents))
        all_inputs = inputs.union(*(each.all_inputs for each in parents))
        by_edge[edge] = Stage(
            node, run.last[node], result, inputs, parents, ancestors, all_inputs, all_inputs | _read_by(node)
        )
        stages.append(by_edge[edge])
    results = [each for each in stages if each.result is not None]
    is_one_node = len(results) == 1 and not results[0].parents and len(results[0].inputs) == len(starts)
    return [] if (is_one_node and not always) or not results else stages


def _read_by(node: fx.Node) -> set[int]:
    """Return the positions of the inputs that lead to a node."""
    needed = {node}
    for each in reversed(node.graph.nodes):
        if each in needed:
            needed.update(each.all_input_nodes)
    return {at for at, each in enumerate(node.graph.find_nodes(op="placeholder")) if each in needed}


def _sources(edge: Edge, ends: set[Edge]) -> list[Edge]:
    """List the first of `ends` on each path that a gradient takes from `edge`."""
    found: dict[Edge, None] = {}
    pending, seen = list(edge[0].next_functions), {edge[0], None}
    while pending:
        node, _ = edge = pending.pop()
        if edge in ends:
            found[edge] = None
        elif node not in seen:
            seen.add(node)
            pending += node.next_functions
    return list(found)


class _Steps(fx.Interpreter):
    """Runs a functional graph as Python, and calls `after` with each node's position once that node has run."""

    def __init__(self, functional: FunctionalGraph) -> None:
        super().__init__(functional.as_python)
        self.extra_traceback = False
        self._positions = {node: at for at, node in enumerate(self.graph.nodes)}
        self.own = dict(zip(functional.module.graph.nodes, self.graph.nodes))  # `as_python` may be a copy

    def keep(self, nodes: Sequence[fx.Node]) -> None:
        kept = {self.own[node] for node in nodes}
        self.user_to_last_uses = {user: set(used) - kept for user, used in self.user_to_last_uses.items()}  # type: ignore[misc]

    def run(self, *args: Any) -> Any:  # type: ignore[override]
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return super().run(*args)

    def run_node(self, node: fx.Node) -> Any:
        self.env[node] = super().run_node(node)
        self.after(self._positions[node])
        return self.env[node]

    def after(self, position: int) -> None:
        raise NotImplementedError


class _Recording(_Steps):
    """Notes the final autograd edge of each of `nodes`, and when it got that."""

    def __init__(self, functional: FunctionalGraph, nodes: Sequence[fx.Node]) -> None:
        super().__init__(functional)
        self.keep(nodes)
        self.nodes = sorted(nodes)  # in the graph's order, so a base comes before its views
        self.edges: dict[fx.Node, Edge] = {}
        self.last: dict[fx.Node, int] = {}

    def after(self, position: int) -> None:
        for node in self.nodes:
            if (x := self.env.get(self.own[node])) is not None and x.grad_fn and edge_of(x) != self.edges.get(node):
                self.edges[node], self.last[node] = edge_of(x), position


class StagedRun(_Steps):
    """Runs a functional graph as Python, and replaces each stage's tensor by what `cut` returns for it."""

    def __init__(
        self, functional: FunctionalGraph, stages: Sequence[Stage], cut: Callable[[Stage, torch.Tensor], torch.Tensor]
    ) -> None:
        super().__init__(functional)
        self.keep([stage.node for stage in stages])
        self.stages, self.cut = stages, cut

    def after(self, position: int) -> None:
        for stage in (each for each in self.stages if each.last == position):
            old = self.env[self.own[stage.node]]
            with torch.enable_grad():
                new = self.cut(stage, old)
                for node, x in self.env.items():
                    if isinstance(x, torch.Tensor):
                        self.env[node] = new if x is old else replay_view(x, old, new)
