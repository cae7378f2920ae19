"""The merging of ranks' statistics, part by part and as one tensor."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from spmd_compiler.torch_private.even_pieces import joining_even_pieces
from spmd_compiler.transport.transfers import merge_moments


def moments_of(x):
    variance, mean = torch.var_mean(x, 0, correction=0)
    return torch.stack([torch.full_like(mean, len(x)), mean, variance])


@pytest.mark.parametrize("ranks", [1, 2, 5, 8])
@pytest.mark.parametrize("form", [list, torch.stack])
def test_merged_moments_are_those_of_all_rows(ranks, form):
    x = torch.randn(19, 5, dtype=torch.float64) + 1e3
    x[:, 0] = 0.1
    merged = merge_moments(form([moments_of(part) for part in x.tensor_split(ranks)]))
    torch.testing.assert_close(merged, moments_of(x))
    assert merged[1:, 0].tolist() == [0.1, 0]


def test_a_further_rank_adds_no_arithmetic_on_a_cpu():
    def ops(ranks):
        graph = make_fx(merge_moments)([torch.ones(3, 5) for _ in range(ranks)]).graph
        return [node.target for node in graph.nodes if node.op == "call_function"]

    assert ops(5) == ops(8)


def test_inductor_merges_the_parts_of_a_message_where_they_lie():
    def merge(arrived, own):
        theirs = [arrived[start : start + 15].view(3, 5) for start in (0, 22, 37, 52, 67)]  # a halo follows the first
        return merge_moments([theirs[0], own, *theirs[1:]])

    x = torch.randn(19, 5, dtype=torch.float64)
    first, own, *others = (moments_of(part) for part in x.tensor_split(6))
    arrived = torch.cat([first.flatten(), x.new_full([7], torch.nan), *(part.flatten() for part in others)])
    with joining_even_pieces(), torch._inductor.config.patch(fx_graph_cache=False):
        torch.testing.assert_close(torch.compile(merge)(arrived, own), moments_of(x))
