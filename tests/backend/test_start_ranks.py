"""Warm starts and cache artifacts on two real ranks: what they spare, and that nothing stale ever runs."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compiles import matches_eager, split
from ranks import Scenarios, torchrun
from torch import nn
from torch._inductor.utils import clear_caches
from torch.compiler._cache import CacheArtifactManager

import spmd_compiler
from spmd_compiler.executors import live
from spmd_compiler.planner import cache

scenario = Scenarios()
SHAPES = [(1, 2, 5, 20)]


class Model(nn.Module):
    def __init__(self, factor=2.0, shift=1, breaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.factor, self.breaks = nn.Conv2d(2, 2, 3, padding=1).double(), factor, breaks
        self.register_buffer("table", (torch.arange(20) + shift).clamp_max(19))

    def forward(self, x):
        y = self.conv(x)[..., self.table] * self.factor
        if self.breaks:
            torch._dynamo.graph_break()
            return F.avg_pool2d(y.cos(), 3, 1)
        return y


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder):
        CacheArtifactManager.clear()
        yield Path(folder)


def start(model, shapes=SHAPES, place=split, **options):
    """Run as a new process would, which has only the cache folder."""
    torch.compiler.reset()
    clear_caches()
    live._shared.clear()
    return matches_eager(spmd_compiler.compile(model, **options), model, shapes, place)


def is_warm(work):
    return work.programs and not (work.plans or work.generated or work.warnings)


@scenario
def a_warm_start_and_one_from_artifacts_plan_nothing():
    with new_folder():
        assert start(Model(breaks=True)).generated == 4
        CacheArtifactManager.clear()  # what a warm start saves must be complete too
        assert is_warm(start(Model(breaks=True)))
        artifacts, _ = torch.compiler.save_cache_artifacts()
    with new_folder():
        torch.compiler.load_cache_artifacts(artifacts)
        assert is_warm(start(Model(breaks=True)))


@scenario.slow
def a_general_program_starts_warm_at_any_size():
    model, shapes = nn.Conv2d(2, 2, 3, padding=1).double(), [(1, 2, 5, 20), (1, 2, 7, 26)]
    with new_folder():
        start(model, shapes, dynamic=True)
        artifacts, _ = torch.compiler.save_cache_artifacts()
    with new_folder() as folder:
        torch.compiler.load_cache_artifacts(artifacts)
        assert is_warm(start(model, shapes, dynamic=True))
        work = start(model, [(1, 2, 6, 33)], dynamic=True)
        assert work.plans and not (work.generated or work.warnings)
        cut_short(folder / "aotautograd")  # the record is left, and names a program that is gone
        assert start(model, shapes, dynamic=True).general


def cut_short(folder):
    files = [each for each in folder.rglob("*") if each.is_file()]
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@scenario.slow
def nothing_stale_runs():
    """Each start is compared with eager mode, and each change must lead to a new plan."""

    def as_another_version():
        with mock.patch.object(cache, "_source_digest", lambda: "another"):
            return start(Model())

    changes = {
        "the model's code": lambda: start(Model(factor=3.0)),
        "the contents of an index table": lambda: start(Model(shift=4)),
        "the options": lambda: start(Model(), kernels=False),
        "the inputs' sizes or types": lambda: start(Model(), [(1, 2, 7, 20)]),
        "the version of spmd-compiler": as_another_version,
    }
    with new_folder() as folder:
        start(Model())
        artifacts, _ = torch.compiler.save_cache_artifacts()
        for change in changes.values():
            work = change()
            assert work.plans and not work.warnings
        for part in ("spmd", "aotautograd", "fxgraph"):
            cut_short(folder / part)
            assert start(Model()).plans
            assert is_warm(start(Model()))
    with new_folder():
        torch.compiler.load_cache_artifacts(artifacts)
        for cause, change in changes.items():
            (warning,) = change().warnings
            assert f"What differs: {cause}." in warning


@scenario.slow
def another_mesh_is_another_program():
    def on(mesh):
        return start(Model(), place=lambda x: x, mesh=mesh, shard=(-2, -1))

    with new_folder():
        on((1, 2))
        artifacts, _ = torch.compiler.save_cache_artifacts()
        assert on((2, 1)).plans
    with new_folder():
        torch.compiler.load_cache_artifacts(artifacts)
        (warning,) = on((2, 1)).warnings
        assert "What differs: the mesh." in warning


@scenario.slow
def the_backward_of_a_custom_op_may_change():
    """Torch's own key has only the op's name."""
    slope = [2.0]
    double = torch.library.custom_op("tests::double", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor")
    double.register_fake(torch.empty_like)
    double.register_autograd(lambda _, grad: slope[0] * grad)

    class Calling(nn.Module):
        def forward(self, x):
            return double(x.sum(-1))

    with new_folder():
        start(Calling())
        slope[0] = 5.0
        start(Calling())


results = scenario.fixture(2)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


JOB = """
import pathlib, sys, torch
from torch._dynamo.utils import counters

def step():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3, 2, 1), torch.nn.BatchNorm2d(2))
    compiled, images = torch.compile(model, backend="spmd"), [torch.randn(1, 2, 6, width) for width in (64, 80)]
    results = list(map(compiled, images))
    sum(y.square().mean() for y in results).backward()
    return results, list(map(model, images))

file = pathlib.Path(sys.argv[2])
if sys.argv[1] == "ahead":
    import spmd_compiler
    file.write_bytes(spmd_compiler.compile_ahead(step, mesh=4))
else:
    assert "spmd_compiler" not in sys.modules
    torch.compiler.load_cache_artifacts(file.read_bytes())
    torch.testing.assert_close(*step())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2 and not counters["inductor"]["fxgraph_cache_miss"]
"""


@pytest.mark.ranks
@pytest.mark.slow
def test_one_process_compiles_ahead_for_four(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "ahead"), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, script, "ahead", tmp_path / "programs"], env=settings, check=True, timeout=600)
    job = torchrun(4, script, "run", tmp_path / "programs", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "job"))
    assert job.returncode == 0, job.stderr[-3000:]
    assert "What differs" not in job.stderr


@pytest.mark.parametrize(
    ("step", "mesh", "words"),
    [(None, 2, "takes a function"), (print, 0, "without ranks"), (print, 2, "nothing to save")],
)
def test_compile_ahead_refuses(step, mesh, words):
    CacheArtifactManager.clear()
    with pytest.raises(spmd_compiler.SpmdError, match=words):
        spmd_compiler.compile_ahead(step, mesh)
    assert not dist.is_initialized()


if __name__ == "__main__":
    scenario.main()
