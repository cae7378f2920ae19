"""Contractions by opt_einsum, as a process meets them first."""

import sys

import pytest
import torch

import spmd_compiler
from spmd_compiler.testing import check

opt_einsum = pytest.importorskip("opt_einsum")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.14", reason="an older Dynamo may break inside contract_path")


class Tucker(torch.nn.Module):
    def __init__(self, optimize):
        super().__init__()
        self.optimize = optimize
        self.down, self.core, self.up = (torch.nn.Parameter(torch.randn(*shape)) for shape in [(4, 2), (2, 3), (5, 3)])

    def forward(self, x):
        return opt_einsum.contract("biw,ir,rs,os->bow", x.sin(), self.down, self.core, self.up, optimize=self.optimize)


@pytest.fixture(autouse=True)
def unused_opt_einsum(monkeypatch):
    dispatch = opt_einsum.backends.dispatch
    for cache in (dispatch._cached_funcs, dispatch._has_einsum, dispatch._has_tensordot):
        for key in [key for key in cache if "torch" in key]:
            monkeypatch.delitem(cache, key)


@pytest.mark.parametrize(
    "optimize, search",
    [
        ("auto", "auto"),
        ("auto-hq", "auto_hq"),
        ("optimal", "optimal"),
        ("branch-2", "branch"),
        ("greedy", "greedy"),
        ("dp", "dynamic_programming"),
        ("random-greedy", "random_greedy"),
    ],
)
def test_the_search_for_a_path_runs_natively_and_leaves_one_graph(optimize, search):
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code) if "opt_einsum" in frame.f_code.co_filename else None)
    try:
        plan = spmd_compiler.explain(Tucker(optimize), torch.randn(2, 4, 12), mesh=(3,), shard=-1)
    finally:
        sys.setprofile(None)
    assert search in {code.co_name for code in called}  # a function that Dynamo interprets has no frame
    assert not plan.breaks and not plan.fallbacks


def test_contractions_of_other_sizes_get_paths_of_their_own():
    def chains(x, tall, wide):
        y = opt_einsum.contract("iw,ij,jk->kw", x, tall, wide, optimize="optimal")
        return opt_einsum.contract("ij,jk,kw,iw->w", tall, wide, y, x, optimize="optimal")

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(6, 30), (6, 2), (2, 7)]]
    assert not check(chains, *inputs, mesh=(3,), shard=-1, strict=True).plan.breaks
