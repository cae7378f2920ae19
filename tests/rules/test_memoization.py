"""The strategy cache is keyed on all that can change the answer, and on nothing else."""

import dataclasses

import pytest
import torch
from harness import traced
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

from spmd_compiler import explain, ir
from spmd_compiler.options.parse import Options
from spmd_compiler.planner import pipeline
from spmd_compiler.plans.explanation import record
from spmd_compiler.plans.summary import summarize

aten = torch.ops.aten
PAIRS = {
    "scalars": (True, lambda x: (x / 0.23, x / 0.57)),
    "scalars_in_a_tensor_slot": (True, lambda x: (aten.div.Tensor(x, 0.23), aten.div.Tensor(x, 0.57))),
    "scalars_in_the_first_slot": (True, lambda x: (aten.mul.Tensor(0.23, x), aten.mul.Tensor(0.57, x))),
    "other_unread_arguments": (True, lambda x: (aten.gelu(x), aten.gelu(x, approximate="tanh"))),
    "equal_lists": (True, lambda x: (torch.cat([x, x]), torch.cat([x, x]))),
    "dimensions": (False, lambda x: (x.transpose(0, 1) * 1, x.transpose(1, 2) * 1)),
    "reduced_dimensions": (False, lambda x: (x.amax(0), x.amax(1))),
    "result_types": (False, lambda x: (x.double(), x.half())),
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_calls_share_an_entry_or_not(name):
    shared, function = PAIRS[name]
    cache = pipeline.Planner(*traced(function, torch.ones(4, 4, 4)), Options(shard=(2,))).partition((2,)).cache
    assert cache.hits == shared


def test_tensor_lists_are_keyed_in_full():
    def joins(x, short, long):
        return torch.cat([x, short, long]), torch.cat([x, long, short])

    plan = explain(joins, torch.ones(4, 6), torch.ones(1, 6), torch.ones(2, 6), shard=0)
    assert plan.cache.hits == 0 < plan.cache.misses


def test_plans_are_identical_with_the_cache_off():
    with torch.device("meta"):
        model, x = ConvNeXt([CNBlockConfig(8, 16, 2), CNBlockConfig(16, None, 2)], 0.1), torch.empty(2, 3, 30, 58)
    options, programs = Options(mesh=(2, 3), shard=(2, 3)), []
    planner = record(model, [x], options).only_graph.planner
    for memoize in (True, False):
        programs.append(pipeline.Planner(planner.joint, planner.roles, options, memoize=memoize).partition((2, 3)))
    cached, uncached = map(summarize, programs)
    assert uncached.cache.hits == 0 < cached.cache.hits
    assert dataclasses.replace(cached, cache=None) == dataclasses.replace(uncached, cache=None)
    cached, uncached = ([(ir.info(n).placed, ir.info(n).decision) for n in each.graph.nodes] for each in programs)
    assert cached == uncached
