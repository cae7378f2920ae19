"""Takes a nested batch apart into its tensors and the rest, and chooses which of the tensors to split."""

import io
import math
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import package
from spmd_compiler.data.splits import Split
from spmd_compiler.eager.tensor_types import SubclassInfo, plain, subclass_of, users_attributes
from spmd_compiler.errors import SpmdError
from spmd_compiler.outside import dtensor
from spmd_compiler.planner.inputs import LARGE, has_dimensions
from spmd_compiler.sharding.chunk_layouts import NO_DIM

SMALLER = 64  # by up to this factor, a tensor still counts as a form of the sample, as one of half the resolution does

Shape = Sequence[int]


class Packed(NamedTuple):
    rest: bytes  # a pickle of all but the tensors' data
    tensors: list[torch.Tensor]  # each once, and without its subclass
    arrays: list[np.ndarray]  # the large ones of NumPy, which stay in the pickle


class _Pickler(pickle.Pickler):
    """Stores a number in place of each dense tensor, and notes the tensors and large arrays that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.found: dict[int, tuple[int, torch.Tensor]] = {}
        self.arrays: list[np.ndarray] = []

    def persistent_id(self, x: Any) -> int | None:
        if isinstance(x, np.ndarray) and x.size >= LARGE:
            self.arrays.append(x)
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested or x.is_quantized:
            return None
        return self.found.setdefault(id(x), (len(self.found), x))[0]


def pack(batch: Any) -> Packed:
    """Use pickle to find the tensors, since it reaches into objects of any class."""
    pickler = _Pickler(structure := io.BytesIO())
    try:
        pickler.dump(batch)
        tensors = [x for _, x in pickler.found.values()]
        kinds = [subclass_of(x) or SubclassInfo(torch.Tensor, users_attributes(x)) for x in tensors]
        rest = pickle.dumps((structure.getvalue(), kinds), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise SpmdError(
            f"The batch at {package.current_line()} cannot be sent to other ranks: {error}. Leave out what pickle "
            "cannot store."
        ) from error
    return Packed(rest, list(map(plain, tensors)), pickler.arrays)


def unpack(rest: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    """Rebuild a batch around other tensors. Those become part of it, and get the types and attributes of the first."""
    structure, kinds = pickle.loads(rest)
    unpickler = pickle.Unpickler(io.BytesIO(structure))
    unpickler.persistent_load = list(map(_typed, tensors, kinds)).__getitem__  # type: ignore[method-assign, assignment]
    return unpickler.load()


def _typed(x: torch.Tensor, kind: SubclassInfo) -> torch.Tensor:
    if kind.cls is torch.Tensor:
        vars(x).update(kind.attributes)
        return x
    typed = dtensor.with_subclass(x, kind) if isinstance(x, DTensor) else kind.apply_to(x)
    if (monai := sys.modules.get("monai")) and issubclass(kind.cls, monai.data.MetaTensor):
        monai.transforms.reset_ops_id(typed)  # it inverts only a transform whose `id` is known, as none here is
    return typed


def main_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the shape of the sample: among the largest tensors, that with the most dimensions."""
    largest = max(map(math.prod, shapes), default=0)
    large = [shape for shape in shapes if math.prod(shape) * SMALLER >= largest]
    return max(large, key=lambda shape: (len(shape), math.prod(shape)), default=())


def dims_to_split(shape: Shape, main: Shape, dims: Sequence[int]) -> tuple[int, ...]:
    """Return the dimension of a tensor that each mesh axis splits. `dims` are the sample's, counted from the front.

    Dimensions are matched from the back, as a label has no channels, and the batch from the front. A tensor is split
    if it has the sample's extent, or is the sample at another resolution, or is too large to send to all.
    """
    own, whole = [_matching(dim, shape, main) for dim in dims], (NO_DIM,) * len(dims)
    if min(own) < 0 or not has_dimensions(shape, own):
        return whole
    if dims == (0,):
        has_extent = shape[0] == main[0]
    else:  # one with a single dimension, such as a label for each sample, could match only by chance
        grid = {*dims, *range(len(main))[2:][-2:], len(main) - 1}
        pairs = [(_matching(dim, shape, main), main[dim]) for dim in grid]
        has_extent = len(shape) >= min(len(main), 2) and all(at >= 0 and shape[at] == size for at, size in pairs)
    is_alike = len(shape) == len(main) > 2 and math.prod(shape) * SMALLER >= math.prod(main)
    is_large = (is_alike or math.prod(shape) >= LARGE) and any(shape[dim] > 1 for dim in own if dim)
    return tuple(own) if has_extent or is_large else whole


def _matching(dim: int, shape: Shape, main: Shape) -> int:
    """Return the dimension of `shape` for this one of the sample's. It is negative if there is none."""
    return 0 if dim == 0 else dim + len(shape) - len(main)


def dims_in(shapes: Sequence[Shape], split: Split) -> list[tuple[int, ...]]:
    """Return `dims_to_split` for each tensor of a batch. One without a sample, as for a skipped scan, stays whole."""
    if not any(shapes):
        return [(NO_DIM,) * len(split.dims)] * len(shapes)
    dims = split.dims_of(main := main_shape(shapes), "the batch's largest tensor")
    return [dims_to_split(shape, main, dims) for shape in shapes]
