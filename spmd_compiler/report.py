"""A plan as text or JSON."""

from __future__ import annotations

import dataclasses
import json

from tabulate import tabulate

from .plan import Plan

FORMAT_VERSION = 1


def render_json(plan: Plan) -> str:
    return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(plan)}, indent=1)


def render_table(plan: Plan) -> str:
    nodes = [
        (node.phase, node.name, node.op, _joined(node.shape, "x") or "scalar", ", ".join(node.placements), node.module)
        for node in plan.nodes
    ]
    collectives = [(each.phase, each.node, each.kind, _joined(each.axes, ","), each.bytes) for each in plan.collectives]
    summary = [
        f"mesh: {_joined(plan.mesh, 'x')}",
        f"peak memory per rank, estimated before fusion: {plan.peak_bytes_per_rank:,} bytes",
        f"collectives: {len(collectives)}, sending {sum(each.bytes for each in plan.collectives):,} bytes per rank",
        f"strategy cache: {plan.cache.hits} hits, {plan.cache.misses} misses",
        f"fallbacks: {len(plan.fallbacks)}",
        *(f"  {fallback}" for fallback in plan.fallbacks),
    ]
    return "\n\n".join(
        [
            "\n".join(summary),
            tabulate(nodes, ("phase", "node", "op", "shape", "placements", "module"), disable_numparse=True),
            tabulate(collectives, ("phase", "node", "collective", "mesh axes", "bytes"), intfmt=","),
        ]
    )


def _joined(numbers: tuple[int, ...], separator: str) -> str:
    return separator.join(map(str, numbers))
