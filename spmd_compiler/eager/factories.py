"""Makes `torch.zeros(x.shape)` and its like sharded when a whole call runs op by op, as a graph would make them."""

from typing import Any

import torch

from spmd_compiler.eager import op_calls
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.planner.inputs import LARGE
from spmd_compiler.sharding.chunk_layouts import chunk_dims, chunk_layout

FILLS = {torch.zeros: 0, torch.ones: 1, torch.empty: 0, torch.full: None}


class SplitFactories(torch.overrides.TorchFunctionMode):
    """Creates a filled tensor as a `Sharded` one, if another tensor of its shape has been sharded."""

    def __init__(self, ranks: MeshExecutor) -> None:
        super().__init__()
        self.ranks = ranks

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in FILLS or not kwargs.keys() <= {"size", "fill_value", "dtype", "device"}:
            return function(*args, **kwargs)
        like = function(*args, **{**kwargs, "device": "meta"})
        fill = FILLS[function] if function is not torch.full else kwargs.get("fill_value", args and args[-1])
        if isinstance(fill, torch.Tensor) or not self._is_split(like):
            return function(*args, **kwargs)
        options = {"dtype": like.dtype, "device": torch.empty(0, device=kwargs.get("device")).device}
        return Sharded(
            self.ranks.apply(*op_calls.separate_tensors(torch.ops.aten.full.default, (like.shape, fill), options))
        )

    def _is_split(self, like: torch.Tensor) -> bool:
        """Return whether to shard a new tensor. A large one of a new shape follows the last with as many dims."""
        known, shape = self.ranks.layouts_by_shape, tuple(like.shape)
        if shape not in known and like.numel() >= LARGE:
            similar = [layout for other, layout in known.items() if len(other) == like.ndim]
            if similar:
                self.ranks.remember(shape, chunk_layout(shape, chunk_dims(similar[-1]), self.ranks.mesh))
        return shape in known
