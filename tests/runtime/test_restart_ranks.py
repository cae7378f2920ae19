"""Three real ranks that make their process group anew, as an elastic job does, and the faults that call for it."""

import functools
import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import Scenarios, step
from small_models import convolutions
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.runtime.world import join_world
from spmd_compiler.testing.comparison import compare

scenario = Scenarios()
PROCESS = int(os.environ.get("RANK", 0))
generations = itertools.count()


@functools.cache
def store():
    return dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 3, PROCESS == 0, timedelta(seconds=600))


def regroup(*processes):
    """Ranks are numbered in this order. Returns whether this process is one."""
    own = dist.PrefixStore(f"generation {next(generations)}", store())
    own.set(f"left {PROCESS}", "")
    own.wait([f"left {each}" for each in range(3)])
    if dist.is_initialized():
        dist.destroy_process_group()
    if PROCESS in processes:
        rank, timeout = processes.index(PROCESS), timedelta(seconds=240)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=len(processes), timeout=timeout)
    return PROCESS in processes


def bare(model, **options):
    return torch.compile(model, backend="spmd", options={"shard": -1} | options)


def op_by_op(model, **options):
    return spmd_compiler.compile(model, compile_after=1000, **options)


def image():
    return torch.randn(1, 2, 3, 7, dtype=torch.float64)


def follows_the_group(compile):
    regroup(0, 1, 2)
    model, x = convolutions(2, 2), image()
    compiled = compile(model)
    for processes in ((0, 2, 1), (2, 0), (0, 1, 2)):
        pending = compiled(x) if dist.is_initialized() else None
        if regroup(*processes):
            if pending is not None:
                with pytest.raises(SpmdError, match="process group that has been destroyed"):
                    pending.sum().backward()
            compare(step(compiled, model, x), step(model, model, x))


def refuses_an_old_mesh(compile):
    regroup(0, 1, 2)
    model, x, mesh = convolutions(2, 2), image(), init_device_mesh("cpu", (3,))
    compiled = compile(model, mesh=mesh)
    compiled(x)
    regroup(0, 2, 1)  # the first rank keeps its place
    with pytest.raises(SpmdError, match="Make the mesh anew"):
        compiled(x)
    torch.testing.assert_close(compile(model, mesh=init_device_mesh("cpu", (3,)))(x), model(x))


class Remembers(nn.Module):
    past = 0

    def forward(self, x):
        self.past = x + self.past
        return self.past.roll(1, -1)


def refuses_old_state(compile):
    def split(x):
        return distribute_tensor(x, init_device_mesh("cpu", (3,)), [Shard(3)], src_data_rank=None)

    for given in (torch.clone, split):
        regroup(0, 1, 2)
        model, x = Remembers(), image()
        compiled = compile(model, shard=-1)
        compiled(given(x))
        regroup(0, 2, 1)
        with pytest.raises(SpmdError, match="process group that has been destroyed"):
            compiled(given(x))
        model.past = 0
        y = compiled(given(x) * 2)
        assert torch.equal(y.full_tensor() if given is split else y, 2 * x.roll(1, -1))


def refuses_overlapping_threads(compile, backward=False):
    for winner in (0, 1):
        refuses_the_later_thread(compile, backward, winner)


def refuses_the_later_thread(compile, backward, winner):
    """They overlap on the first rank alone: the others hold back until one of its threads has been refused.

    `winner` is the job that waits for them there. They begin with job 0, so job 1 is also the wrong call to meet.
    """
    regroup(0, 1, 2)
    model, x = convolutions(2, 2), image()
    compiled, refusal = compile(model), f"refused {next(generations)}"
    jobs = [compiled(x).sum().backward if backward else functools.partial(compiled, x) for _ in range(2)]
    checker = join_world().checker_of(None)
    checks = checker.checks

    def run(job):
        if PROCESS:
            store().wait([refusal])
        while PROCESS == 0 and job is not jobs[winner] and checker.checks == checks:
            time.sleep(0.01)
        try:
            job()
            compiled(x)
        except SpmdError as error:
            store().set(refusal, "")
            return str(error)

    with ThreadPoolExecutor(2 if PROCESS == 0 else 1) as pool:
        outcomes = list(pool.map(run, jobs))
    assert all("Two threads" in str(outcome) for outcome in outcomes), outcomes
    regroup(0, 1, 2)
    torch.testing.assert_close(compiled(x), model(x))


@scenario
def op_by_op_follows_the_group():
    follows_the_group(op_by_op)
    refuses_an_old_mesh(op_by_op)
    refuses_old_state(op_by_op)


@scenario
def op_by_op_refuses_threads():
    refuses_overlapping_threads(op_by_op)
    refuses_overlapping_threads(op_by_op, backward=True)


@scenario.slow
def the_bare_backend_follows_the_group():
    follows_the_group(bare)
    refuses_an_old_mesh(bare)


@scenario.slow
def a_graph_follows_the_group():
    follows_the_group(functools.partial(spmd_compiler.compile, shard=-1))
    refuses_old_state(spmd_compiler.compile)


@scenario.slow
def graphs_refuse_threads():
    refuses_overlapping_threads(bare)
    refuses_overlapping_threads(bare, backward=True)
    refuses_overlapping_threads(functools.partial(spmd_compiler.compile, shard=-1))


results = scenario.fixture(3)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_three_ranks(results, name):
    for rank in results:
        rank.require_success(name)


@pytest.mark.slow
def test_a_rank_starts_without_a_cache_folder():
    environment = os.environ | {"RANK": "1", "TORCHINDUCTOR_CACHE_DIR": f"{__file__}/cache"}
    command = [sys.executable, "-c", "import spmd_compiler"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "cache folder cannot be written" in done.stderr, done.stderr


if __name__ == "__main__":
    scenario.main(backend=None)
