"""The kinds of line that a program is made of, a file for each family. Importing this folder fills `STEPS`."""

from generator.builder import STEPS
from generator.steps import indexing, layers, movement, pointwise, reductions, windows, writes

__all__ = ["STEPS", "indexing", "layers", "movement", "pointwise", "reductions", "windows", "writes"]
