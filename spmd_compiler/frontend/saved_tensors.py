"""Saves tensors for a staged backward, which reads them outside the node of the op that has used them."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from spmd_compiler.torch_private import subclasses


class _Holder(torch.autograd.Function):
    """Saves tensors for as long as its result lives, under autograd's version checks and the user's hooks."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, dtype=torch.float32, device="cpu")


class SavedInputs:
    """The inputs for a replay. An optimizer may step one head's weights before the backward of another."""

    def __init__(self, inputs: Sequence[torch.Tensor | None]) -> None:
        self._holder = _Holder.apply(*inputs)
        weights = ((at, x) for at, x in enumerate(inputs) if type(x) is torch.nn.Parameter)
        self._versions = {at: (weakref.ref(x), subclasses.version_of(x)) for at, x in weights}

    def _stepped(self) -> dict[int, tuple[torch.Tensor, int]]:
        alive = ((at, x, version) for at, (ref, version) in self._versions.items() if (x := ref()) is not None)
        return {at: (x, version) for at, x, version in alive if subclasses.version_of(x) != version}

    def stepped(self) -> set[int]:
        """Return the positions of the weights that have been written since."""
        return set(self._stepped())

    def unpack(self) -> Sequence[Any]:
        """Return the inputs, also the `stepped` ones. The caller must not let those reach a gradient."""
        with subclasses.with_versions(list(self._stepped().values())):
            return self._holder.grad_fn.saved_tensors


class SavedByGraph:
    """Passes what a compiled graph saves to the user's saved-tensor hooks, if there are any.

    Its backward runs inside the user's, as a backward of its own. For that one, a checkpoint would recompute again.
    """

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._holder: Any = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Run the compiled forward in this context."""
        if not subclasses.has_saved_tensor_hooks():
            yield
            return
        tensors = self._tensors

        def pack(x: torch.Tensor) -> int:
            tensors.append(x.detach())
            return len(tensors) - 1

        with torch.autograd.graph.saved_tensors_hooks(pack, tensors.__getitem__):
            yield
        with torch.enable_grad():
            self._holder = _Holder.apply(*tensors, torch.empty(0, device="cpu", requires_grad=True))
        tensors.clear()

    @contextlib.contextmanager
    def unpacked(self, retains: bool) -> Iterator[None]:
        """Run the compiled backward in this context."""
        if self._holder is not None:
            self._tensors += self._holder.grad_fn.saved_tensors
            self._holder = self._holder if retains else None
        try:
            yield
        finally:
            self._tensors.clear()
