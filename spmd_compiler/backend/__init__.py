"""Joins Dynamo, the planner, Inductor and the runtime.

It may import eager, planner, runtime and all that those may, and kernels.
"""

from typing import Any

from spmd_compiler.backend import entry
from spmd_compiler.torch_private.traced_subclasses import trace_subclasses_as_plain


def __getattr__(name: str) -> Any:
    """Return `spmd_backend`, the entry point. `torch.compile` loads it before it traces, so Dynamo is patched here."""
    if name != "spmd_backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    trace_subclasses_as_plain()
    return entry.spmd_backend
