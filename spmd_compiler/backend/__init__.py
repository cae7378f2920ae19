"""Joins Dynamo, the planner, Inductor and the runtime.

It may import every folder up to runtime.
"""

from spmd_compiler.backend.entry import spmd_backend

__all__ = ["spmd_backend"]
