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
        (node.phase, node.name, node.op, "x".join(map(str, node.shape)), ", ".join(node.placements))
        for node in plan.nodes
    ]
    collectives = [(each.phase, each.node, each.kind, each.axes, each.bytes) for each in plan.collectives]
    return "\n\n".join(
        [
            f"mesh {plan.mesh}, strategy cache: {plan.cache.hits} hits, {plan.cache.misses} misses",
            tabulate(nodes, ("phase", "node", "op", "shape", "placements"), disable_numparse=True),
            tabulate(collectives, ("phase", "node", "collective", "axes", "bytes"), intfmt=","),
            "\n".join([f"fallbacks: {len(plan.fallbacks)}", *map(str, plan.fallbacks)]),
        ]
    )
