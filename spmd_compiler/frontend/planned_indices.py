"""Notices that a constant index on a GPU has changed by a write that torch does not count, as one through `.data`.

Reading it before each call would leave the GPU idle. So a call starts a checksum, launches the graph, and only then
waits for the checksum. The graph reads copies of the contents that it was planned for, since an index outside of its
halo would fail a device-side assertion. If the checksum differs, the call is made again op by op, and the next one
compiles for the new contents.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend import constant_indices
from spmd_compiler.frontend.failing_graphs import written_inputs
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.runtime.checks import checksums
from spmd_compiler.torch_private import tensor_data

_copies: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()  # which graphs share


class PlannedIndices:
    """The constant indices on a GPU for which one graph was planned."""

    def __init__(self, roles: InputRoles, args: Sequence[Any], module: fx.GraphModule, line: str) -> None:
        self.names, self.line = roles.names, line
        known = {at: index for at, index in roles.constant_indices.items() if constant_indices.is_trusted(args[at])}
        self.copies = {at: _copy(args[at], index.digest) for at, index in known.items()}
        self.writes = bool(self.copies and written_inputs(module))
        alike = defaultdict(list)
        for at, x in self.copies.items():
            alike[x.device, x.dtype].append(at)
        self.batches = [
            [positions[number] for number in batch]
            for positions in alike.values()
            for batch in checksums.batches([self.copies[at] for at in positions], may_round=False)
        ]
        self.expected = [each.read() for each in self._checksums(self.copies)]

    def _checksums(self, args: Any) -> list[checksums.ExactChecksum]:
        with tensor_data.reading():
            return [checksums.ExactChecksum([args[at] for at in batch]) for batch in self.batches]

    def in_place_of(self, args: Sequence[Any]) -> list[Any]:
        return [self.copies.get(at, x) for at, x in enumerate(args)] if self.copies else list(args)

    def watch(self, args: Sequence[Any]) -> Callable[[], bool]:
        """Start the checksums. Return a function that waits for them, and tells whether an index has changed."""
        if not self.batches or torch.cuda.is_current_stream_capturing():
            return lambda: False
        started = self._checksums(args)

        def have_changed() -> bool:
            if [each.read() for each in started] == self.expected:
                return False
            changed = constant_indices.read_again([args[at] for at in self.copies])
            if self.writes:
                name = self.names[list(self.copies)[min(changed, default=0)]]
                raise SpmdError(
                    f"The graph at {self.line} has written buffers or inputs, but with the old contents of {name!r}, "
                    "which was changed through `.data` or another alias. Write that tensor itself, under no_grad."
                )
            return True

        return have_changed


def _copy(x: torch.Tensor, digest: str) -> torch.Tensor:
    """Copy a tensor with its strides."""
    if (copy := _copies.get(key := (digest, x.shape, x.stride(), x.dtype, x.device))) is None:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) if x.numel() else 0
        with tensor_data.reading(), torch.inference_mode(False):
            copy = _copies[key] = x.detach().as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride())
    return copy
