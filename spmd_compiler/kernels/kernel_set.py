"""What a kind of device offers in place of ATen's ops."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

Kernel = Callable[..., Any]
SIZES_VARY = ContextVar("sizes_vary", default=False)  # whether forms must trace the same ops for every size


@dataclass(frozen=True)
class KernelSet:
    """A device's kernels. Where a function takes an op's arguments, they are meta tensors of a rank's shapes."""

    forms: Mapping[torch.dtype, Mapping[object, Kernel]] = field(default_factory=dict)
    min_elements: Mapping[torch.dtype, int] = field(default_factory=dict)  # below these, no form is worth compiling
    # From an op, its arguments and its result: the bytes that its form needs for a moment.
    workspace: Callable[[object, Sequence[Any], torch.Tensor | None], int] = lambda *_: 0
    # From an op and its arguments: those to which its form can apply a GELU.
    activatable_operands: Callable[[object, Sequence[Any]], tuple[int, ...]] = lambda *_: ()
    channels_last: tuple[Kernel, ...] = ()  # the forms whose results are always channels-last
    max_swapped_bytes: int = -1  # up to which two ranks do better to swap partial results than to all-reduce them
    keep_freed_memory: Callable[[], None] = lambda: None

    def form_of(self, op: object, tensors: Sequence[torch.Tensor]) -> Kernel | None:
        """Return the faster kernel for an op with these operands and results, if there is one."""
        if len({(tensor.device, tensor.dtype) for tensor in tensors}) > 1:  # tracing lets through what ATen refuses
            return None
        return self.forms.get(tensors[0].dtype, {}).get(op)

    def is_worth_a_form(self, tensors: Sequence[torch.Tensor]) -> bool:
        return max(int(tensor.numel()) for tensor in tensors) >= self.min_elements.get(tensors[0].dtype, 0)
