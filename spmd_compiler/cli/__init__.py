"""`spmd-dump-graph`.

It may import every folder up to planner, and plans and testing.
"""

from spmd_compiler.cli.command import main

__all__ = ["main"]
