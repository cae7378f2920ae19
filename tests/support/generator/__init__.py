"""Draws random programs from a seed, runs them sharded, and compares the results with one eager process.

`scripts/soak` is its command. A `Case` is Python source, so a failure can be pasted into a test.
"""

from generator.case import Case
from generator.drawing import draw
from generator.verification import verify

__all__ = ["Case", "draw", "verify"]
