"""What the front end finds out about a Dynamo graph before it is planned."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from spmd_compiler.frontend.inputs import has_random_ops


@torch.library.custom_op("inputs_test::jitter", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


jitter.register_fake(torch.empty_like)


def answers(function, *inputs, **options):
    """What `has_random_ops` says of each graph that Dynamo makes for these inputs."""
    found = []
    torch.compiler.reset()
    compiled = torch.compile(function, backend=lambda graph, _: found.append(has_random_ops(graph)) or graph, **options)
    for x in inputs:
        compiled(x)
    return found


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: torch.randn(3), True),
        (lambda x: x.clone().normal_(), True),
        (lambda x: F.dropout(x, 0.5), True),
        (lambda x: checkpoint(F.dropout, x, use_reentrant=False), True),
        (jitter, True),
        (lambda x: F.dropout(x, 0.5, training=False) + 1, False),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), False),
        (lambda x: torch._foreach_mul([x, x], 2)[0].add_(x[0]).to(torch.float64).split(2)[0], False),
    ],
)
def test_random_ops_are_found_by_their_tags(function, expected):
    assert answers(function, torch.ones(4, requires_grad=True)) == [expected]


def test_the_search_for_random_ops_leaves_sizes_dynamic():
    inputs = torch.ones(4), torch.ones(5)
    assert answers(lambda x: x + torch.zeros(x.shape[0]), *inputs, dynamic=True) == [False]
