"""The names under which `torch.profiler` shows messages and checks."""

import contextlib
import os

from spmd_compiler import package
from spmd_compiler.torch_private import profiler

_NOTHING = contextlib.nullcontext()


def named(what: str) -> contextlib.AbstractContextManager[None]:
    """Record this context as `spmd: <what> at <the user's line>`, if the profiler is on."""
    if not profiler.is_on():
        return _NOTHING
    return profiler.event(f"spmd: {what} at {os.path.basename(package.current_line())}")
