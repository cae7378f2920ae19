"""Indexing, attention, topk and FFTs along the sharded dimension: right values, and no replicated large tensor."""

import pytest
import torch
import torch.nn.functional as F
from far_reaching import PROGRAMS, Net, attend, data, near, warp
from harness import inner_collectives, placements_of, simulate, tensor, trace_with_aot
from torch.nn.attention.flex_attention import flex_attention

from spmd_compiler import explain
from spmd_compiler.executors.simulator import Simulator
from spmd_compiler.local import fused_attention
from spmd_compiler.options.parse import parse_options
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.sharding import index_ranges
from spmd_compiler.testing import check

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
QUICK = {"neighbours-index", "anywhere-add", "stations", "hardest-True", "banded-band", "flex-bias", "many_heads"}
QUICK |= {"long_attention-holes", "small_warp-bilinear zeros"}
NAMES = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in PROGRAMS]


@pytest.mark.parametrize("name", NAMES)
def test_values_and_collectives(name):
    build, shard, kinds = PROGRAMS[name]
    plan = check(*build(41), mesh=(3,), shard=shard, strict=True).plan
    assert set(inner_collectives(plan, "forward")) == kinds


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_rank_holds_a_whole_activation(name):
    build, shard, _ = PROGRAMS[name]
    plan = explain(*build(2048), mesh=(8,), shard=shard, strict=True, dtensors=True)
    assert not [each for each in plan.whole if " is a table" not in each.reason and "plain" not in each.reason]
    tables = sum(each.bytes for each in plan.whole if " is a table" in each.reason)
    assert plan.peak_bytes_per_rank - tables < 0.3 * (plan.peak_bytes_one_device - tables)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PROGRAMS if "flex" not in name])
def test_op_by_op_and_with_empty_shards(name):
    build, shard, _ = PROGRAMS[name]
    with torch.compiler.set_stance("force_eager"):
        check(*build(9), mesh=(4,), shard=shard)


@pytest.mark.parametrize("causal", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_ring_within_a_ring(causal):
    plan = simulate(
        lambda x: attend(x.flatten(2, 3), is_causal=causal), tensor(1, 1, 4, 5, 4), mesh=(2, 3), shard=(2, 3)
    )
    assert inner_collectives(plan) == {"ring": 4}


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "kind"), [(lambda f: f.tanh() / 16, "halo"), (lambda f: f, "ring")])
def test_a_warp_of_tiles(scale, kind):
    plan = simulate(lambda x: warp(x[:, :1], x, scale), tensor(1, 2, 20, 23), mesh=(2, 2), shard=(2, 3))
    assert set(inner_collectives(plan)) == {kind}


@pytest.mark.parametrize("shape", [(1, 1, 7, 10), pytest.param((2, 3), marks=pytest.mark.slow)])
def test_the_fft_of_one_field_on_tiles(shape):
    def smooth(x):
        return torch.fft.irfft2(torch.fft.rfft2(x * 2) * 0.5, x.shape[-2:]).cumsum(-1)

    plan = simulate(smooth, tensor(*shape), mesh=(2, 3), shard=(-2, -1))
    assert set(inner_collectives(plan)) <= {"all_to_all", "halo"}


def test_a_huge_negative_mask_weighs_all_keys_alike():
    mask = torch.zeros(7, 7).index_fill(0, torch.tensor([2]), torch.finfo(torch.float32).min)
    simulate(attend, torch.randn(1, 1, 7, 4), mask, shard=2)


def test_a_band_is_computed_in_runs(monkeypatch):
    monkeypatch.setattr(index_ranges, "MIN_QUERIES", 4)
    keys, arguments = [], fused_attention.Attention._arguments
    monkeypatch.setattr(fused_attention.Attention, "_arguments", lambda *a: keys.append(len(a[2])) or arguments(*a))
    check(*PROGRAMS["banded-band"][0](30), shard=2)
    assert max(keys) == 4 + 2 * 3


@pytest.mark.parametrize("wrong", [12, -13])
@pytest.mark.parametrize("write", [False, True])
def test_an_index_out_of_range_raises(wrong, write):
    def use(x, index):
        return (x * 2).index_put((index,), x.new_ones([])) if write else (x * 2)[index]

    def on_ranks(joint, roles):
        simulator = Simulator(Planner(joint, roles, options).partition((3,)))
        return simulator.forward, simulator.backward

    options = parse_options({"shard": 0, "strict": True})
    with pytest.raises(IndexError, match="out of bounds"):
        trace_with_aot(use, options, on_ranks)(torch.ones(12), torch.tensor([1, wrong]))


def test_topk_ranks_nan_first_and_infinities_last():
    x = torch.tensor([[-torch.inf, 3, -2, torch.nan, -0.5, torch.inf, 1, -7, 0.25]])
    simulate(lambda x: (x.topk(8), x.topk(8, largest=False), x.nan_to_num(9, 8, -8).long().topk(3)), x, mesh=4)


def test_the_halo_follows_the_tables_contents():
    model, x = (
        Net(lambda self, x: (x * 2)[self.table].sum(1), table=torch.arange(64).repeat(8, 1).T.clone()),
        data(64, 1),
    )
    assert not inner_collectives(explain(model, x, mesh=16, shard=0))
    model.table.copy_(near(64, 8))
    assert max(explain(model, x, mesh=16, shard=0).halos[0].received) <= 4
    model.table.copy_(torch.randint(64, (64, 8)))
    assert "ring" in inner_collectives(explain(model, x, mesh=16, shard=0))


@pytest.mark.parametrize("align", [False, True])
def test_an_identity_grid_gets_eagers_gradient(align):
    """At a pixel's centre, the last bit decides on which side the slope is taken."""
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, 11, 13], align).requires_grad_()
    simulate(lambda x, grid: F.grid_sample(x * 2, grid, align_corners=align), data(1, 1, 11, 13), grid)


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", [pytest.param(x, marks=pytest.mark.slow) for x in ("bilinear", "nearest", "bicubic")])
def test_sampling_far_outside_thin_tiles(mode, padding, align):
    def sample(x, grid):
        return F.grid_sample(x * 2, grid * 2, mode, padding, align)

    plan = simulate(sample, tensor(1, 1, 3, 9), tensor(1, 4, 5, 2), mesh=(3, 2), shard=(2, 3))
    assert all("Replicate" not in each for each in placements_of(plan, "aten.mul.Tensor")[0])


AT = torch.arange(48)
MASKS = {
    "a float table at a tie": (lambda table: table <= 0.3, (AT[:, None] - AT).abs() / 10),
    "the larger of two distances": (
        lambda table: (table[:, None] - table).abs().max(-1).values <= 1,
        torch.stack([AT // 4, AT % 4], 1),
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_from_tables(name):
    make, table = MASKS[name]
    model = Net(lambda self, x: attend(x, make(self.table)), table=table)
    check(model, data(1, 1, 48, 4), mesh=(3,), shard=2, tolerance=1e-4)
    assert set(inner_collectives(explain(model, data(1, 1, 48, 4), mesh=(3,), shard=2))) == {"halo"}


@pytest.mark.slow
def test_a_bias_of_flex_attention_is_not_rounded_to_half_precision():
    x = torch.randn(1, 1, 300, 16).bfloat16()
    check(lambda x: flex_attention(x, x * 0.5, x.cos(), lambda s, b, h, i, j: s + 0.3 * j), x, shard=2, tolerance=2e-2)


def test_attention_of_queries_whose_strides_tracing_mispredicts():
    def attend_to_pixels(x):
        pooled = F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        query, key = (each.reshape(1, -1, 2, 2).transpose(1, 2) for each in (pooled, x))
        return F.scaled_dot_product_attention(query, key, key)

    simulate(attend_to_pixels, tensor(1, 10, 14, 4), shard=2, strict=False)
