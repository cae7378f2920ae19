"""Write docs/ops.md from the registry. A test fails when the page lists an op that has no rule."""

import textwrap
from collections import defaultdict
from pathlib import Path

from spmd_compiler.rules import REGISTRY

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
MARKER = "<!-- Everything below is written by scripts/list_ops.py. -->"


def kinds() -> dict[str, list[str]]:
    """ATen op names, by the family that gives them a rule or rewrites them into ops that have one."""
    found = defaultdict(set)
    for op, family in REGISTRY.families.items():
        if op.namespace == "aten":
            found[family.name].add(op.overloadpacket.__name__)
    return {kind: sorted(names) for kind, names in sorted(found.items())}


def render() -> str:
    sections = [
        f"### {kind.capitalize()}\n\n" + textwrap.fill(", ".join(f"`{name}`" for name in names), 116)
        for kind, names in kinds().items()
    ]
    return "\n\n".join([PAGE.read_text().partition(MARKER)[0] + MARKER, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
