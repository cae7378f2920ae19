"""Joins Dynamo, the planner, Inductor and the runtime.

It may import eager, planner, runtime and all that those may, and kernels.
"""

from spmd_compiler.backend.entry import spmd_backend

__all__ = ["spmd_backend"]
