"""CUDA on real processes, with GPUs or mock GPUs. Where there are too few, ranks share them."""

import contextlib
import copy
import itertools
import os
import time
from unittest import mock

import gradient_scripts
import mock_cuda
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compiles import matches_eager, split
from ranks import Scenarios, assert_identical_on_all_ranks, launch, step
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.nn.attention import SDPBackend, sdpa_kernel

import spmd_compiler
from spmd_compiler import SpmdError, comm, register_rule
from spmd_compiler.kernels import depthwise
from spmd_compiler.options.parse import parse_options
from spmd_compiler.runtime import nccl, process_groups
from spmd_compiler.runtime.world import join_world
from spmd_compiler.testing.comparison import compare

GPUS, RANK = torch.cuda.device_count(), int(os.environ.get("RANK", 0))
GPU = torch.device("cuda", RANK % max(GPUS, 1))
pytestmark = [pytest.mark.ranks, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
nccl_alone, others = Scenarios(), Scenarios()


def spmd(model, **options):
    return torch.compile(model, backend="spmd", options={"shard": -1, "strict": True} | options)


def network():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 3, 2)).double()


def image():
    return torch.randn(1, 2, 9, 19, dtype=torch.float64)


def compare_with_a_cpu(call, model, reference, x):
    got = step(call, model, x.to(GPU))
    compare({name: value.cpu() for name, value in got.items()}, step(reference, reference, x))


@nccl_alone.short
def trains(**options):
    reference = network()
    model = copy.deepcopy(reference).to(GPU)
    compare_with_a_cpu(spmd(model, **options), model, reference, image().requires_grad_())
    assert_identical_on_all_ranks([parameter.grad for parameter in model.parameters()])


@nccl_alone
def trains_depthwise_convolutions():
    """In float32, the gradients of their weights are our own. The first one's input needs none."""
    layers = [nn.Conv2d(4, 4, 7, padding=padding, groups=4) for padding in (3, (2, 0))]
    reference = nn.Sequential(layers[0], nn.Tanh(), layers[1]).to(memory_format=torch.channels_last)
    model, x = copy.deepcopy(reference).to(GPU), torch.randn(2, 4, 5, 29).to(memory_format=torch.channels_last)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        torch._inductor.utils.fresh_cache(),
        mock.patch.object(depthwise, "weight_gradient", wraps=depthwise.weight_gradient) as used,
    ):
        compare_with_a_cpu(spmd(model), model, reference, x)
    assert {call.kwargs["padding"][0] for call in used.call_args_list} == {2, 3}


@nccl_alone
def trains_op_by_op_and_across_a_break():
    reference = network()
    reference[1].register_forward_hook(lambda _, args, y: y * 2 if y.max() > 0 else y)
    model = copy.deepcopy(reference).to(GPU)
    compiled = spmd_compiler.compile(model, shard=-1, strict=True, compile_after=2)
    for _ in range(3):
        compare_with_a_cpu(compiled, model, reference, image().requires_grad_())
        assert_identical_on_all_ranks([parameter.grad for parameter in model.parameters()])
    torch.manual_seed(RANK)
    noisy = spmd_compiler.compile(lambda x: F.dropout(x) + torch.rand(()), strict=True, compile_after=1)
    assert_identical_on_all_ranks([noisy(torch.ones(2, 18).to(GPU))])
    torch.manual_seed(0)


@nccl_alone
def one_program_serves_changing_sizes():
    model, shapes = network().to(GPU), [(1, 2, 9, 36), (1, 2, 11, 48), (1, 2, 13, 24), (1, 2, 9, 36)]
    for mode in (None, "reduce-overhead"):
        compiled = spmd_compiler.compile(model, strict=True, dynamic=True, mode=mode)
        work = matches_eager(compiled, model, shapes, split, device=GPU)
        assert (work.fixed, work.general) == (0, 1), work
    assert not counters["inductor"]["cudagraph_skips"]


@nccl_alone
def cuda_graphs_stay_in_step_when_only_one_shard_changes():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 3, padding=1)).to(GPU).double()
    compiled = spmd_compiler.compile(model, strict=True, dynamic=True, mode="reduce-overhead")
    shapes = [(1, 2, 9, width) for width in (35, 35, 35, 34, 34, 34, 35, 36, 34)]
    with mock_cuda.tracing() if mock_cuda.ACTIVE else contextlib.nullcontext() as trace:
        matches_eager(compiled, model, shapes, split, device=GPU)
    assert not trace or trace.of("replay")


@nccl_alone
def changing_sizes_in_half_precision():
    layers = nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 7, padding=3, groups=4)
    model, shapes = nn.Sequential(*layers).to(GPU, torch.bfloat16), [(1, 4, 9, 36), (1, 4, 11, 48), (1, 4, 13, 24)]
    compiled = spmd_compiler.compile(model, strict=True, dynamic=True)
    work = matches_eager(compiled, model, shapes, split, torch.bfloat16, GPU)
    assert (work.fixed, work.general) == (0, 1), work


@nccl_alone.short
def every_call_is_checked():
    """A GPU's checksums are compared at the end of the call that they belong to."""
    model, x = nn.Conv1d(2, 2, 3).to(GPU), torch.ones(1, 2, 9000).to(GPU)
    for compiled in (spmd(model), spmd_compiler.compile(model, shard=-1, compile_after=100)):
        for _ in range(3):
            compiled(x).sum().backward()
        with pytest.raises(SpmdError, match=r"(?s)different data: .* on rank 1.*call has run"):
            compiled(x + (RANK == 1))
        with pytest.raises(SpmdError, match=r"gradient of output 0 on rank 2"):
            compiled(x).mul(1 + (RANK == 2)).sum().backward()
        model.bias.data.mul_(-1 if RANK == 1 else 1)
        with pytest.raises(SpmdError, match=r"different weights: .*bias' on rank 1"), torch.no_grad():
            compiled(x)
        model.bias.data.mul_(-1 if RANK == 1 else 1)


@nccl_alone
def an_optimizer_in_the_backward_gets_no_wrong_gradient():
    model, x, steps = nn.Conv1d(2, 2, 3).to(GPU), torch.ones(1, 2, 12).to(GPU), []
    model.weight.register_post_accumulate_grad_hook(steps.append)
    compiled = spmd_compiler.compile(model, shard=-1, compile_after=100)
    for _ in range(3):
        compiled(x).sum().backward()
    with pytest.raises(SpmdError, match=r"gradient of output 0 on rank 2"):
        compiled(x).mul(1 + (RANK == 2)).sum().backward()
    assert len(steps) == 3


@nccl_alone
def gradients_of_features_and_idle_heads():
    """Autograd's own thread runs the compiled backward inside another, or replays the forward."""
    gradient_scripts.assert_equals_eager(gradient_scripts.retained_twice, spmd_compiler.compile, GPU)
    gradient_scripts.assert_equals_eager(
        gradient_scripts.idle_head, lambda model: spmd(model, mode="reduce-overhead"), GPU
    )
    gradient_scripts.assert_replay_repeats_random_numbers(spmd, GPU)


@nccl_alone
def autograds_thread_works_for_its_caller():
    def slope(x):
        return torch.autograd.grad(x.roll(1, 1).square().sum(), x)[0]

    x = torch.arange(16.0).view(2, 8).to(GPU).requires_grad_()
    assert torch.equal(spmd_compiler.compile(slope, compile_after=1)(x), 2 * x)
    model = spmd_compiler.compile(torch.sin, compile_after=100)
    x.register_hook(lambda _: 1 / 0)
    for _ in range(3):
        y = model(x)
        with pytest.raises(ZeroDivisionError):
            y.sum().backward()


@nccl_alone
def rounds_bfloat16_gradients_once():
    """All numbers are integers, whose sums are exact in float32. The reference rounds each op's float64 result."""

    def layers(x, first, second, third, rounded=lambda x: x):
        x = rounded(F.conv2d(rounded(x), rounded(first), padding=1))
        x = rounded(F.conv2d(rounded(F.max_pool2d(x, 3, 2, 1)), rounded(second), padding=1, groups=8))
        return rounded(F.conv_transpose2d(x, rounded(third), stride=2))

    def results(function, dtype, device):
        leaves = [x.to(device, dtype, memory_format=torch.channels_last).requires_grad_() for x in numbers]
        y = function(*leaves)
        y = y.full_tensor() if hasattr(y, "full_tensor") else y
        tangent = (torch.arange(y.numel()) % 31 - 15).view(y.shape).to(y)
        return [x.detach().cpu().double() for x in (y, *torch.autograd.grad(y, leaves, tangent))]

    shapes = {(1, 8, 6, 24): 9, (8, 8, 3, 3): 3, (8, 1, 3, 3): 2, (8, 2, 3, 3): 2}
    numbers = [torch.randint(-largest, largest + 1, shape) for shape, largest in shapes.items()]
    expected = results(lambda *leaves: layers(*leaves, lambda x: x.bfloat16().double()), torch.float64, "cpu")
    compiled = spmd_compiler.compile(layers, shard=-1, strict=True, compile_after=1)
    for _ in range(2):  # op by op, and compiled
        torch.testing.assert_close(results(compiled, torch.bfloat16, GPU), expected, rtol=0, atol=0)


@nccl_alone
def attends():
    """Each rank has a run of tokens in both rows of the grid."""

    def attend(grid):
        x = grid.flatten(2, 3)
        return F.scaled_dot_product_attention(x.sin(), x * 0.5, x.cos(), is_causal=True)

    x, nothing = torch.randn(1, 2, 2, 7, 8, dtype=torch.float16).to(GPU).requires_grad_(), nn.Identity()
    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        torch.compiler.reset()
        with sdpa_kernel(kernel):
            compare(step(spmd(attend, shard=3), nothing, x), step(attend, nothing, x))


@nccl_alone
def gathers():
    """Statistics, candidates and a whole output, op by op and compiled."""

    def function(x):
        return x.var(1), x.topk(2).values, x.sin()

    x, nothing = torch.randn(2, 60).to(GPU).requires_grad_(), nn.Identity()
    compiled = spmd_compiler.compile(function, shard=-1, strict=True, compile_after=1)
    for _ in range(2):
        compare(step(compiled, nothing, x), step(function, nothing, x))


@nccl_alone
def trains_sharded_weights():
    reference = nn.Sequential(nn.Conv2d(2, 36, 3), nn.Tanh(), nn.Conv2d(36, 36, 3)).double()
    model, x = copy.deepcopy(reference).to(GPU), image()
    spmd_compiler.shard_weights(model, x.to(GPU), shard=-1)
    assert model[2].weight.placements == (Shard(0),)
    spmd_compiler.compile(model, shard=-1, strict=True)(x.to(GPU)).square().sum().backward()
    reference(x).square().sum().backward()
    for got, wanted in zip(model.parameters(), reference.parameters()):
        part = spmd_compiler.local_slices(got.shape, got.device_mesh, got.placements)
        torch.testing.assert_close(got.grad.to_local().cpu(), wanted.grad[part])


@nccl_alone
def cpu_tensors_travel():
    whole = torch.arange(22.0).view(2, 11)
    part = comm.scatter(None if RANK else whole, dim=1)
    assert torch.equal(part, whole.chunk(dist.get_world_size(), 1)[RANK])
    assert torch.equal(comm.broadcast(comm.gather(part, dim=1)), whole)
    weight = nn.Parameter(torch.full((1, 2, 3), 1.0 + RANK))
    got = spmd(lambda x: F.conv1d(x * 2, weight), broadcast_weights=True)(whole[None])
    assert torch.equal(got, F.conv1d(whole[None] * 2, torch.ones(1, 2, 3)))


@nccl_alone
def cpu_draws_agree():
    torch.manual_seed(RANK)
    drawn = spmd(lambda x: (x * torch.rand(()) + torch.randn(2, 18).to(GPU), torch.rand(3)))(torch.ones(2, 18).to(GPU))
    assert_identical_on_all_ranks(drawn)
    assert [each.device.type for each in drawn] == ["cuda", "cpu"] and len(drawn[0].cpu().unique()) == 36


@nccl_alone
def unsigned_integers_travel():
    whole = [(torch.arange(26).view(2, 13) - 9).to(dtype) for dtype in (torch.uint16, torch.uint32, torch.uint64)]
    got = spmd(lambda first, *rest: [torch.where(first.float() > 3, x, x.roll(1, 1)) for x in (first, *rest)])(
        *(x.to(GPU) for x in whole)
    )
    for x, y in zip(whole, got):
        assert torch.equal(y.cpu().long(), torch.where(whole[0].float() > 3, x.long(), x.long().roll(1, 1)))
    assert torch.equal(comm.broadcast(None if RANK else whole[2].to(GPU)).cpu().long(), whole[2].long())


@nccl_alone.short
def cuda_graphs_stay_in_step():
    """The mock ends a rank that meets another's plain call, or another recording, in a replay."""
    reference = network()
    model = copy.deepcopy(reference).to(GPU)
    compiled, old_weights, replays = spmd(model, mode="reduce-overhead"), [], []
    for call in range(10):
        if (call, RANK) == (3, 1):
            torch.compiler.reset()
        if (call, RANK) == (6, 0):  # a weight at a new address makes this rank record again
            old_weights.append(model[0].weight.data)
            model[0].weight.data = model[0].weight.data.clone()
        torch.compiler.cudagraph_mark_step_begin()
        with mock_cuda.tracing() if mock_cuda.ACTIVE else torch.no_grad() as trace, torch.enable_grad():
            compare_with_a_cpu(compiled, model, reference, image())
        replays += [len(trace.of("replay"))] if trace else []
    assert not counters["inductor"]["cudagraph_skips"]
    assert replays in ([], [0, 2, 2, 0, 2, 2, 0, 2, 2, 2])


@others
def a_cpu_input_to_a_gpu_model():
    model = nn.Conv1d(1, 1, 3).to(GPU)
    x = torch.randn(1, 1, 12)
    torch.testing.assert_close(spmd(lambda x: model(x.to(GPU) * 2))(x), model(x.to(GPU) * 2), atol=1e-2, rtol=1e-2)
    assert "cuda:nccl" in dist.get_backend_config()


@nccl_alone.short
def from_a_loader_to_an_array():
    batches = [{"image": image(), "grade": torch.tensor(grade), "name": "scan"} for grade in range(3)]
    reference = network()
    model = spmd_compiler.compile(copy.deepcopy(reference).to(GPU), compile_after=9)
    for got, want in zip(spmd_compiler.distribute_loader(batches, -1), batches, strict=True):
        assert got["image"].to_local().device == got["grade"].device == GPU and got["grade"].item() == want["grade"]
        torch.testing.assert_close(model(got["image"]).sum().item(), reference(want["image"]).sum().item())
        if whole := comm.gather(got):
            assert torch.equal(whole["image"].cpu(), want["image"])
    source, expected = batches[0]["image"].numpy(), reference(batches[0]["image"]).detach()
    spmd_compiler.write_shards(target := 0 * expected.numpy(), model(spmd_compiler.distribute(source, -1)))
    torch.testing.assert_close(torch.from_numpy(target), expected)


@others
def data_goes_to_the_ranks_own_gpu():
    assert spmd_compiler.distribute(torch.ones(3), 0).to_local().device == GPU


@others
def comm_uses_the_ranks_own_gpu():
    assert comm.broadcast(None if RANK else torch.ones(3, device=GPU)).device == GPU


@others
def tiles_after_nccl_has_started():
    dist.all_reduce(torch.zeros(1, device=GPU))
    trains(mesh=(2, 2), shard=(-2, -1))


@others
def transposes():
    """Every rank trades with every other, which takes one call of torch's."""
    x, nothing = torch.randn(8, 14, dtype=torch.float64).to(GPU).requires_grad_(), nn.Identity()
    transform = spmd_compiler.compile(lambda x: torch.fft.rfft(x).abs(), shard=-1, strict=True, compile_after=1)
    compare(step(transform, nothing, x), step(lambda x: torch.fft.rfft(x).abs(), nothing, x))


@others
def sends_on_the_first_gpu():
    x = torch.arange(16.0).view(2, 8).to("cuda:0")
    assert torch.equal(spmd_compiler.compile(torch.roll, shard=-1, compile_after=1)(x, 1, 1), x.roll(1, 1))


@others
def plans_for_one_machine():
    """The ranks seem to be in nodes of different sizes."""
    os.environ["LOCAL_WORLD_SIZE"] = str(RANK + 1)
    options = process_groups.with_one_machine(parse_options({}), join_world().checker_of(None).peers)
    return str(options.machine_on(GPU))


@others
def shares_a_gpu():
    init_device_mesh("cuda", (2,))
    with pytest.raises(RuntimeError, match=r"Ranks 0 and 1 use the same GPU.*LOCAL_RANK"):
        spmd(torch.sin)(torch.ones(2, 8, device="cuda:0"))
    with pytest.raises(SpmdError, match="LOCAL_RANK"):
        comm.gather(torch.ones(2, device="cuda:0"), dim=0)


@torch.library.custom_op("cuda_faults::freeze", mutates_args=())
def freeze(x: torch.Tensor) -> torch.Tensor:
    time.sleep(45 * RANK)
    if RANK:
        os._exit(0)
    return x.clone()


freeze.register_fake(torch.empty_like)
register_rule(freeze, "hw->hw")


@others
def a_rank_freezes():
    spmd(lambda x: freeze(x).sum(), timeout=10)(torch.ones(2, 8).to(GPU)).item()


def run(directory, count, backend, *names, **environment):
    return launch(__file__, count, directory, *names, environment=lambda rank: {"BACKEND": backend, **environment})


@pytest.fixture(scope="module")
def with_nccl_alone(request, tmp_path_factory):
    return run(tmp_path_factory.mktemp("ranks"), 3, "nccl", *nccl_alone.selected(request))


@pytest.mark.parametrize("name", nccl_alone.cases())
def test_with_nccl_alone(with_nccl_alone, name):
    """The ranks end by destroying the group, while CUDA graphs still hold its calls."""
    for rank in with_nccl_alone:
        rank.require_success(name)


def require_success(ranks, *names):
    for rank, name in itertools.product(ranks, names):
        rank.require_success(name)


def test_over_gloo(tmp_path):
    """From three ranks on, a gather is an all-gather."""
    names = "gathers", "trains", "trains_sharded_weights"
    require_success(run(tmp_path, 3, "gloo", *names), *names)


@pytest.mark.parametrize(
    "scenario", ["a_cpu_input_to_a_gpu_model", "comm_uses_the_ranks_own_gpu", "data_goes_to_the_ranks_own_gpu"]
)
def test_a_group_of_our_making(tmp_path, scenario):
    require_success(run(tmp_path, 2, "", scenario), scenario)


def test_on_four_ranks(tmp_path):
    names = "tiles_after_nccl_has_started", "transposes"
    ranks = run(tmp_path, 4, "nccl", *names, "plans_for_one_machine")
    require_success(ranks, *names)
    assert len({rank["plans_for_one_machine"] for rank in ranks}) == 1


@pytest.mark.short
@pytest.mark.parametrize("allowed", ["0", "1"])
def test_two_nccl_ranks_on_one_gpu_of_one_host(tmp_path, allowed):
    is_taken = allowed == "1" and torch.cuda.nccl.version() >= nccl.FIRST_SHARING_VERSION
    name = "sends_on_the_first_gpu" if is_taken else "shares_a_gpu"
    for rank in run(tmp_path, 2, "", name, LOCAL_RANK="0", NCCL_HOSTID="one", NCCL_MULTI_RANK_GPU_ENABLE=allowed):
        assert "error" not in rank.outcomes[name], rank.outcomes


def test_nccls_watchdog_goes_by_our_timeout(tmp_path):
    # With an empty cache: on a hit, Inductor lengthens NCCL's next time-out by the compile time that it saved.
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    waiting, _ = run(tmp_path, 2, "nccl", "a_rank_freezes", **environment)
    assert "Timeout(ms)=10000" in waiting.log and waiting.exit_code


if __name__ == "__main__":
    if os.environ["BACKEND"]:
        torch.cuda.set_device(GPU)
    Scenarios(nccl_alone | others).main(os.environ["BACKEND"])
