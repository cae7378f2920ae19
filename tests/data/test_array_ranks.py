"""`distribute` and `write_shards` on four real ranks, with every kind of array."""

import itertools
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import Scenarios, launch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from spmd_compiler import SpmdError, distribute, local_slices, write_shards

h5py, xarray, zarr = map(pytest.importorskip, ("h5py", "xarray", "zarr"))
scenario = Scenarios()
RANK = int(os.environ.get("RANK", 0))
WHOLE = np.arange(1, 1 + 2 * 3 * 5 * 11, dtype="float32").reshape(2, 3, 5, 11)
# With 5 rows or 3 channels on 4 ranks, the last one's shard is empty.
SPLITS = [(-1, None), (2, 4), ((-2, -1), (2, 2)), ((1, 3, 0), (4, 1, 1)), ((0, 1, 2, 3), (1, 2, 1, 2))]
_numbers = itertools.count()


def made(make, suffix=""):
    """The path of a new file that the first rank has made."""
    path = Path(os.environ["FILES"], f"{next(_numbers)}{suffix}")
    if RANK == 0:
        make(path)
    dist.barrier()
    return path


def new_memmap(values=0 * WHOLE, mode="r+"):
    return np.load(made(lambda path: np.save(path, values), ".npy"), mmap_mode=mode)


def new_zarr(values=0 * WHOLE, mode="r+", **options):
    return zarr.open_array(made(lambda path: zarr.create_array(path, data=values, **options)), mode=mode)


def new_hdf5(values=0 * WHOLE):
    def make(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, chunks=(1, 2, 2, 4), compression="gzip")

    return made(make)


def lazy_xarray():
    dataset = xarray.Dataset({"x": (tuple("tcyz"), WHOLE)})
    return xarray.open_zarr(
        made(lambda path: dataset.to_zarr(path, consolidated=False)), consolidated=False, chunks=None
    ).x


class Sliced:
    """An array of no known library."""

    def __init__(self, array):
        self.array, self.shape, self.read, self.written = array, array.shape, 0, 0

    def __getitem__(self, index):
        self.read += self.array[index].size
        return self.array[index]

    def __setitem__(self, index, values):
        self.written += values.size
        self.array[index] = values


@scenario
def every_source_on_every_mesh():
    sources = [torch.tensor(WHOLE), WHOLE, new_memmap(WHOLE, "r"), new_memmap(WHOLE.astype(">f4")), lazy_xarray()]
    sources += [new_zarr(WHOLE, "r", chunks=(1, 2, 2, 4)), h5py.File(new_hdf5(WHOLE))["x"], Sliced(WHOLE)]
    for source, (dim, mesh) in itertools.product(sources, SPLITS):
        x = distribute(source, dim, mesh)
        placements = tuple(Shard(each % 4) for each in np.atleast_1d(dim).tolist())
        assert isinstance(x, DTensor) and x.placements == placements and x.is_contiguous()
        assert_close(x.to_local(), torch.tensor(WHOLE[local_slices(WHOLE.shape, mesh, placements)]))
    for source, at in itertools.product(sources, [1, (slice(1, 2), -1), (..., slice(1, None, 3))]):
        assert_close(distribute(source, -1, at=at).full_tensor(), torch.tensor(WHOLE[at]))


@scenario
def a_rank_reads_its_part_alone_into_memory_of_its_own():
    x = distribute(source := Sliced(WHOLE.copy()), (-2, -1), (2, 2), at=1)
    assert source.read == x.to_local().numel()
    x += 1
    assert (source.array == WHOLE).all()


@scenario
def a_tensor_keeps_its_strides_and_its_gradient():
    x = torch.randn(2, 3, 5, 11).contiguous(memory_format=torch.channels_last)
    assert distribute(x, -1).stride() == x.stride()
    parts = distribute(x.requires_grad_() * 2, (2, 3), (2, 2))
    assert parts.placements == (Shard(2), Shard(3))
    distribute(parts, (0, 1)).square().sum().backward()
    assert_close(x.grad, 8 * x.detach())


@scenario
def every_target_on_every_mesh():
    makers = [new_memmap, WHOLE.copy, lambda: torch.zeros(WHOLE.shape), lambda: new_memmap(mode="c")]
    makers += [lambda: new_zarr(chunks=(1, 2, 2, 4)), lambda: new_zarr(chunks=(1, 3, 5, 2), shards=(2, 3, 5, 8))]
    makers += [lambda: new_zarr(zarr_format=2), lambda: zarr.create_array({}, data=0 * WHOLE)]
    makers += [lambda: xarray.DataArray(0 * WHOLE), lambda: Sliced(0 * WHOLE), lambda: Sliced(new_memmap())]
    for make, (dim, mesh) in itertools.product(makers, SPLITS):
        write_shards(target := make(), -distribute(WHOLE, dim, mesh))
        assert (np.asarray(target[...]) == -WHOLE).all(), (target, dim)


@scenario
def a_rank_writes_its_part_alone():
    write_shards(target := Sliced(new_memmap()), x := distribute(WHOLE, -1))
    assert target.written == x.to_local().numel()


@scenario
def replicas_sums_views_and_plain_tensors():
    mesh, x = init_device_mesh("cpu", (2, 2)), torch.tensor(WHOLE)
    tensors = [x, distribute_tensor(x, mesh, [Replicate(), Shard(3)]), DTensor.from_local(x / 4, mesh, [Partial()] * 2)]
    wider = distribute(np.pad(WHOLE / 2, [(0, 0)] * 3 + [(5, 0)]), -1)
    tensors += [wider[..., 5:], distribute(x.clone().requires_grad_(), -1)]
    wider *= 2
    for tensor in tensors:
        write_shards(target := new_zarr(np.zeros((3, *WHOLE.shape), "float32")), tensor, at=1)
        assert (target[1] == WHOLE).all() and not target[::2].any()


def slow_zarr(**options):
    """Its chunks are stored well after they are read, so two writers at once would lose one's data."""

    class Slow(zarr.storage.LocalStore):
        async def set(self, key, value):
            time.sleep(0.05)
            await super().set(key, value)

    return zarr.open_array(Slow(new_zarr(**options).store.root), mode="r+")


@scenario
def ranks_that_share_a_chunk_lose_nothing():
    for chunks in (WHOLE.shape, (2, 3, 2, 4)):
        write_shards(target := slow_zarr(chunks=chunks), distribute(WHOLE, (2, 3), (2, 2)))
        assert (target[...] == WHOLE).all()


@scenario
def groups_that_share_a_chunk_lose_nothing():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "space"))
    target, sample = slow_zarr(chunks=WHOLE.shape), mesh["data"].get_local_rank()
    if RANK == 2:  # this replaces the file of metadata
        time.sleep(0.02)
        zarr.open_array(target.store.root, mode="r+").attrs["step"] = 1
    write_shards(target, distribute(WHOLE, -1, mesh["space"], at=sample), at=sample)
    dist.barrier()
    assert (target[...] == WHOLE).all()


@scenario
def one_rank_writes_an_hdf5_file():
    path, x = new_hdf5(), distribute(WHOLE, (2, 3), (2, 2))
    with h5py.File(path, "r+", locking=False) as file, pytest.raises(SpmdError, match="pass None on the others"):
        write_shards(file["x"], x)
    dist.barrier()
    file = h5py.File(path, "r+") if RANK == 2 else None
    write_shards(file and file["x"], x)
    with h5py.File(path) if RANK == 2 else h5py.File(path, locking=False) as read:
        assert (read["x"][...] == WHOLE).all()


@scenario
def files_of_their_own_are_each_written_whole():
    targets = [new_memmap(), new_memmap(), new_zarr(), new_zarr()]
    for pair in (targets[:2], targets[2:]):
        write_shards(pair[RANK // 2], distribute(WHOLE, -1))
    assert all((each[...] == WHOLE).all() for each in targets)


@scenario
def mistakes_raise_on_every_rank_before_a_write():
    x, good, is_culprit = distribute(WHOLE, -1), new_memmap(), RANK == 2
    wrong = {
        r"test_array_ranks.py:\d+ has shape \(2, 3, 5, 12\), but": new_memmap(np.zeros((2, 3, 5, 12), "float32")),
        "holds int32, but the tensor holds float32": new_zarr(WHOLE.astype("int32")),
        "is read-only": new_memmap(mode="r"),
        "is read-only. Open": new_zarr(mode="r"),
        "is read-only. Open it": h5py.File(new_hdf5())["x"],
        "would only change a copy": (lazy := lazy_xarray()),
        "is a str, which has no shape": "forecast.npy",
    }
    for (message, target), on_all in itertools.product(wrong.items(), (False, True)):
        with pytest.raises(SpmdError, match=message):
            write_shards(target if is_culprit or on_all else good, x)
    mistakes = {
        r"test_array_ranks.py:\d+, dim=4 does not suit": lambda: distribute(WHOLE, 4),
        "dim=-5 does not suit": lambda: distribute(WHOLE, -5 if is_culprit else -1),
        r"dim=\(3, -1\) does not suit": lambda: distribute(WHOLE, (3, -1), (2, 2)),
        "names 2 dimension": lambda: distribute(WHOLE, (2, 3)),
        "must be a dimension": lambda: distribute(WHOLE, "x"),
        "has 6 ranks, but 4 are running": lambda: distribute(WHOLE, (2, 3), (2, 3)),
        r"along \(2,\).* on rank 2": lambda: distribute(WHOLE, 3 - is_culprit),
        "different data": lambda: distribute(WHOLE + is_culprit, -1),
        "pass different data": lambda: write_shards(good, torch.tensor(WHOLE) + is_culprit),
        "Ranks pass different data": lambda: distribute(torch.from_numpy(WHOLE + is_culprit), -1),
        "data: the plain tensor": lambda: distribute(xarray.DataArray(WHOLE + is_culprit), -1),
        "t 1 on rank 2": lambda: distribute(lazy.assign_coords(t=[0, 1])[int(is_culprit)], -1),
        "at=2 is no index": lambda: distribute(WHOLE, -1, at=2),
        "different regions": lambda: write_shards(good, x[0], at=int(is_culprit)),
        "Check the order": lambda: write_shards(x, good),
        "Every rank passed None": lambda: write_shards(None, x),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(SpmdError, match=message):
            mistake()
    assert not good.any()


@scenario
def a_failed_write_raises_on_every_rank():
    class Full(Sliced):
        def __setitem__(self, index, values):
            if RANK == 1:
                raise OSError("No space left on device")

    with pytest.raises(SpmdError, match=r"partly written.*No space left"):
        write_shards(Full(WHOLE), distribute(WHOLE, -1))


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {"FILES": str(tmp_path_factory.mktemp("files")), "CUDA_VISIBLE_DEVICES": ""}
    return launch(__file__, 4, folder, *scenario.selected(request), timeout=400, environment=lambda _: settings)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_four_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
