"""Without ranks, the data functions do the plain thing. Also which tensors of a batch are split."""

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Shard
from torch.utils.data import DataLoader, DistributedSampler

from spmd_compiler import SpmdError, comm, distribute, distribute_loader, local_slices, write_shards
from spmd_compiler.data.batches import dims_to_split, main_shape
from spmd_compiler.sharding.chunk_layouts import NO_DIM

WHOLE = np.arange(24.0).reshape(2, 3, 4)


def test_from_an_array_to_an_array():
    x, target = distribute(WHOLE, (0, 1), (2, 2), at=1, device=" CPU"), np.zeros_like(WHOLE)
    write_shards(target, x.add_(1), at=0)
    assert type(x) is torch.Tensor and (target[0] == WHOLE[1] + 1).all() and not target[1].any()
    assert distribute(x, -1, device="cpu").data_ptr() != x.data_ptr()
    assert (
        local_slices((2, 3), (4,), [Shard(1)]) == local_slices((2, 3), None, [Shard(0)]) == (slice(0, 2), slice(0, 3))
    )


def test_a_loader_yields_its_own_batches():
    batches = [{"image": torch.ones(2, 3), "name": name} for name in "ab"]
    assert list(map(id, distribute_loader(batches, -1, device="cpu"))) == list(map(id, batches))
    loader = distribute_loader(DataLoader(batches, sampler=DistributedSampler(batches, 1, 0)), -1)
    loader.set_epoch(3)
    assert len(loader) == 2 and loader.sampler.epoch == 3


def test_comm_gives_back_what_it_gets():
    x, out = torch.randn(2, 3), torch.empty(2, 3)
    for value in (x, {"image": x, "name": "a"}):
        assert comm.broadcast(value) is comm.gather(value, dim=0) is comm.gather(value) is value
    assert comm.scatter({"image": x}, dim=1, mesh=(2, 2))["image"].data_ptr() == x.data_ptr()
    assert comm.gather(x, dim=1, out=out) is out and torch.equal(out, x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: distribute(WHOLE, 3), "dim=3 does not suit"),
        (lambda: distribute(np.array(["a"]), 0), "array of numbers"),
        (lambda: list(distribute_loader([torch.ones(2)], 1)), "dim=1 does not suit"),
        (lambda: write_shards(np.zeros((2, 3), "float32"), torch.ones(3)), "has shape"),
        (lambda: write_shards(np.zeros(3), torch.ones(3)), "holds float64"),
        (lambda: comm.scatter(torch.ones(2), dim=1), "dim=1"),
    ],
)
def test_what_ranks_refuse_is_refused(mistake, message):
    with pytest.raises(SpmdError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("shape", "dims", "expected"),
    [
        ((8, 1, 16, 32), (3,), (3,)),
        ((8, 16, 32), (3,), (2,)),  # a label without channels
        ((8, 16, 32), (0, 2), (0, 1)),
        ((8, 3, 8, 16), (2, 3), (2, 3)),  # at half the resolution
        ((8, 77, 1 << 14), (3,), (2,)),  # too large to send to all
        ((8,), (0,), (0,)),
        ((8,), (0, 3), None),
        ((32,), (3,), None),
        ((8, 32), (3,), None),
        ((8, 4, 4), (3,), None),
        ((8, 1, 16, 1), (3,), None),
        ((8, 3, 1, 1), (3,), None),
        ((), (3,), None),
    ],
)
def test_which_tensors_are_split(shape, dims, expected):
    assert dims_to_split(shape, (8, 3, 16, 32), dims) == (expected or (NO_DIM,) * len(dims))


def test_the_sample_is_not_taken_for_a_larger_embedding():
    assert main_shape([(1, 77, 4096), (1, 4, 64, 64), (1, 1, 1, 1, 1)]) == (1, 4, 64, 64)
