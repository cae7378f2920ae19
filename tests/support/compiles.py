"""Counts what a step compiles and plans, and compares a compiled model with eager mode at several sizes."""

import contextlib
import copy
import dataclasses
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from ranks import step
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd_compiler.executors import rank_compiler
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.testing.comparison import compare


@dataclasses.dataclass
class Work:
    fixed: int = 0  # programs that were compiled or loaded
    general: int = 0
    plans: int = 0
    generated: int = 0  # forwards and backwards for which Inductor has generated code
    warnings: list = dataclasses.field(default_factory=list)

    @property
    def programs(self):
        return self.fixed + self.general


@contextlib.contextmanager
def counting():
    work, before = Work(), counters["inductor"]["fxgraph_cache_miss"]

    def counted(owner, name, field):
        original = getattr(owner, name)

        def call(*args, **kwargs):
            setattr(work, field, getattr(work, field) + 1)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    with (
        counted(rank_compiler._RankCompiler, "fixed", "fixed"),
        counted(rank_compiler, "Program", "general"),
        counted(Planner, "run", "plans"),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", UserWarning)
        yield work
    work.generated = counters["inductor"]["fxgraph_cache_miss"] - before
    work.warnings = [str(each.message) for each in caught]
    assert not any("symbolic sizes" in each for each in work.warnings), work.warnings


def split(x, dim=-1):
    mesh = init_device_mesh(x.device.type, (dist.get_world_size(),))
    return DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(dim % x.ndim)])


def matches_eager(compiled, model, shapes, place=lambda x: x, dtype=torch.float64, device="cpu", tolerance=None):
    """Take a step at each shape, beside a copy of the model. Return the work that the steps have caused."""
    with counting() as work:
        for shape in shapes:
            x, reference = torch.randn(shape, dtype=dtype).to(device).requires_grad_(), copy.deepcopy(model)
            got = step(lambda x: compiled(place(x)), model, x)
            expected = step(reference, reference, x)
            assert got.keys() == expected.keys()
            compare(got, expected, tolerance)
    return work
