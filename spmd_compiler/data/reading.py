"""`distribute`: each rank reads its own part of an array."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from spmd_compiler import package
from spmd_compiler.data.regions import Region, region_of
from spmd_compiler.data.splits import Split, failing_together, find_split
from spmd_compiler.data.targets import is_from, is_loaded
from spmd_compiler.eager.tensor_types import plain, subclass_of
from spmd_compiler.errors import SpmdError
from spmd_compiler.local.memory_order import dim_order, in_order
from spmd_compiler.outside import dtensor
from spmd_compiler.runtime import dtensors, metrics, profiling
from spmd_compiler.runtime.checks.calls import check_operands

COMPARED = 1024  # elements of a source that may be a mapped file


@torch.compiler.disable
def distribute(
    source: Any,
    dim: int | Sequence[int],
    mesh: DeviceMesh | Sequence[int] | int | None = None,
    *,
    at: Any = (),
    device: torch.device | str | None = None,
    timeout: float | timedelta | None = None,
) -> torch.Tensor:
    """Return `source[at]` as a DTensor, of which each rank reads only its own part. Every rank must call it.

    Args:
        source: A tensor, or any array that has `shape` and can be sliced: a NumPy memmap, or one of zarr, h5py or
            xarray.
        dim: For each mesh axis, the dimension of the result that it splits.
        mesh: A `DeviceMesh` or its shape. By default, all ranks on one axis.
        at: Integers and slices that select a region, such as one time step.
        device: Where the parts go. By default the mesh's device, or else the rank's GPU if there is one.
        timeout: The seconds to wait for a rank that is still reading.

    Returns:
        A DTensor. In a lone process, a plain tensor. Either has memory of its own.

    Example:
        >>> state = spmd_compiler.distribute(zarr.open_array("weather.zarr"), (-2, -1), (2, 2), at=slice(0, 1))
    """
    if isinstance(source, DTensor) and mesh is None:
        mesh = source.device_mesh
    if isinstance(source, torch.Tensor) and source.is_cuda and device is None and not isinstance(mesh, DeviceMesh):
        device = source.device
    split = find_split("distribute", dim, mesh, device, timeout)
    with profiling.named("distribute"), failing_together(split.checker, "call distribute", split.timeout):
        region = region_of(source, at, "the source")
        dims, is_tensor = split.dims_of(region.shape, "the source"), isinstance(source, torch.Tensor)
        if is_tensor and region.shape != tuple(source.shape):
            source = source[region.index]
        part = source if is_tensor else _read(source, region.part(split.own_slices(region.shape, dims)))
    if (checker := split.checker) is None:
        return part.to(split.device, copy=is_tensor)
    order = dim_order(part) if is_tensor else tuple(range(part.ndim))
    described = (
        f"{part.dtype} {region.shape} split along {dims} in the order {order} from {region.index}{_labels_of(source)}"
    )
    checker.check(signature := {"call": f"distribute of {described}"}, split.timeout)
    checker.sequence.restart(signature)
    metrics.note_mesh(checker)
    if isinstance(source, DTensor) or (is_tensor and source.requires_grad):
        return _redistributed(source, split, dims)
    if (whole := _to_compare(source, region)) is not None:  # ranks that differ would each add a part of their own
        check_operands(checker, [whole], with_shards=True, may_be_alone=False, timeout=split.timeout)
    if is_tensor:
        part = in_order(plain(source)[split.own_slices(region.shape, dims)].to(split.device), order)
    result = split.as_dtensor(part.to(split.device), dims, region.shape, order)
    return dtensor.with_subclass(result, (kind := subclass_of(source)) and kind.copied())


def _read(source: Any, region: Region) -> torch.Tensor:
    array = np.asarray(source[region.index])
    if array.shape != region.shape or array.dtype.kind not in "biufc":
        raise SpmdError(
            f"At {package.current_line()}, the source gives {array.dtype} of shape {array.shape} for the index "
            f"{region.index}. Pass an array of numbers that slices as NumPy's do."
        )
    is_fresh = array.flags.owndata and array.flags.writeable and not isinstance(source, np.ndarray)
    return _as_tensor(array, copy=not is_fresh)


def _as_tensor(array: np.ndarray, copy: bool) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=copy))


def _to_compare(source: Any, region: Region) -> torch.Tensor | None:
    """Return what ranks compare of a source in memory. That may map a file, unless it is a tensor's own."""
    if is_from("xarray", "DataArray", source) and is_loaded(source):
        source = source.data
    if isinstance(source, torch.Tensor) and source.untyped_storage().resizable():
        return plain(source)
    if not isinstance(source, torch.Tensor | np.ndarray):
        return None
    whole = plain(source) if isinstance(source, torch.Tensor) else np.asarray(source[region.index])
    along_each = math.ceil(COMPARED ** (1 / max(sum(size > 1 for size in whole.shape), 1)))
    some = whole[tuple(slice(size // along_each // 2, None, max(size // along_each, 1)) for size in whole.shape)]
    return some.clone() if isinstance(some, torch.Tensor) else _as_tensor(some, copy=True)


def _labels_of(source: Any) -> str:
    """Say where an xarray variable starts, which shows if ranks have selected different times or places."""
    coordinates = source.coords.items() if is_from("xarray", "DataArray", source) else ()
    return "".join(f", {name} {each.values.flat[0]}" for name, each in coordinates if each.ndim <= 1 and each.size)


def _redistributed(x: torch.Tensor, split: Split, dims: Sequence[int]) -> torch.Tensor:
    """Shard `x` by an op that autograd follows."""
    assert split.mesh is not None
    ranks, kind = split.ranks(), subclass_of(x)
    if not isinstance(x, DTensor):
        ranks.executor.check_operands([x], with_shards=True)
        x = dtensor.from_plain(plain(x).to(split.device), ranks, split.mesh)
    result = x.redistribute(split.mesh, dtensors.placements_of(dims))
    return result if subclass_of(result) else dtensor.with_subclass(result, kind and kind.copied())
