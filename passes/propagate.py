"""Give every tensor a layout, and every op a sharding strategy.

Layouts flow forward from the pinned values. Requests flow backward: a replicated tensor that a sharded op would only
slice, such as the `expand` in a mean's backward, is requested to be built in shards in the first place.

    before:  g = expand(t)                after:  g = expand(t)       Shard(3)
             y = mul(g, x)                        y = mul(g, x)       Shard(3)

Each tensor gets two layouts: the one that its op produces, and the one that its users see. They differ where a partial
result is reduced at once, and where the tensor is pinned.
"""

import math
from collections.abc import Hashable, Sequence, Set
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.ir.splice import inline
from spmd_compiler.passes.propagate_weights import decide
from spmd_compiler.rules.factors import TensorSpec, is_split
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.rules.strategies import Choice, Query
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_dims, chunk_layout
from spmd_compiler.sharding.placements import (
    REPLICATE,
    SUM,
    Bounds,
    Halo,
    Layout,
    Overlap,
    Partial,
    Placement,
    Shard,
    even_bounds,
    is_coherent,
    replicated,
    split_dims,
    with_placement,
)
from spmd_compiler.torch_private import node_meta, schemas

MAX_SWEEPS = 8  # requests only save work, so stopping early is safe


def propagate(program: ir.Program, sharded_io: bool = False, free_weights: Set[fx.Node] = frozenset()) -> set[fx.Node]:
    """Run the pass, and return the values that are sharded only because a parameter is.

    With `sharded_io`, plan as if every input and output that ends up sharded were a DTensor. Requests also reach the
    `free_weights`, whose layouts then say how their readers want them.
    """
    propagation = _Propagation(program, sharded_io, free_weights)
    propagation.run()
    if sharded_io:
        _shard_inputs_and_outputs(program)
        propagation = _Propagation(program)
        propagation.run()
    return propagation.stored


def _shard_inputs_and_outputs(program: ir.Program) -> None:
    """Give the inputs and outputs the layouts that the graph has found for them, cut as DTensors are."""

    def chunked(node: fx.Node) -> Layout:
        return chunk_layout(ir.type_of(node).shape, chunk_dims(ir.reduced_layout_of(node)), program.mesh)

    for node in program.graph.find_nodes(op="placeholder"):
        if ir.is_tensor(node) and node not in program.weights:
            program.input_layouts[node] = ir.IOLayout(chunked(node))
    for position, value in enumerate(program.outputs):
        if ir.is_tensor(value) and (primal := program.gradients.get(position)) not in program.weights:
            program.output_layouts[position] = program.input_layouts[primal] if primal else ir.IOLayout(chunked(value))
    # An output's gradient arrives as that output leaves, even where no op of the backward would slice it.
    leaving = [(at, x) for at, x in enumerate(program.outputs[: program.forward_outputs]) if ir.is_tensor(x)]
    by_type = {ir.type_of(value): program.output_layouts[at] for at, value in reversed(leaving)}
    for tangent in filter(ir.is_tensor, program.tangents):
        if not split_dims(program.input_layout(tangent)):
            program.input_layouts[tangent] = by_type.get(ir.type_of(tangent), program.input_layouts[tangent])


class _Propagation:
    def __init__(self, program: ir.Program, sharded_io: bool = False, free_weights: Set[fx.Node] = frozenset()) -> None:
        self.program, self.sharded_io, self.free_weights = program, sharded_io, free_weights
        self.stored = set(program.sharded_parameters)  # values that are sharded only because a parameter is
        self.asked: dict[fx.Node, object] = {}
        self.replicated = replicated(len(program.mesh))
        self.queries: dict[fx.Node, Query] = {}
        self.requests = {node: layout for node, layout in program.pins.items() if node.op == "call_function"}
        self.pinned_gradients = _gradients_of(program, list(self.requests))
        self.unpinned: dict[fx.Node, Layout] = {}
        self.refused: set[fx.Node] = set()
        self.operands: dict[tuple[int | None, tuple[int, ...]], fx.Node] = {}  # by their op's sequence number and shape

    def run(self) -> None:
        self._sweep_forward()
        unaided = {node: ir.reduced_layout_of(node) for node in self.program.graph.nodes if ir.is_tensor(node)}
        misfits = set(self._misfits())
        for _ in range(MAX_SWEEPS):
            if not self._sweep_backward():
                break
            self._sweep_forward()
            # A request must never cause a gather that the graph would not have had.
            while self._refuse_requests([node for node in self._misfits() if node not in misfits], unaided):
                self._sweep_forward()

    def _misfits(self) -> list[fx.Node]:
        """Return the ops that have no strategy for their operands' layouts."""
        return [node for node in self.program.graph.nodes if ir.is_op(node) and not ir.choice_of(node).fits]

    def _refuse_requests(self, misfits: list[fx.Node], unaided: dict[fx.Node, Layout]) -> bool:
        """Withdraw the requests that have changed these ops' operands. Return whether there was any."""

        def has_changed(node: fx.Node) -> bool:
            return not ir.is_tensor(node) or ir.reduced_layout_of(node) != unaided.get(node)

        changed = ir.ancestors((source for node in misfits for source in node.all_input_nodes), has_changed)
        self.refused |= changed
        withdrawn = changed & self.requests.keys()
        for node in withdrawn:
            del self.requests[node]
        return bool(withdrawn)

    def _sweep_forward(self) -> None:
        pending = list(reversed(self.program.graph.nodes))
        while pending:
            node = pending.pop()
            if node.op in ("placeholder", "get_attr") and ir.is_tensor(node):
                input_layout, request = self.program.input_layout(node), self.requests.get(node, self.replicated)
                self._place(node, input_layout, request if input_layout == self.replicated else input_layout)
            elif ir.is_op(node):
                choice = self._choose(node)
                if not choice.fits and (added := self._expand(node)) is not None:
                    pending += reversed(added)
                    continue
                if not ir.is_backward(node) and (sequence := node_meta.sequence_number(node)) is not None:
                    for operand in ir.operands_of(node):
                        self.operands.setdefault((sequence, ir.type_of(operand).shape), operand)
                for number, result in ir.results_of(node):
                    self._place(
                        result, choice.layouts[choice.operands + number], choice.reduced[choice.operands + number]
                    )

    def _place(self, node: fx.Node, given: Layout, reduced: Layout) -> None:
        # A partial sum stays partial only for a single user, so that it is reduced once.
        stays_partial = len(node.users) == 1
        layout = tuple(REPLICATE if isinstance(p, Partial) and not (stays_partial and p == SUM) else p for p in reduced)
        self.unpinned[node] = layout
        if pin := self.program.pins.get(node):
            layout = tuple(have if _is_split_alike(have, want) else want for have, want in zip(layout, pin))
        elif (value := self.pinned_gradients.get(node)) and value in self.unpinned:
            # A gradient moves back where its value moved, or the rest of the backward would follow it.
            layout = tuple(p if isinstance(p, Shard) else REPLICATE for p in self.unpinned[value])
        ir.note(node, ir.Placed(given, layout))

    def _choose(self, node: fx.Node) -> Choice:
        query = self.queries.get(node) or _query(node)
        requests = [self.replicated] * (len(query.specs) - query.operands)
        for number, result in ir.results_of(node):
            requests[number] = self.requests.get(result, self.replicated)
        layouts = (*map(ir.reduced_layout_of, ir.operands_of(node)), *requests)
        if ir.info(node).limits.replicated:
            layouts = (self.replicated,) * len(layouts)
        stored = [at for at, x in enumerate(ir.operands_of(node)) if x in self.stored] if self.stored else []
        asked = layouts, stored, (value := self._value_of_gradient(node)) and ir.reduced_layout_of(value)
        if self.asked.get(node) != asked:
            self.asked[node], self.queries[node] = asked, replace(query, layouts=layouts)
            decision, is_stored = decide(node, self.queries[node], stored, self.program.cache)
            if (hinted := self._like_the_forward(node, self.queries[node], decision.choice)) is not None:
                decision, is_stored = decide(node, hinted, stored, self.program.cache)
            ir.note(node, decision)
            for _, result in ir.results_of(node):
                if is_stored:
                    self.stored.add(result)
                else:
                    self.stored.discard(result)
        return ir.choice_of(node)

    def _value_of_gradient(self, node: fx.Node) -> fx.Node | None:
        """Return the operand of the forward whose gradient, or a term of that, an op of the backward computes."""
        if not (ir.is_backward(node) and ir.is_tensor(node)):
            return None
        return self.operands.get((node_meta.sequence_number(node), ir.type_of(node).shape))

    def _like_the_forward(self, node: fx.Node, query: Query, choice: Choice) -> Query | None:
        """Request its value's bounds for a gradient whose rows must move anyway. The rest lines up with those."""
        if not (value := self._value_of_gradient(node)):
            return None
        request = query.layouts[-1]
        for axis, (have, want) in enumerate(zip(choice.reduced[-1], ir.reduced_layout_of(value))):
            moves = any(_differ_in_bounds(old[axis], new[axis]) for old, new in zip(query.layouts[:-1], choice.layouts))
            is_added_up = isinstance(choice.layouts[-1][axis], Overlap)
            if (moves or is_added_up) and request[axis] == REPLICATE and _is_split_alike(have, want) and have != want:
                request = with_placement(request, axis, want)
        is_new = request != query.layouts[-1] and is_coherent(request)
        return replace(query, layouts=(*query.layouts[:-1], request)) if is_new else None

    def _expand(self, node: fx.Node) -> list[fx.Node] | None:
        """Replace an op by simpler ones, if it has an expansion, and return those."""
        function = REGISTRY.expansions.get(node.target)
        pinned = any(result in self.program.pins for _, result in ir.results_of(node))
        if not function or pinned or ir.info(node).limits.opaque:
            return None
        return inline(node, function, REGISTRY.decompositions(eager_random=True))

    def _sweep_backward(self) -> bool:
        """Record what each op would slice from its replicated operands. Return whether there is any new request."""
        before, sizes = dict(self.requests), _weight_sizes(self.program, self.free_weights)
        for position, value in enumerate(self.program.outputs):
            if ir.is_tensor(value) and value not in self.refused:
                if position in self.program.output_layouts:
                    self._request(value, self.program.output_layout(position))
                elif position not in self.program.gradients and value.op == "call_function" and value not in sizes:
                    self._request(value, self._like_the_input(value))
        for node in reversed(self.program.graph.nodes):
            if not ir.is_op(node):
                continue
            choice = self._choose(node)
            for at, (operand, wanted) in enumerate(zip(ir.operands_of(node), choice.layouts)):
                if choice.preferred and not self._is_replicated_anyway(operand):
                    wanted = dict(choice.preferred).get(at, wanted)
                if wanted != ir.reduced_layout_of(operand) and self._is_worth_sharding(operand, node, sizes):
                    self._request(operand, wanted, choice.work)
        return self.requests != before

    def _is_replicated_anyway(self, value: fx.Node) -> bool:
        value = ir.base_of(value)
        can_arrive_sharded = value in self.free_weights if value in self.program.weights else self.sharded_io
        return value.op != "call_function" and not can_arrive_sharded

    def _like_the_input(self, output: fx.Node) -> Layout:
        """Return the input's layout for an output of its rank, such as an image decoded from a small bottleneck."""
        shape = ir.type_of(output).shape
        input_layouts = {node: each.layout for node, each in self.program.input_layouts.items()}
        for source, layout in (input_layouts | self.program.pins).items():
            if source.op != "placeholder":
                continue
            dims = [placement.dim if isinstance(placement, Shard) else NO_DIM for placement in layout]
            if len(ir.type_of(source).shape) == len(shape) and max(dims) > 1 and not ir.info(output).limits.replicated:
                return chunk_layout(shape, dims, self.program.mesh)
        return self.replicated

    def _is_worth_sharding(self, operand: fx.Node, user: fx.Node, weight_sizes: dict[fx.Node, int]) -> bool:
        if operand in self.refused or operand in self.program.pins or ir.info(operand).limits.replicated:
            return False
        shape = ir.type_of(operand).shape
        size = math.prod(shape)
        # Weights are replicated anyway. A vector that is about to be broadcast is small, and may serve several axes.
        grows = any(math.prod(spec.shape) > size for spec in self.queries[user].specs)
        return size > weight_sizes.get(operand, 0) and not (grows and size == max(shape, default=1))

    def _request(self, operand: fx.Node, wanted: Layout, work: Sequence[Bounds | None] = ()) -> None:
        request, is_only_user = self.requests.get(operand, self.replicated), len(operand.users) == 1
        for axis, (have, want) in enumerate(zip(ir.reduced_layout_of(operand), wanted)):
            if isinstance(want, Halo):
                size, bounds = ir.type_of(operand).shape[want.dim], work[axis]
                want = Shard(want.dim, bounds if bounds and bounds[-1] == size else even_bounds(size, len(want.rows)))
            if request[axis] != REPLICATE or not isinstance(want, Shard) or not is_split(want):
                continue
            if have in (REPLICATE, SUM) or (is_only_user and _differ_in_bounds(have, wanted[axis])):
                changed = with_placement(request, axis, want)
                request = changed if is_coherent(changed) else request
        if request != self.replicated:
            self.requests[operand] = request


def _is_split_alike(one: Placement, other: Placement) -> bool:
    return isinstance(one, Shard) and isinstance(other, Shard) and (one.dim, one.repeats) == (other.dim, other.repeats)


def _gradients_of(program: ir.Program, values: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Map each gradient that enters the backward of an op that made one of `values` to that value."""
    makers = {node_meta.sequence_number(value): value for value in values}
    return {
        operand: value
        for node in (program.graph.nodes if values else ())
        if ir.is_backward(node) and (value := makers.get(node_meta.sequence_number(node)))
        for operand in ir.operands_of(node)
        if ir.is_backward(operand) and node_meta.sequence_number(operand) != node_meta.sequence_number(node)
        if ir.type_of(operand).shape == ir.type_of(value).shape
    }


def _differ_in_bounds(one: Placement, other: Placement) -> bool:
    return isinstance(one, Shard) and isinstance(other, Shard) and one.dim == other.dim and one != other


def _weight_sizes(program: ir.Program, free: Set[fx.Node]) -> dict[fx.Node, int]:
    """Map each value that is computed from weights and constants alone to the size of the largest of them."""
    sizes: dict[fx.Node, int] = {}
    for node in program.graph.nodes:
        if node in program.weights or node.op == "get_attr":
            sizes[node] = math.prod(ir.type_of(node).shape) if ir.is_tensor(node) and node not in free else 0
        elif node.op == "call_function" and all(source in sizes for source in node.all_input_nodes):
            sizes[node] = max((sizes[source] for source in node.all_input_nodes), default=0)
    return sizes


def _query(node: fx.Node) -> Query:
    """Build the part of a node's memo key that does not depend on layouts."""
    specs: list[TensorSpec] = []

    def spec(value: Any) -> TensorSpec | None:
        if not isinstance(value, torch.Tensor):
            return None
        specs.append(TensorSpec(len(specs), ir.type_of(value).shape, value.dtype))
        return specs[-1]

    args, kwargs = ir.map_arguments(node, lambda source: spec(ir.value_of(source)))
    operands = tuple(specs)
    results = tuple(map(spec, ir.result_values(node)))
    op = None if ir.info(node).limits.opaque else node.target
    arguments: tuple[tuple[str, Hashable], ...] = ()
    if rule := REGISTRY.rule_for(op):
        bound = schemas.bind(op, args, kwargs)  # type: ignore[arg-type]
        first = next(iter(bound.values()), None)
        bound.setdefault("x", first if isinstance(first, TensorSpec) else None)  # a scalar there stays out of the key
        bound |= {"operands": operands, "out": results[0] if ir.is_tensor(node) else results}
        bound["index_ranges"] = ir.info(node).knowledge.index_ranges
        if isinstance(other := bound.get("other"), int | float | complex):  # all that rules need of a scalar factor
            bound |= {"is_at_most_one": abs(other) <= 1, "is_at_least_one": abs(other) >= 1}
        arguments = tuple((name, _frozen(bound[name])) for name in rule.reads if name in bound)
    return Query(op, arguments, tuple(specs), (), len(operands))


def _frozen(value: Any) -> Hashable:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
