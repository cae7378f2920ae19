"""Checks a model's partitioning in one process, with no process group and no Inductor.

It may import plans, frontend, executors and all that those may.
"""

from spmd_compiler.executors.network import CollectiveMismatch
from spmd_compiler.testing.comparison import Report, check

__all__ = ["CollectiveMismatch", "Report", "check"]
