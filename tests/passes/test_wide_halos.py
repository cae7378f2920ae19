"""One halo exchange for several layers, in the forward and in the backward."""

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, placements_of, simulate, tensor

import spmd_compiler
from spmd_compiler.errors import SpmdError
from spmd_compiler.testing import check

SLOW_TO_START = {"preset": "cpu", "latency": 1e-2}


def convolve(x, weight, **options):
    return F.conv2d(x, weight, padding=1, **options)


def chain(x, weight):
    for _ in range(4):
        x = convolve(x.tanh(), weight)
    return x


def residual_blocks(x, weight):
    for _ in range(3):
        x = x + convolve(F.silu(convolve(F.silu(x), weight)), weight)
    return x


def convnext_blocks(x, weight):
    """As timm writes them: the norm and the products are channels-last, and see the pixels as one dimension."""
    for _ in range(3):
        y = convolve(x, weight[:, :1], groups=2).permute(0, 2, 3, 1)
        y = F.layer_norm(y, [2], weight[0, :, 0, 0], weight[1, :, 0, 0])
        x = x + F.linear(F.gelu(F.linear(y, weight[..., 1, 1])), weight[..., 2, 2]).permute(0, 3, 1, 2)
    return x


def unet(x, weight):
    skip = convolve(x, weight).relu()
    coarse = convolve(F.max_pool2d(skip, 2), weight).relu()
    fine = F.conv_transpose2d(coarse, weight[..., :2, :2], stride=2) + F.interpolate(coarse, scale_factor=2)
    return convolve(torch.cat([skip, fine], 1), torch.cat([weight, -weight], 1))


def strides_and_pools(x, weight):
    x = F.max_pool2d(convolve(x, weight, stride=2).tanh(), 3, 1, 1)
    x = F.avg_pool2d(convolve(x, weight), 3, 1, 1, count_include_pad=False)
    x = F.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1).tanh()
    return convolve(F.interpolate(x, scale_factor=1.5, mode="bilinear"), weight)


def paddings(x, weight):
    for mode in ("constant", "reflect", "replicate", "circular", "constant"):
        x = F.conv2d(F.pad(x, [2, 0, 1, 1], mode), weight).tanh()
    return x


def norms(x, weight):
    x = F.group_norm(convolve(x, weight), 1).relu()
    x = F.batch_norm(convolve(x, weight), None, None, training=True).relu()
    return convolve(F.instance_norm(convolve(x, weight)), weight)


def branches(x, weight):
    x = convolve(x, weight).tanh()
    x = convolve(x, weight) * F.conv2d(x, weight, padding=2, dilation=2) + F.max_pool2d(x, 3, 1, 1)
    return convolve(x, weight) * x.mean()


MODELS = [chain, residual_blocks, convnext_blocks, unet, strides_and_pools, paddings, norms, branches]
SPLITS = {"uneven": ((3,), -1), "two axes": ((2, 2), (2, 3))}


def operands(dtype=torch.float64, height=28, width=46):
    return tensor(1, 2, height, width, dtype=dtype), (tensor(2, 2, 3, 3) / 4).detach().to(dtype).requires_grad_()


def from_shards(model):
    """Every rank has all of a plain input and of a plain gradient. Running sums make values that it must fetch."""

    def summed(x):
        return x.detach().cumsum(-1).cumsum(-2) / 16

    return lambda x, weight: (y := model(x + summed(x), weight)) * summed(y)


def rounds(plan, phase):
    """The collectives that carry halos."""
    return len({each.carrier or each.node for each in plan.collectives if each.kind == "halo" and each.phase == phase})


@pytest.mark.parametrize(
    ("model", "split"),
    [
        *((model, "uneven") for model in MODELS),
        *(
            pytest.param(model, "two axes", marks=pytest.mark.slow)
            for model in (unet, strides_and_pools, paddings, norms)
        ),
    ],
)
def test_wide_halos_give_the_same_results_in_fewer_exchanges(model, split):
    mesh, shard = SPLITS[split]
    apart, merged = (
        simulate(from_shards(model), *operands(), mesh=mesh, shard=shard, halo_depth=depth) for depth in (1, 3)
    )
    for phase in ("forward", "backward"):
        assert rounds(merged, phase) < rounds(apart, phase)


@pytest.mark.parametrize(("depth", "exchanges"), [(1, 4), (3, 2), (9, 1)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_depth_says_how_many_layers_an_exchange_serves(depth, exchanges, dtype):
    plan = simulate(from_shards(chain), *operands(dtype), halo_depth=depth)
    assert rounds(plan, "forward") == rounds(plan, "backward") == exchanges


@pytest.mark.parametrize("model", [residual_blocks, convnext_blocks])
def test_residual_blocks_fetch_only_their_input(model):
    plan = simulate(from_shards(model), *operands(width=60), halo_depth=9)
    assert inner_collectives(plan, "forward")["halo"] == inner_collectives(plan, "backward")["halo"] == 1


def test_on_two_axes_each_has_one_exchange():
    plan = simulate(from_shards(chain), *operands(), mesh=(2, 2), shard=(2, 3), halo_depth=4)
    assert rounds(plan, "forward") == rounds(plan, "backward") == 2


def test_no_halo_is_fetched_of_what_a_rank_can_compute_from_a_plain_input():
    x, weight = (each.detach() for each in operands())
    assert not inner_collectives(simulate(chain, x, weight, halo_depth=9))


def test_a_halo_may_be_wider_than_a_shard():
    plan = simulate(from_shards(chain), *operands(width=16), mesh=(8,), halo_depth=4)
    assert rounds(plan, "forward") == 1


def explain(model, width, **options):
    x, weight = torch.empty(1, 2, 64, width, device="meta"), torch.empty(2, 2, 3, 3, device="meta")
    return spmd_compiler.explain(model, x, weight.requires_grad_(), mesh=(4,), shard=-1, dtensors=True, **options)


def test_the_cost_model_widens_halos_only_where_that_saves_time():
    def seconds(plan):
        return plan.compute_seconds + plan.exposed_seconds

    chosen, apart = (explain(chain, 512, machine=SLOW_TO_START, halo_depth=depth) for depth in (None, 1))
    assert rounds(chosen, "forward") == 1
    assert seconds(chosen) < seconds(apart)
    assert ("WideShard(3)",) in placements_of(chosen, "aten.convolution")
    assert rounds(explain(chain, 512, machine={"preset": "cpu", "latency": 1e-7}), "forward") == 4


def test_the_cost_model_keeps_the_peak_down():
    assert rounds(explain(chain, 32, machine=SLOW_TO_START), "forward") == 4
    assert rounds(explain(chain, 512, machine=SLOW_TO_START, memory_budget="1GiB"), "forward") == 4


def test_a_halo_that_shares_a_round_with_a_norm_stays_as_it_is():
    plan = explain(lambda x, w: convolve(F.group_norm(convolve(x, w), 1), w), 512, machine=SLOW_TO_START)
    assert not any("WideShard" in each for node in plan.nodes for each in node.placements)


def test_the_table_of_halos_gives_a_wide_ones_true_size():
    plan = explain(chain, 512, halo_depth=4)
    ((halo,), (sent,)) = plan.halos, [each for each in plan.collectives if each.phase == "forward"]
    assert (halo.op, halo.reads, halo.rows, int(halo.bytes)) == ("aten.convolution", "", "at most 10", sent.bytes)


def test_check_takes_a_depth_and_a_rank_may_need_only_padding():
    def function(x, weight):
        return convolve(convolve(F.pad(x.cumsum(-1).tanh(), [0, 9]), weight).tanh(), weight)

    plan = check(function, *operands(height=5, width=6), mesh=4, shard=-1, halo_depth=4).plan
    assert ("WideShard(3)",) in placements_of(plan, "aten.convolution")


@pytest.mark.parametrize("depth", [0, -1, 1.5, "2", True])
def test_a_depth_must_be_a_positive_whole_number(depth):
    with pytest.raises(SpmdError, match="halo_depth"):
        explain(chain, 512, halo_depth=depth)
