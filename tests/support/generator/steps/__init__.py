"""Registers the kinds of line that programs are made of, a file for each family, in `STEPS`."""

from generator.builder import STEPS
from generator.steps import indexing, layers, movement, pointwise, reductions, windows, writes

__all__ = ["STEPS", "indexing", "layers", "movement", "pointwise", "reductions", "windows", "writes"]
