"""What `write_shards` must know of a target: who else sees it, and which writes may run at the same time."""

import enum
import socket
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import package
from spmd_compiler.data.regions import Region, region_of
from spmd_compiler.errors import SpmdError


class Access(str, enum.Enum):
    PRIVATE = "private"  # memory of one process
    PARALLEL = "parallel"  # processes may write at once, though not into one chunk
    EXCLUSIVE = "exclusive"  # only one process may have it open for writing
    UNKNOWN = "unknown"


class Storage(NamedTuple):
    access: Access
    name: str = ""  # equal on the ranks that see each other's writes
    chunks: tuple[int, ...] = ()  # the blocks that a write reads, changes and stores whole
    place: str = ""  # unlike `name`, it stays the same when the array's attributes are written


class Target(NamedTuple):
    array: Any
    region: Region
    storage: Storage

    def write(self, slices: tuple[slice, ...], part: torch.Tensor) -> None:
        index = self.region.part(slices).index
        try:
            self.array[index] = part if isinstance(self.array, torch.Tensor) else part.numpy(force=True)
            if self.storage.access is Access.EXCLUSIVE and is_from("h5py", "Dataset", self.array):
                self.array.file.flush()
        except Exception as error:
            raise SpmdError(
                f"write_shards at {package.current_line()} has failed, so the target may be partly written. Write it "
                f"again once this is solved: {type(error).__name__}: {error}"
            ) from error


def open_target(array: Any, at: Any, tensor: torch.Tensor) -> Target:
    """Describe the target, or raise if `tensor` cannot be written to it."""
    if is_from("xarray", "DataArray", array) or is_from("xarray", "Variable", array):
        if not is_loaded(array):
            raise _refusal(
                "is an xarray variable that is read from a file on demand. A write would only change a copy in memory",
                "Pass the file's own array, from zarr.open_array or h5py, or call load() first.",
            )
        array = array.data
    if isinstance(array, DTensor):
        raise _refusal("is a DTensor", "Use its copy_.")
    region = region_of(array, at, "the target")
    if region.shape != tuple(tensor.shape):
        raise _refusal(
            f"has shape {region.shape}, but the tensor has {tuple(tensor.shape)}",
            "Give both the same shape, or select a region of the target with at=.",
        )
    _require_dtype(array, tensor)
    if _is_read_only(array):
        raise _refusal("is read-only", "Open it with mode 'r+'.")
    return Target(array, region, _storage_of(array))


def _refusal(problem: str, remedy: str) -> SpmdError:
    return SpmdError(f"The target of write_shards at {package.current_line()} {problem}. {remedy} Nothing was written.")


def is_from(library: str, name: str, array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get(library), name, ()))


def is_loaded(variable: Any) -> bool:
    return getattr(variable, "variable", variable)._in_memory  # xarray has no public way to ask


def _require_dtype(array: Any, tensor: torch.Tensor) -> None:
    own = str(tensor.dtype).removeprefix("torch.")
    theirs = getattr(array, "dtype", own)
    theirs = theirs.name if isinstance(theirs, np.dtype) else str(theirs).removeprefix("torch.")
    if theirs != own:
        raise _refusal(f"holds {theirs}, but the tensor holds {own}", "Convert the tensor with to(), or the target.")


def _is_read_only(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.writeable
    if is_from("h5py", "Dataset", array):
        return array.file.mode == "r"
    return getattr(array, "read_only", False) is True or not hasattr(array, "__setitem__")


def _storage_of(array: Any) -> Storage:
    if isinstance(array, np.memmap) and array.filename and array.mode != "c":
        # Hosts that share a file system write whole pages back, so each host is given all of the file.
        root = array.base if isinstance(array.base, np.memmap) else array
        view = array.offset + array.ctypes.data - root.ctypes.data, array.strides
        return Storage(Access.PARALLEL, f"{socket.gethostname()} {Path(array.filename).resolve()} {view}")
    if isinstance(array, np.ndarray | torch.Tensor):
        return Storage(Access.PRIVATE)
    if is_from("h5py", "Dataset", array):
        by_driver = {"mpio": Access.UNKNOWN, "core": Access.PRIVATE, "fileobj": Access.PRIVATE}
        return Storage(by_driver.get(array.file.driver, Access.EXCLUSIVE), str(Path(array.file.filename).resolve()))
    if is_from("zarr", "Array", array) and hasattr(array, "store_path"):
        return _zarr_storage(array)
    return Storage(Access.UNKNOWN)


def _zarr_storage(array: Any) -> Storage:
    """Zarr lets processes write at once if each has chunks of its own. In a sharded array, that goes for its shards."""
    name, chunks = str(array.store_path), tuple(array.shards or array.chunks)
    if name.startswith("file:"):  # one path may name a file on each host's own disk
        folder = Path(name.removeprefix("file://"))
        metadata = (folder / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")).stat()
        return Storage(Access.PARALLEL, f"{metadata.st_ino} {metadata.st_mtime_ns}", chunks, str(folder.resolve()))
    if is_from("zarr.storage", "FsspecStore", array.store) and not {"memory", "file"} & set(_protocols(array)):
        return Storage(Access.PARALLEL, name, chunks, name)
    by_scheme = {"memory": Access.PRIVATE, "zip": Access.EXCLUSIVE}
    return Storage(by_scheme.get(name.partition(":")[0], Access.UNKNOWN), name)


def _protocols(array: Any) -> tuple[str, ...]:
    protocol = array.store.fs.protocol
    return (protocol,) if isinstance(protocol, str) else protocol
