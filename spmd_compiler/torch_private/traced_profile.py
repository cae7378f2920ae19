"""A patch that keeps the ops that Dynamo traces out of a profile.

They run on fake tensors of the global shape, so a step that recompiles would seem to run the model unsplit.
"""

import functools
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator

from spmd_compiler.torch_private.profiler import profiled
from spmd_compiler.torch_private.traced_subclasses import is_for_us


@functools.cache
def hide_traced_ops() -> None:
    """Patch Dynamo, for our backends only. Its own event around the compile stays."""
    original = InstructionTranslator.run

    def run(self: Any) -> None:
        if not is_for_us(self.output):
            return original(self)
        with profiled(False):
            return original(self)

    InstructionTranslator.run = run  # type: ignore[method-assign]
