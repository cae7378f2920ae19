"""Ranks on NCCL that end at different times, in a process group that they leave to us."""

import os
import subprocess
import sys
import time
from pathlib import Path

import mock_cuda
import pytest
import torch
import torch.nn.functional as F
from ranks import launch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import spmd_compiler
from spmd_compiler import SpmdError, comm
from spmd_compiler.runtime import nccl
from spmd_compiler.torch_private import gloo, point_to_point

RANK = int(os.environ.get("RANK", 0))
pytestmark = [pytest.mark.ranks, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def outlive_the_second_rank():
    while RANK == 0 and not gloo.has_hung_up(1):
        time.sleep(0.1)


def sends_last(gpu):
    """The first rank only sends, and reaches its end before the second has posted the receive."""
    comm.broadcast(None if RANK else torch.ones(1).to(gpu))
    x = DTensor.from_local(torch.full((4,), RANK + 1.0).to(gpu), DeviceMesh("cuda", [0, 1]), [Shard(0)])
    post = point_to_point.post_messages
    point_to_point.post_messages = lambda *args: time.sleep(3 * RANK) or post(*args)
    y = spmd_compiler.compile(lambda x: F.pad(x, [1, -1]), compile_after=1)(x)
    assert y.to_local().tolist() == [[0, 1, 1, 1], [1, 2, 2, 2]][RANK]


def leaves_early(gpu):
    """The first rank hears of it at once, though the other's process has stayed for it. Then that one goes."""
    comm.broadcast(None if RANK else torch.ones(1).to(gpu))
    nccl.EXIT_GRACE = 1000
    if RANK == 0:
        with pytest.raises(SpmdError, match="rank 1 has died or exited"):
            comm.broadcast(torch.ones(1).to(gpu))
    outlive_the_second_rank()


def stays_long(gpu):
    """The second rank does not wait for ever. It aborts, so the first must not shut down."""
    comm.broadcast(None if RANK else torch.ones(1).to(gpu))
    nccl.EXIT_GRACE = 1
    outlive_the_second_rank()


def dies(gpu):
    """Few ranks have a connection to the last one. All learn of its death."""
    comm.broadcast(None if RANK else torch.ones(1).to(gpu)).item()
    if RANK == 2:
        os._exit(0)
    nccl.EXIT_GRACE = 1
    with pytest.raises(SpmdError, match="rank 2 has died or exited"):
        comm.broadcast(None if RANK else torch.ones(1).to(gpu))


@pytest.mark.parametrize(("script", "count"), [(sends_last, 2), (leaves_early, 2), (stays_long, 2), (dies, 3)])
def test_every_rank_ends_well(tmp_path, script, count):
    for rank in launch(__file__, count, tmp_path, script.__name__, timeout=200):
        assert rank.exit_code == 0, rank.log[-3000:]


@pytest.mark.skipif(not mock_cuda.ACTIVE, reason="needs mock GPUs")
def test_a_rank_opens_few_sockets():
    """It is one of 1,024, with ten neighbours in the default group and ten in the groups of its mesh."""
    script = Path(__file__).parents[2] / "benchmarks" / "sockets.py"
    done = subprocess.run([sys.executable, script, "1024"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    assert 20 < int(done.stdout.split()[-1]) <= 40


if __name__ == "__main__":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    globals()[sys.argv[1]](torch.device("cuda", torch.cuda.current_device()))
