"""CUDA in one process. These run on a GPU and on mock GPUs."""

import contextlib
import dataclasses
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from convnext import ConvNeXt
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend

import spmd_compiler
from spmd_compiler.executors import simulator
from spmd_compiler.local import own_ops
from spmd_compiler.local.local_op import LocalOp, ShardInfo
from spmd_compiler.options.machines import PRESETS, machine_for
from spmd_compiler.rules.builtin import randomness
from spmd_compiler.runtime.checks.checksums import ExactChecksum, TolerantChecksum
from spmd_compiler.sharding.chunk_layouts import chunk_layout
from spmd_compiler.testing import check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_simulator():
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(3, 1), ConvNeXt([1, 1], [8, 72], 5))
    x = torch.randn(2, 3, 36, 60, dtype=torch.float64)
    report = check(model.double().cuda(), x.cuda(), mesh=3, shard=-1, strict=True)
    assert any(each.kind == "halo" for each in report.plan.collectives)


KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@pytest.mark.parametrize(
    ("kernel", "form", "channels"),
    [(kernel, form, 64) for kernel in KERNELS for form in ("full", "causal")]
    + [("flash", "causal", 60), ("efficient", "masked", 64), ("cudnn", "masked", 64)],
)
@pytest.mark.parametrize("heads", [2, 3])
def test_attention_runs_each_fused_kernel_once(monkeypatch, kernel, form, channels, heads):
    """Three heads go to a rank each, and the keys of two go round a ring. Causal blocks move in fewer bytes."""
    seen = (torch.rand(1, 210) > 0.3).cuda()
    x = torch.randn(1, heads, 210, channels, dtype=torch.float16).cuda().requires_grad_()

    def attend(x):
        mask = seen.expand(210, -1) | seen.T if form == "masked" else None
        return F.scaled_dot_product_attention(x.sin(), x * 0.5, x.cos(), mask, is_causal=form == "causal")

    calls, call = [], simulator._call
    monkeypatch.setattr(simulator, "_call", lambda op, *rest: calls.append((str(op), call(op, *rest))) or calls[-1][1])
    with sdpa_kernel(KERNELS[kernel]):
        check(attend, x, mesh=3, shard=2)
    fused = [name.split(".")[1] for name, _ in calls if "attention" in name]
    blocks = 6 if form == "causal" else 3 if (heads, form) == (3, "full") else 9
    name = f"_scaled_dot_product_{kernel}_attention"
    assert fused == [name] * blocks + [f"{name}_backward"] * blocks
    assert form == "masked" or not [x for _, x in calls if isinstance(x, torch.Tensor) and x.shape[-2:] == (70, 70)]


@pytest.mark.parametrize("kernel", ["cudnn", "efficient"])
@pytest.mark.parametrize(("tokens", "rows"), [(200, 200), (200, 1), (194, 1)])
def test_a_ranks_part_of_a_mask_is_aligned(kernel, tokens, rows):
    """It starts wherever the rank's tokens do. With 194 tokens the last rank has 47, and the others 49."""
    x = torch.randn(1, 1, tokens, 64, dtype=torch.float16).cuda().requires_grad_()
    mask = torch.randn(1, 1, rows, 200, dtype=torch.float16).cuda()[..., :tokens]
    with sdpa_kernel(KERNELS[kernel]):
        check(lambda x: F.scaled_dot_product_attention(x.sin(), x * 0.5, x.cos(), mask), x, mesh=4, shard=2)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_sums_of_a_run_of_queries_are_aligned(kernel):
    """With one head, a slice of them is contiguous, and so would not be copied."""

    def attend(grid):
        x = grid.flatten(2, 3)
        return F.scaled_dot_product_attention(x.sin(), x * 0.5, x.cos(), is_causal=True)

    with sdpa_kernel(KERNELS[kernel]):
        check(attend, torch.randn(1, 1, 2, 10, 64, dtype=torch.float16).cuda().requires_grad_(), mesh=2, shard=3)


def test_the_default_machine_is_this_one(monkeypatch):
    def machine(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return spmd_compiler.explain(torch.sin, torch.ones(4, 64).cuda(), mesh=16).machine

    for name, major, memory in (("nvlink", 8, 24 << 30), ("h100", 9, 141 << 30)):
        properties = types.SimpleNamespace(major=major, minor=0, total_memory=memory)
        with mock.patch("torch.cuda.get_device_properties", return_value=properties):
            assert machine_for(torch.device("cuda")) == dataclasses.replace(PRESETS[name], memory=memory)
    alone = machine(WORLD_SIZE="16", LOCAL_WORLD_SIZE="16")
    assert (alone.memory, alone.ranks_per_node) == (torch.cuda.get_device_properties().total_memory, None)
    assert machine(LOCAL_WORLD_SIZE="4").ranks_per_node == 4


@contextlib.contextmanager
def as_last_rank(ranks):
    torch.compiler.reset()
    dist.init_process_group("fake", store=dist.HashStore(), rank=ranks - 1, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_global_indices_pass_32_bits(device):
    """The last of 64x64 ranks holds 4x4 pixels of each plane, out of 5e9 elements in all."""
    shape, mesh = (1, 1, 320, 4036, 4036), (64, 64)
    with torch.random.fork_rng([0]):
        seed = own_ops.seed(torch.device(device)).cpu()

    def indices(x):
        counted = torch.arange(320, device=x.device).view(-1, 1, 1) * 4036**2 + torch.zeros_like(x, dtype=torch.int64)
        drawn = torch.rand_like(x) * (x >= 0)
        return drawn, F.max_pool3d(x, (2, 1, 1), return_indices=True)[1], x.argmax(), counted

    local = torch.arange(320 * 16.0, device=device).view(1, 1, 320, 4, 4)
    with as_last_rank(64 * 64):
        strides = torch.empty(shape, device="meta").stride()
        x = DTensor.from_local(local, init_device_mesh(device, mesh), [Shard(3), Shard(4)], shape=shape, stride=strides)
        drawn, pooled, largest, counted = (y.to_local().cpu() for y in spmd_compiler.compile(indices, strict=True)(x))
    tile = ShardInfo(shape, torch.float32, torch.device("cpu"), chunk_layout(shape, (3, 4), mesh), (63, 63))
    arguments = {"seed": seed, "start": 0, "size": list(shape), "dtype": torch.float32}
    assert torch.equal(drawn, randomness.hash_indices(LocalOp(own_ops.uniform, arguments, {}, [tile])))
    planes, corner = torch.arange(320).view(-1, 1, 1) * 4036**2, torch.arange(4032, 4036)
    assert torch.equal(pooled[0, 0], planes[1::2] + corner[:, None] * 4036 + corner)
    assert largest == 320 * 4036**2 - 1
    assert torch.equal(counted[0, 0], planes.expand(-1, 4, 4))


@pytest.mark.parametrize("count", [70, 600_000])
def test_checksums_are_those_of_a_cpu(count):
    x = torch.randn(count)
    for each in (x, x.bfloat16(), x > 0, (x * 9).abs().to(torch.uint16), x.to(torch.complex64)):
        assert ExactChecksum([each.cuda(), each.cuda()]).read() == ExactChecksum([each, each]).read()
    assert abs(TolerantChecksum([x.cuda()]).read() - TolerantChecksum([x]).read()).max() < 0.01
