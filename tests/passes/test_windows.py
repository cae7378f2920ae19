"""A window is written once: on several axes, after a `cat`, and where the model pads for its convolution."""

import pytest
import torch
import torch.nn.functional as F
from harness import simulate, tensor, traced

from spmd_compiler import ir
from spmd_compiler.options.parse import parse_options
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.rank_pipeline import rank_program


def largest_concatenation(function, *args, mesh, shard, **options):
    """The elements of the largest `cat` on an inner rank. Inductor copies a `cat` that another one reads."""
    program = Planner(*traced(function, *args), parse_options({"shard": shard, **options})).partition(mesh)
    nodes = rank_program(program, (1,) * len(mesh)).graph.find_nodes(
        op="call_function", target=torch.ops.aten.cat.default
    )
    return max(ir.value_of(node).numel() for node in nodes)


@pytest.mark.parametrize("stride", [1, 2])
def test_halos_on_two_axes_fill_one_window(stride):
    def function(x, weight):
        y = x.sin()
        return F.conv2d(y, weight, padding=1, stride=stride).sum() + y.square().sum()

    args, split = (
        (tensor(1, 2, 35, 36).detach(), tensor(2, 2, 3, 3)),
        {"mesh": (3, 3), "shard": (2, 3), "halo_depth": 1},
    )
    simulate(function, *args, **split)
    assert largest_concatenation(function, *args, **split) < 2 * 12 * 12 / 2


@pytest.mark.parametrize("depth", [1, 2])
def test_a_causal_convolution_stores_neither_its_joined_frames_nor_their_padding(depth):
    def function(x, cache, weight):
        for _ in range(2):
            x = F.conv3d(
                F.pad(torch.cat([cache.cumsum(-1), x.cumsum(-1) if x.shape[2] == 3 else x], 2), [1] * 4), weight
            )
        return x

    args = tensor(1, 2, 3, 4, 60).detach(), tensor(1, 2, 1, 4, 60).detach(), tensor(2, 2, 3, 3, 3).detach()
    split = {"mesh": (3,), "shard": -1, "halo_depth": depth}
    plan = simulate(function, *args, **split)
    assert "spmd.read_rows" not in {node.op for node in plan.nodes}
    assert largest_concatenation(function, *args, **split) < 2 * 3 * 4 * 24


@pytest.mark.parametrize(
    ("pads", "value", "stays"),
    [
        ([2, 2, 1, 1], 0, 0),
        ([2, 2, 0, 1], 0, 2),
        ([0, 1, 1, 1], 0, 1),
        ([1, 1], 3, 1),
        ([-1, -1], 0, 1),
        ([0] * 4 + [1, 1], 0, 1),
    ],
)
def test_only_equal_zeros_beside_the_image_become_the_convolutions_padding(pads, value, stays):
    x, weight = tensor(1, 2, 7, 11).detach(), tensor(2, 2 + 2 * (len(pads) > 4), 3, 3).detach()
    plan = simulate(lambda x, weight: F.conv2d(F.pad(x.sin(), pads, value=value), weight, None, 2, (1, 0)), x, weight)
    assert sum(node.op == "spmd.read_rows" for node in plan.nodes) == stays


def test_a_padding_that_the_backward_reads_stays():
    plan = simulate(lambda x, weight: F.conv2d(F.pad(x, [1] * 4), weight), tensor(1, 2, 7, 11), tensor(2, 2, 3, 3))
    assert any(node.op == "spmd.read_rows" and node.phase == "forward" for node in plan.nodes)
