"""Choose what the backward computes again, so that the forward need not keep it. Only weights are sent again.

    before:  h = convolution(x, w)      kept          after:  h = convolution(x, w)      kept
             g = gelu(h)                kept                  g = gelu(h)                repeated
             y = convolution(g, v)                            y = convolution(g, v)

The pass only marks nodes. `localize` turns the marks into tags, which Inductor's partitioner obeys.

A level is a library call with the cheap ops that follow it. Within each, a minimum cut finds the fewest bytes to
keep. Under a memory budget, neighbouring levels merge into segments, whose library calls are repeated too.
"""

import bisect
import operator
from collections import defaultdict
from itertools import accumulate

import networkx
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.memory import peak_bytes, stored_bytes
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.errors import OverBudget
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.rules.registry import REGISTRY, is_random
from spmd_compiler.sharding.placements import Halo
from spmd_compiler.torch_private import autograd, schemas

SEGMENT_SIZES = [2 ** (-step / 2) for step in range(2, 13)]  # as shares of what the forward would keep


def rematerialize(program: ir.Program, budget: int | None = None, shares_budget: bool = False) -> None:
    """Mark the nodes to recompute. A graph that shares its budget with others takes the least that it can."""
    planner = _Planner(program)
    kept = planner.mark([])
    if budget is None or ((unaided := peak_bytes(program)) <= budget and not shares_budget):
        return

    def peak(ends: list[int]) -> int:
        planner.mark(ends)
        return peak_bytes(program)

    choices = list(dict.fromkeys(tuple(planner.segment_ends(kept, share)) for share in SEGMENT_SIZES))
    least, ends = min((peak(list(ends)), list(ends)) for ends in choices)
    if min(least, unaided) > budget:
        least = min(least, unaided)
        raise OverBudget(
            f"memory_budget is {format_size(budget)}, but a rank needs about {format_size(least)} even with "
            "recomputation. Raise the budget, use more ranks, or pass DTensors to spmd_compiler.compile.",
            least,
        )
    if shares_budget:
        planner.mark(ends if least <= unaided else [])
        return
    # Early segments are kept longest, so repeating them saves most. Repeat no more than the budget needs.
    fewest = bisect.bisect_left(range(len(ends)), True, key=lambda count: peak(ends[:count]) <= budget)
    planner.mark(ends[:fewest])


class _Planner:
    def __init__(self, program: ir.Program) -> None:
        nodes = [node for node in program.graph.nodes if node.op != "output" and not ir.is_auxiliary(node)]
        self.auxiliary = [node for node in program.graph.nodes if ir.is_auxiliary(node) and not ir.is_backward(node)]
        self.forward = [node for node in nodes if not ir.is_backward(node)]
        self.kinds = {node: kind_of(node) for node in self.forward}
        self.sizes = {node: 0 if self.kinds[node] is Kind.GIVEN else stored_bytes(node) for node in self.forward}
        for node in self.forward:
            if ir.gathers_weight(node):  # it is never kept
                self.sizes[node] = 0
            elif (message := ir.info(node).communication) and message.holds_shard:  # its halo slices are kept anyway
                self.sizes[node] = stored_bytes(ir.halos_up_to(node)[0].all_input_nodes[0])
        self.needed = [node for node in self.forward if any(map(ir.is_backward, _readers(node)))]
        self.written = {node.all_input_nodes[0] for node in nodes if schemas.is_mutable(node.target)}
        self.levels: dict[fx.Node, int] = {}
        for node in self.forward:
            if self.kinds[node] is Kind.VIEW and node.all_input_nodes[0] in self.written:
                self.written.add(node)
            is_call = self.kinds[node] is Kind.KERNEL and node.target is not operator.getitem
            self.levels[node] = max((self.levels[source] for source in ir.value_inputs(node)), default=0) + is_call

    def mark(self, ends: list[int]) -> set[fx.Node]:
        """Mark nodes as recomputed, for segments that end at these levels. Return the values that are kept."""
        regions = {node: self._region(node, ends) for node in self.forward}
        repeatable: dict[tuple[str, int], set[fx.Node]] = defaultdict(set)
        for node, region in regions.items():
            if self._may_repeat(node, region[0] != "level"):
                repeatable[region].add(node)
        wanted: dict[tuple[str, int], list[fx.Node]] = defaultdict(list)
        for node in map(self._base, self.needed):
            wanted[regions[node]].append(node)
        kept = {node for region, nodes in wanted.items() for node in nodes if node not in repeatable[region]}
        for region, nodes in wanted.items():
            kept |= self._cut(nodes, repeatable[region], kept)

        repeated, pending = set(), list(self.needed)
        while pending:
            if ir.gathers_weight(node := pending.pop()):
                repeated.add(node)
                pending += filter(ir.gathers_weight, node.all_input_nodes)
            elif node not in kept and node not in repeated and self.kinds[node] is not Kind.GIVEN:
                repeated.add(node)
                pending += ir.value_inputs(node)
        for node in self.forward:
            is_free_view = self.kinds[node] is Kind.VIEW and self._base(node) not in repeated
            ir.set_recomputed(node, node in repeated and not is_free_view)
        for node in reversed(self.auxiliary):  # each goes with its reader, except that nothing is sent again
            ir.set_recomputed(node, node.target is not ir.start and ir.info(min(node.users)).recomputed)
        return kept

    def _region(self, node: fx.Node, ends: list[int]) -> tuple[str, int]:
        """Name the group of nodes within which this one may be recomputed: a checkpoint, a segment or a level."""
        if (checkpoint := autograd.checkpoint_of(node)) is not None:
            return "checkpoint", checkpoint
        segment = bisect.bisect_left(ends, self.levels[node])
        return ("segment", segment) if segment < len(ends) else ("level", self.levels[node])

    def _base(self, node: fx.Node) -> fx.Node:
        while self.kinds[node] is Kind.VIEW and not schemas.is_mutable(node.target):
            node = node.all_input_nodes[0]
        return node

    def _may_repeat(self, node: fx.Node, with_calls: bool) -> bool:
        op = node.all_input_nodes[0] if node.target is operator.getitem else node
        if step := ir.step_of(op):
            # A halo is joined again from the shard and the halo slices that arrived.
            return op.all_input_nodes[0] not in self.written and (isinstance(step.after, Halo) or not step.communicates)
        is_known = REGISTRY.rule_for(op.target) and not ir.info(op).limits.opaque and not is_random(op.target)
        if ir.sends_itself(op):
            return False
        if not is_known or schemas.is_mutable(op.target) or not self.written.isdisjoint(op.all_input_nodes):
            return False
        return self.kinds[op] is Kind.FUSED or (with_calls and self.kinds[op] in (Kind.KERNEL, Kind.REDUCTION))

    def _cut(self, wanted: list[fx.Node], repeatable: set[fx.Node], kept: set[fx.Node]) -> set[fx.Node]:
        """Find the fewest further bytes from which `wanted` can be computed. A tie goes to the latest values."""
        flow, pending, seen = networkx.DiGraph(), list(wanted), set()
        flow.add_edges_from(((node, "out"), "backward") for node in wanted)
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            # Only a tensor can be kept, and none that the user's checkpoint drops.
            is_dropped = node in repeatable and autograd.checkpoint_of(node) is not None
            can_keep = node in kept or node not in repeatable or (ir.is_tensor(node) and not is_dropped)
            limit = {"capacity": 0 if node in kept else self.sizes[node]} if can_keep else {}
            flow.add_edge((node, "in"), (node, "out"), **limit)
            if node in kept or node not in repeatable:
                flow.add_edge("forward", (node, "in"))
                continue
            sources = list(map(self._base, ir.value_inputs(node)))
            flow.add_edges_from(((source, "out"), (node, "in")) for source in sources)
            pending += sources
        flow.add_node("forward")
        before, _ = networkx.minimum_cut(flow, "forward", "backward", flow_func=networkx.flow.edmonds_karp)[1]
        return {node for node in seen if (node, "in") in before and (node, "out") not in before}

    def segment_ends(self, kept: set[fx.Node], share: float) -> list[int]:
        """Return each segment's last level. Segments hold up to `share` of `kept`, and end where little crosses."""
        depth = max(self.levels.values(), default=0) + 1
        held, changes = [0] * depth, [0] * (depth + 1)
        for node in self.forward:
            held[self.levels[node]] += self.sizes[node] * (node in kept)
            last = max((self.levels.get(user, 0) for user in _readers(node)), default=0)
            if last > self.levels[node]:
                changes[self.levels[node]] += self.sizes[node]
                changes[last] -= self.sizes[node]
        crossing, total = list(accumulate(changes)), [0, *accumulate(held)]
        ends, start = [], 1
        while start < depth - 1:
            stop = bisect.bisect_right(total, total[start] + share * total[-1])
            window = range(start, min(max(stop, start + 1), depth))
            ends.append(min(window, key=lambda end: crossing[end] / (total[end + 1] - total[start] + 1)))
            start = ends[-1] + 1
        return ends


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.op != "output" and not ir.is_auxiliary(user)]
