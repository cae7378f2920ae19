"""What a rank launches, and in which order. Only mock GPUs can tell."""

import os
import subprocess
import sys

import mock_cuda
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.passes import bucket_gradients
from spmd_compiler.runtime import nccl
from spmd_compiler.runtime.world import join_world
from spmd_compiler.torch_private import combo_kernels, gloo

pytestmark = pytest.mark.skipif(not mock_cuda.ACTIVE, reason="needs mock GPUs")


@pytest.fixture(autouse=True)
def nccl_has_not_started(monkeypatch):
    """The mock's NCCL reads no variable, so each test can be a fresh process."""
    monkeypatch.setenv(nccl.ORDER_VARIABLE, "1")
    torch.compiler.reset()


def third_step(function, x, **options):
    compiled = torch.compile(function, backend="spmd", options={"shard": -1, "strict": True} | options)
    for _ in range(3):
        if isinstance(compiled, nn.Module):
            compiled.zero_grad()
        with mock_cuda.tracing() as trace:
            compiled(x).sum().backward()
    return trace


@pytest.mark.parametrize("name", ["convnext", pytest.param("resnet", marks=pytest.mark.short), "unet3d"])
def test_convolutions_run_as_under_plain_inductor(name):
    from launches import SMALL_SLABS, convolutions, layout_copies, trace_step

    plain, ours = (trace_step(SMALL_SLABS[name], ranks) for ranks in (None, 8))
    expected = without_weight_gradients(convolutions(plain))
    if name == "unet3d":  # apart from the one with a single input channel, its convolutions run channels-last
        expected = {
            (*call[:3], call[3] if call[1] == "8x1x3x3x3" else "channels_last_3d"): n for call, n in expected.items()
        }
    assert convolutions(ours) == expected
    assert not layout_copies(ours)


def without_weight_gradients(convolutions):
    """In half precision, those are our own."""
    return {call: count for call, count in convolutions.items() if call[0] != "weight"}


def test_in_float32_a_halo_returns_while_the_weight_s_gradient_is_computed():
    from launches import SMALL_SLABS, trace_step

    ours = trace_step(SMALL_SLABS["unet3d"], 8, half=False)
    steps = [event for event in ours if event.kind in ("launch", "wait") or event.name.startswith("convolution")]
    halos = [at for at, event in enumerate(steps) if event.kind == "aten" and event.details[1] == "input"]
    assert halos
    for at in halos:
        following = steps[at + 1 :]
        assert following[0].kind == "launch" and following[0].details[1].startswith("send")
        awaited = following.index(mock_cuda.Event("wait", following[0].name, following[0].details[:1]))
        assert any(event.kind == "aten" and event.details[1] == "weight" for event in following[:awaited])


@pytest.mark.parametrize(
    ("name", "messages", "peak_gibibytes"),
    [
        ("unet3d", 11, 3.2),
        pytest.param("convnext", 25, 2.1, marks=pytest.mark.slow),
        pytest.param("resnet", 42, 1.6, marks=pytest.mark.slow),
    ],
)
def test_a_rank_launches_few_more_kernels_than_plain_inductor(name, messages, peak_gibibytes):
    from launches import SLABS, trace_step

    plain, before = trace_step(SLABS[name], None), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ours = trace_step(SLABS[name], 8)
    assert torch.cuda.max_memory_allocated() - before <= peak_gibibytes * 2**30
    assert len(ours.of("launch")) <= messages
    assert ours.written_bytes <= 1.1 * plain.written_bytes
    # The kernels of a weight's gradient stand for those inside cuDNN, which no trace shows.
    ours = mock_cuda.Trace(event for event in ours if event.kind != "triton" or event.name.startswith("triton_"))
    assert len(ours.of("triton")) <= 1.25 * len(plain.of("triton"))
    assert not [event for event in ours.of("aten") if event.name.startswith("sum")]


@pytest.mark.parametrize(
    "compile",
    [
        pytest.param(lambda model: torch.compile(model, backend="spmd"), id="bare", marks=pytest.mark.short),
        pytest.param(lambda model: spmd_compiler.compile(model, mode="reduce-overhead"), id="CUDA graphs"),
        pytest.param(lambda model: spmd_compiler.compile(model, compile_after=100), id="op by op"),
    ],
)
def test_a_steady_step_waits_only_for_what_precedes_its_kernels(compile):
    """And only once they are all launched, so the GPU has work meanwhile."""
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3)).cuda()
    x = torch.zeros(1, 2, 64, 300).cuda()
    with mock_cuda.playing(1, 3):
        compiled = compile(model)
        for _ in range(4):
            model.zero_grad()
            with mock_cuda.tracing() as forward:
                loss = compiled(x).sum()
            with mock_cuda.tracing() as backward:
                loss.backward()
    for trace in (forward, backward):
        assert not trace.of("synchronize", "to_host")
        work = [at for at, event in enumerate(trace) if event.kind == "replay" or event.name.startswith("convolution")]
        waits = [at for at, event in enumerate(trace) if event.kind == "host_wait"]
        assert waits and min(waits) > max(work)
        for at in waits:
            assert mock_cuda.Event("record", trace[at].name) not in trace[min(work) : at]


def test_large_kernels_are_not_joined():
    """Joined, both results would be allocated at once, and share one block size."""
    x = torch.zeros(2, 3 * combo_kernels.SMALL).cuda()
    with mock_cuda.playing(1, 3), mock_cuda.tracing() as trace:
        compiled = spmd_compiler.compile(lambda x, y, a, b: (x.sin(), y.cos(), a.sin(), b.cos()), shard=-1)
        compiled(x, x + 1, torch.zeros(5).cuda(), torch.zeros(7).cuda())
    results = [event.details[1:] for event in trace.of("triton")]
    assert any({"float32:5", "float32:7"} <= set(each) for each in results)
    assert not any("float32:5" in each and f"float32:{2 * combo_kernels.SMALL}" in each for each in results)


def test_a_channels_last_volume_is_not_copied():
    from launches import convolutions, layout_copies, trace_step
    from slabs import Slab

    def stack():
        return nn.Sequential(*(nn.Conv3d(8, 8, 3, padding=1) for _ in range(3))).to(
            memory_format=torch.channels_last_3d
        )

    plain, ours = (trace_step(Slab(stack, (1, 8, 6, 6, 10)), ranks) for ranks in (None, 3))
    assert convolutions(ours) == without_weight_gradients(convolutions(plain))
    assert layout_copies(ours) <= layout_copies(plain)


def test_sends_do_not_grow_with_the_ranks():
    from launches import SMALL_SLABS, trace_step

    few, many = (trace_step(SMALL_SLABS["convnext"], ranks).calls("send") for ranks in (8, 1024))
    assert few == many and len(few) == 8
    assert all(size and peer in (0, 2) for size, peer in few)


def in_flight(trace):
    """For each launch, its communicator and kind, and the communicators that still have calls to be awaited."""
    launched, found = {}, []
    for event in trace.of("launch", "wait"):
        if event.kind == "launch":
            found.append((event.name, event.details[1].split(":")[0], set(launched)))
            launched[event.name] = event.details[0]
        elif launched.get(event.name) == event.details[0]:
            del launched[event.name]
    assert not launched
    return found


def heavy_stack():
    """Each weight fills a bucket."""
    width = round((max(bucket_gradients.GROWTH_ON_GPUS) * bucket_gradients.BUCKET_BYTES / 4 / 9) ** 0.5) + 1
    model = nn.Sequential(*(nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(4)))
    return model.cuda(), torch.zeros(1, width, 12, 12).cuda()


def test_a_halo_passes_a_bucket():
    with mock_cuda.playing(1, 3):
        launches = in_flight(third_step(*heavy_stack()))
    (halos,), (buckets,) = ({name for name, kind, _ in launches if kind == each} for each in ("send", "all_reduce"))
    assert halos != buckets
    assert any(buckets in busy for _, kind, busy in launches if kind == "send")


def test_without_launch_order_communicators_take_turns(monkeypatch):
    monkeypatch.setenv(nccl.ORDER_VARIABLE, "0")
    with mock_cuda.playing(4, 9):
        launches = in_flight(third_step(*heavy_stack(), mesh=(3, 3), shard=(-2, -1)))
    assert len({name for name, _, _ in launches}) == 3
    assert all(busy <= {name} for name, _, busy in launches)


def test_launch_order_is_requested_only_before_nccl_starts():
    script = """if True:
        import os, mock_cuda, torch, torch.distributed as dist
        from spmd_compiler.runtime import nccl
        with mock_cuda.playing(0, 2):
            print(nccl.request_launch_order(), os.environ.pop(nccl.ORDER_VARIABLE))
            dist.all_reduce(torch.zeros(1).cuda())
            print(nccl.request_launch_order())
        with mock_cuda.playing(0, 2):
            print(nccl.request_launch_order())
    """
    environment = {name: value for name, value in os.environ.items() if name != nccl.ORDER_VARIABLE}
    done = subprocess.run([sys.executable, "-"], input=script, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "1", "False", "False"], done.stderr


def test_graphs_are_released_before_their_communicators_end():
    with mock_cuda.playing(1, 3):
        model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 3)).cuda()
        step = third_step(model, torch.zeros(1, 2, 30).cuda(), mode="reduce-overhead")
        with mock_cuda.tracing() as ending:
            dist.group.WORLD.shutdown()
    assert len(step.of("replay")) == 2 and not step.of("capture", "triton")
    assert [event.kind for event in ending.of("release", "destroy")] == ["release"] * 2 + ["destroy"] * 2


@torch.library.custom_op("launches::explode", mutates_args=())
def explode(x: torch.Tensor) -> torch.Tensor:
    raise torch.OutOfMemoryError("no room")


explode.register_fake(torch.empty_like)
spmd_compiler.register_rule(explode, "hw->hw")


def test_after_a_fault_all_communicators_are_aborted_together(monkeypatch):
    monkeypatch.setattr(gloo, "has_hung_up", lambda rank: False)
    with mock_cuda.playing(0, 4), mock_cuda.tracing() as trace, pytest.raises(SpmdError, match="no room"):
        try:
            third_step(explode, torch.zeros(8, 8).cuda(), mesh=(2, 2), shard=(0, 1))
        finally:
            join_world().close()  # as at exit, where none must be aborted again
    assert len(trace.of("init")) == 4
    assert [event.kind for event in trace.of("abort", "aborted")] == ["abort"] * 4 + ["aborted"] * 4


@pytest.mark.parametrize("compile_after", [0, 1])
def test_cudnn_gets_an_aligned_mask_from_inductor_and_op_by_op(compile_after):
    """The mock refuses any other. A row of 64 keys needs no padding, and it starts 2 bytes after an aligned address."""
    x, mask = torch.zeros(1, 1, 256, 64).half().cuda().requires_grad_(), torch.zeros(1, 1, 1, 257).half().cuda()

    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x * 0.5, x.cos(), mask[..., 1:])

    with mock_cuda.playing(1, 4), sdpa_kernel(SDPBackend.CUDNN_ATTENTION), mock_cuda.tracing() as trace:
        spmd_compiler.compile(attend, shard=2, strict=True, compile_after=compile_after)(x).sum().backward()
    assert sum("cudnn_attention" in event.name for event in trace.of("aten")) == 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_keeps_only_its_mask(dtype):
    x = torch.zeros(2, 8, 64, 300, dtype=dtype).cuda().requires_grad_()
    with mock_cuda.playing(1, 3):
        trace = third_step(lambda x: F.dropout(x.sin(), 0.25).cos().sum(-1), x)
    stored = [each.split(":") for event in trace.of("triton") for each in event.details[1:]]
    assert {kind for kind, size in stored if int(size) >= x.numel() / 3} <= {"bool", str(dtype).removeprefix("torch.")}
    assert sum(int(size) >= x.numel() / 3 for _, size in stored) <= 3  # the mask, the gradient, and that gathered


def test_a_causal_video_convolution_writes_its_frames_once():
    """The cached frames and the new ones go straight into the window, which needs no padded copy."""

    def convolve(x, cache, weight):
        return F.conv3d(F.pad(torch.cat([cache, x.sin()], 2), [1] * 4), weight)

    x, cache, weight = (
        torch.zeros(shape).half().cuda() for shape in ((1, 8, 4, 64, 600), (1, 8, 2, 64, 600), (8, 8, 3, 3, 3))
    )
    with mock_cuda.playing(1, 3):
        mesh = init_device_mesh("cuda", (3,))
        x, cache = (DTensor.from_local(each, mesh, [Shard(4)]) for each in (x, cache))
        compiled = spmd_compiler.compile(convolve, strict=True, check="first")
        for _ in range(2):
            with mock_cuda.tracing() as trace:
                y = compiled(x, cache, weight)
    window, result = x.to_local().nbytes + cache.to_local().nbytes, y.to_local().nbytes
    assert sum(int(event.details[0]) for event in trace.of("triton")) <= 1.05 * window + result
