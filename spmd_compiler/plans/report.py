"""A plan as text or JSON."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from spmd_compiler.cost.whole_tensors import distinct
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.plans.plan import PlanData

FORMAT_VERSION = 1
Rows = list[tuple[str, ...]]
HALO_COLUMNS = "read by", "first in", "count", "axis", "dim", "outputs [a, b) read", "extra rows", "bytes"


@dataclasses.dataclass(frozen=True)
class Plan(PlanData):
    """What the ranks run in one step, with its predicted memory and time. Printing it gives a summary and a table."""

    def __str__(self) -> str:
        return f"{render_summary(self)}\n\n{render_nodes(self)}"


def render_json(plan: Plan, extra: Mapping[str, Any] | None = None) -> str:
    fields = {"version": FORMAT_VERSION, **(extra or {}), **dataclasses.asdict(plan)}
    return json.dumps(_finite(fields), indent=1, allow_nan=False)


def _finite(value: Any) -> Any:
    """Replace Infinity and NaN, which JSON lacks, by null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def render_nodes(plan: Plan, only_listed: bool = False) -> str:
    """List the nodes and collectives. `only_listed` leaves out the collectives whose nodes a filter has dropped."""
    sections, names = [], {node.name for node in plan.nodes}
    for phase in ("forward", "backward"):
        nodes = [
            (
                node.module,
                node.name + " *" * node.recomputed,
                node.op,
                shape_text(node.shape),
                ", ".join(node.placements),
            )
            for node in plan.nodes
            if node.phase == phase
        ]
        if nodes:
            note = " (* is computed again in the backward)" * any(row[1].endswith("*") for row in nodes)
            sections.append(f"{phase}{note}\n{_table(nodes, 'module', 'node', 'op', 'shape', 'placements')}")
    collectives = [
        (each.phase, each.node, each.kind, ",".join(map(str, each.axes)), f"{each.bytes:,}")
        for each in plan.collectives
        if each.node in names or not only_listed
    ]
    if collectives:
        sections.append(_table(collectives, "phase", "node", "collective", "mesh axes", "bytes"))
    return "\n\n".join(sections) or "No node matches."


def render_summary(plan: Plan, notes: Mapping[str, str] | None = None) -> str:
    rows = [*(notes or {}).items(), *summary_rows(plan)]
    return "\n".join(f"{label + ':':<16}{text}" if label else f"  {text}" for label, text in rows)


def render_halos(plan: Plan) -> str:
    note = "Extra rows and bytes are for a rank between two others. Pn is the size of mesh axis n."
    return f"{_table(halo_rows(plan), *HALO_COLUMNS)}\n\n{note}" if plan.halos else "This plan has no halo."


def summary_rows(plan: Plan) -> Rows:
    """Return the summary's labels with their texts. A row without a label continues the one above."""
    ranks, lookups = math.prod(plan.mesh), plan.cache.hits + plan.cache.misses
    cuts = [f"dim {dim} in {size}" for dim, size in zip(plan.shard, plan.mesh) if dim is not None]
    share = plan.peak_bytes_per_rank / max(plan.peak_bytes_one_device, 1)
    by_kind = defaultdict(list)
    for each in plan.collectives:
        by_kind[each.kind].append(each.bytes)
    fallbacks = {(each.op, each.source): each for each in plan.fallbacks}
    return [
        ("mesh", f"{shape_text(plan.mesh)} ({ranks:,} rank{'s' * (ranks > 1)})"),
        ("split", f"input {shape_text(plan.input_shape)}, {', '.join(cuts) or 'whole'}"),
        *(
            ("", f"{'pinned' if move.pinned else 'moved'} to {', '.join(move.placements)} at {move.source}")
            for move in plan.moves
        ),
        *_segment_rows(plan),
        (
            "peak memory",
            f"{format_size(plan.peak_bytes_per_rank)} per rank, {format_size(plan.peak_bytes_one_device)} on one "
            f"device ({share:.1%}){_optimizer_note(plan)}",
        ),
        (
            "predicted step",
            f"{_milliseconds(plan.compute_seconds)} computing, {_milliseconds(plan.communication_seconds)} "
            f"communicating, of which {_milliseconds(plan.hidden_seconds)} hidden and "
            f"{_milliseconds(plan.exposed_seconds)} exposed (machine: {plan.machine.name})",
        ),
        *_host_rows(plan),
        *_network_rows(plan),
        ("load balance", f"{plan.balance:.0%} (a rank's mean work, against waiting for the slowest at each op)"),
        (
            "collectives",
            f"{len(plan.collectives)} in {sum(not each.carrier for each in plan.collectives)} rounds; "
            f"the busiest rank sends {format_size(max(plan.sent_bytes_by_rank))}",
        ),
        *(("", f"{len(sizes):>5} {kind:<15}{format_size(sum(sizes)):>11}") for kind, sizes in sorted(by_kind.items())),
        (
            "strategy cache",
            f"{plan.cache.hits} hits, {plan.cache.misses} misses ({plan.cache.hits / (lookups or 1):.0%})",
        ),
        ("fallbacks", str(len(plan.fallbacks))),
        *(("", str(each)) for each in fallbacks.values()),
        ("whole tensors", f"{len(plan.whole)} of a tenth of the peak or more"),
        *(("", line) for line in distinct(plan.whole)),
    ]


def _optimizer_note(plan: Plan) -> str:
    if plan.optimizer_bytes:
        return f"; {format_size(plan.optimizer_bytes)} of a rank's is the optimizer's state"
    return f"; with Adam, {format_size(plan.peak_bytes_with_adam)} per rank" * bool(plan.trained_bytes)


def _host_rows(plan: Plan) -> list[tuple[str, str]]:
    is_bound = plan.host_seconds > plan.compute_seconds + plan.exposed_seconds
    remedy = ', so the GPU waits for it; mode="reduce-overhead" replays the launches instead' * is_bound
    return [("host", f"{_milliseconds(plan.host_seconds)} launching{remedy}")] if plan.host_seconds else []


def _network_rows(plan: Plan) -> Rows:
    if len(sent := plan.network_bytes_by_node) < 2:
        return []
    nodes = f"{len(sent):,} nodes of {plan.machine.ranks_per_node}"
    return [("network", f"{nodes}; the busiest sends {format_size(max(sent))} to the others")]


def _segment_rows(plan: Plan) -> Rows:
    graphs = sum(each.kind == "graph" for each in plan.segments)
    rows: Rows = [("segments", f"{graphs} compiled, {len(plan.segments) - graphs} op by op")] * bool(plan.segments)
    for number, each in enumerate(plan.segments, 1):
        rows.append(("", f"{number:>5} {each.kind:<6}{each.ops:>5} op(s) from {each.source}"))
    rows += [("graph breaks", str(len(plan.breaks)))] * bool(plan.segments)
    return rows + [("", f"{each.source}: {each.reason}") for each in plan.breaks]


def halo_rows(plan: Plan) -> Rows:
    """Return the rows of the table of halos. Equal halos share a row."""
    modules, groups = {node.name: node.module for node in plan.nodes}, defaultdict(list)
    for each in plan.halos:
        groups[each.op, str(each.axis), str(each.dim), each.reads, each.rows, each.bytes].append(each.node)
    return [(op, modules.get(nodes[0]) or nodes[0], str(len(nodes)), *rest) for (op, *rest), nodes in groups.items()]


def filtered(plan: Plan, text: str) -> Plan:
    """Keep only the nodes whose name, op, module, source line, phase or placements contain `text`."""
    fields = (((n.name, n.op, n.module, n.source, n.phase, *n.placements), n) for n in plan.nodes)
    nodes = tuple(node for words, node in fields if any(text.lower() in word.lower() for word in words))
    return dataclasses.replace(plan, nodes=nodes)


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _milliseconds(seconds: float) -> str:
    if seconds >= 1e9:
        return f"{seconds:.2g} s"
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.2f} ms"


def _table(rows: Iterable[tuple[str, ...]], *columns: str) -> str:
    from tabulate import tabulate  # a run needs nothing but torch

    return tabulate(rows, columns, disable_numparse=True)
