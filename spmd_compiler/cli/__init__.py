"""`spmd-dump-graph`.

It may import testing and all that it may.
"""

from spmd_compiler.cli.command import main

__all__ = ["main"]
