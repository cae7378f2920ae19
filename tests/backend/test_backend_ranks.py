"""The backend on two real ranks, with gloo and Inductor, against one eager process."""

import copy
import ctypes
import gc
import itertools
import platform
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from convnext import ConvNeXt
from ranks import Scenarios, assert_identical_on_all_ranks, collectives_of, launch, step
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import spmd_compiler
from spmd_compiler import FallbackWarning
from spmd_compiler.planner import pipeline
from spmd_compiler.testing.comparison import compare

scenario = Scenarios()
DOUBLE = {"dtype": torch.float64}


def spmd(model, **options):
    return torch.compile(model, backend="spmd", options={"shard": -1, "strict": True, **options})


def check(function, model, *inputs, tolerance=None, **options):
    """Compare `function(model, *inputs)` with one process, and return it compiled."""
    reference, compiled = copy.deepcopy(model), spmd(function, **options)
    got = step(lambda *args: compiled(model, *args), model, *inputs)
    expected = step(lambda *args: function(reference, *args), reference, *inputs)
    assert got.keys() == expected.keys()
    compare(got, expected, tolerance)
    assert_identical_on_all_ranks([value for name, value in got.items() if name.endswith(".grad")])
    return compiled


def allocated_bytes():
    """By glibc's account. The resident size also moves with how the heap is laid out."""

    class Usage(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = Usage
    _, _, _, _, mapped, _, _, in_heap, _, _ = libc.mallinfo2().counts
    return mapped + in_heap


def count_plans():
    calls, run = [], pipeline.Planner.run
    pipeline.Planner.run = lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs)
    return calls


@scenario
def convnext_with_its_loss():
    # One column reaches the block, so the second rank's shard is empty there.
    model, x, labels = ConvNeXt([1], [4], 3).double(), torch.randn(2, 3, 12, 7, **DOUBLE), torch.tensor([0, 2])
    check(lambda model, x: F.cross_entropy(model(x), labels), model, x.requires_grad_())
    assert dist.get_backend() == "gloo"


@scenario.slow
def checkpointing_repeats_no_collective():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2, track_running_stats=False)).double()
    x = torch.randn(1, 2, 4, 9, **DOUBLE)
    compiled = check(lambda model, x: checkpoint(model, x.sin(), use_reentrant=False), model, x)
    y = compiled(model, x)
    assert [name for name, _ in collectives_of(lambda: y.sum().backward())] == ["all_to_all_single", "all_reduce"]


@scenario.slow
def train_and_eval_in_channels_last():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).double().to(memory_format=torch.channels_last)
    x = torch.randn(2, 2, 5, 9, **DOUBLE).to(memory_format=torch.channels_last)
    compiled = check(lambda model, x: model(x), model, x)
    assert model[0].weight.grad.is_contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        y = compiled(model.eval(), x)
        compare({"output": y}, {"output": model(x)})
    assert y.is_contiguous(memory_format=torch.channels_last)


@scenario.slow
def float32_kernels_under_a_memory_budget():
    blocks = [(nn.Conv2d(8, 8, 3, padding=1, groups=groups), nn.GELU(), nn.Conv2d(8, 8, 1)) for groups in (8, 1, 8, 1)]
    model, x = nn.Sequential(*itertools.chain(*blocks), nn.AdaptiveAvgPool2d(1)), torch.randn(1, 8, 48, 64)
    free = spmd_compiler.explain(model, x, shard=-1, halo_depth=1)  # as under a budget
    budget = free.peak_bytes_per_rank - x.nbytes // 2
    plan = spmd_compiler.explain(model, x, shard=-1, memory_budget=budget)
    assert any(node.recomputed and node.op == "aten.convolution" for node in plan.nodes)
    compiled = check(lambda model, x: model(x), model, x, tolerance=1e-5, memory_budget=budget)
    sent = collectives_of(lambda: compiled(model, x).sum().backward())
    assert len(sent) == len(free.collectives)
    assert sum(4 * count for _, count in sent) == free.sent_bytes_by_rank[dist.get_rank()]


@scenario.slow
def autocast():
    model, x = nn.Conv2d(2, 4, 3), torch.randn(2, 2, 5, 9)
    with torch.autocast("cpu", torch.bfloat16):
        check(lambda model, x: model(x * 2), model, x, tolerance=2e-2)


@scenario
def more_sizes_than_the_recompile_limit():
    torch._dynamo.config.recompile_limit = 2
    compiled = spmd(lambda x: x.sum() * x.shape[-1])
    for number, shape in enumerate([(4, 8), (4, 12), (3, 12), (2, 6)]):
        if number == 2 and dist.get_rank() == 1:
            torch.compiler.reset()  # from here one rank traces symbolic sizes, and the other fixed ones
        x = torch.randn(shape, **DOUBLE)
        if number == 3:
            torch._dynamo.mark_dynamic(x, 1)
        compare({"output": compiled(x)}, {"output": x.sum() * shape[-1]})
        assert collectives_of(lambda x=x: compiled(x)) == [("all_to_all_single", 1)]


@scenario
def graph_breaks_and_aliases():
    def broken(model, x):
        y = x * 2
        torch._dynamo.graph_break()
        z = y.sum((1, 2))
        torch._dynamo.graph_break()
        return z + 1, y, y[..., 1:4], x[:, 1]

    check(broken, nn.Identity(), torch.randn(2, 3, 7, **DOUBLE).requires_grad_(), shard=2)


@scenario.slow
def random_numbers_follow_the_first_rank():
    def draw(x):
        return F.dropout(x, 0.5), F.dropout1d(x[..., None], 0.5), torch.ones(9).multinomial(9)

    torch.manual_seed(dist.get_rank())
    mask, per_row, order = spmd(draw)(torch.ones(64, 64))
    assert_identical_on_all_ranks([mask, per_row, order, spmd(lambda: torch.randn(3))()])
    assert 0.45 < (mask == 0).double().mean() < 0.55
    assert 0.45 < (mask[:, :32] == mask[:, 32:]).double().mean() < 0.55


@scenario.slow
def a_backward_repeats_no_eager_draw():
    def draw(x, weight):
        return x * weight * torch.rand_like(x), x * torch.randn_like(x)

    def next_numbers(function):
        torch.manual_seed(0)
        function(torch.ones(4, 8), torch.ones(8, requires_grad=True))[0].sum().backward()
        return torch.rand(3)

    assert torch.equal(next_numbers(spmd(draw, fallback_random=True, strict=False)), next_numbers(draw))


@scenario.slow
def attention_and_control_flow():
    def attend(model, x):
        y = F.scaled_dot_product_attention(x, x * 2, x, is_causal=True)
        return y * y.sum().item()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(attend, nn.Identity(), torch.randn(1, 2, 7, 4, **DOUBLE).requires_grad_(), shard=2)
    x = torch.randn(1, 2, 7, **DOUBLE)

    def branch(x):
        return torch.cond(x.sum() > 0, lambda y: y.roll(1, -1), lambda y: y.flip(-1), (x * 2,))

    with pytest.warns(FallbackWarning, match="cond"):
        compare({"output": spmd(branch, strict=False)(x)}, {"output": branch(x)})


@scenario.slow
def a_compiled_optimizer_is_never_planned():
    model, plans = nn.Linear(3, 2, bias=False).double(), count_plans()
    results = []
    for wrap in (spmd, torch.compile):
        own = copy.deepcopy(model)
        optimizer = torch.optim.Adam(own.parameters(), torch.tensor(0.1, **DOUBLE))
        schedule, optimizer_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), wrap(optimizer.step)
        for _ in range(4):
            own(torch.ones(3, **DOUBLE)).square().sum().backward()
            optimizer_step()
            schedule.step()
        results.append(own.state_dict())
    compare(*results)
    assert not plans


@scenario.slow
def a_thousand_steps_leave_memory_flat_and_weights_identical():
    def usage():
        gc.collect()
        return allocated_bytes(), dist.distributed_c10d._get_default_store().num_keys()

    model = nn.Sequential(
        nn.Conv2d(2, 8, 3), nn.Conv2d(8, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)
    )
    compiled = spmd_compiler.compile(model, shard=-1, mode="reduce-overhead")
    optimizer, marks = torch.optim.Adam(model.parameters()), []
    for number in range(1, 1001):
        compiled(torch.randn(2, 2, 16, 33)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if number in (200, 1000) and platform.libc_ver()[0] == "glibc":
            marks.append(usage())
    assert_identical_on_all_ranks(model.parameters())
    for (memory, keys), (later_memory, later_keys) in itertools.pairwise(marks):
        assert later_memory - memory < 1 << 20, marks  # one leaked activation a step would be 10 MiB
        assert later_keys - keys <= 3
    return marks


@scenario.slow
def fallbacks_warn_whatever_the_cache_holds():
    def median(model, x):
        return model(x * 2).median()

    counters.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(median, nn.Conv1d(2, 2, 3).double(), torch.randn(1, 2, 9, **DOUBLE), strict=False)
    (message,) = [str(each.message) for each in caught if each.category is FallbackWarning]
    assert f"aten.median at {__file__}:{median.__code__.co_firstlineno + 1} gathers 112 bytes" in message
    return counters["aot_autograd"]["autograd_cache_hit"]


results = scenario.fixture(2)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("name", ["fallbacks_warn_whatever_the_cache_holds"])
def test_a_cache_that_is_warm_on_one_rank_only(results, tmp_path, name):
    cold = {"TORCHINDUCTOR_AUTOGRAD_CACHE": "0", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"}
    again = launch(__file__, 2, tmp_path, name, environment=lambda rank: cold if rank else {})
    assert [rank[name] for rank in again] == [1, 0]


if __name__ == "__main__":
    scenario.main(backend=None)  # the backend makes the process group
