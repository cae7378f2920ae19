"""Registers the kinds of line that programs are made of, a file for each family, in `STEPS`."""

from generator.builder import STEPS
from generator.steps import hooks, indexing, layers, movement, pointwise, reductions, state, windows, writes

__all__ = ["STEPS", "hooks", "indexing", "layers", "movement", "pointwise", "reductions", "state", "windows", "writes"]
