"""Every change of layout gives the same tensor, through the expected collective."""

import itertools

import pytest
import torch
from generator.builder import DTYPES
from generator.case import noise
from harness import simulate
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd_compiler.passes.propagate import propagate
from spmd_compiler.planner import pipeline
from spmd_compiler.sharding.exchange import plan_exchange
from spmd_compiler.sharding.placements import REPLICATE, SUM, Shard, chunk_bounds, is_coherent

SHAPE = (5, 12)
PLACEMENTS = {
    "whole": REPLICATE,
    "sum": SUM,
    "rows": Shard(0, (0, 2, 4, 5)),
    "lopsided_rows": Shard(0, (0, 0, 3, 5)),
    "columns": Shard(1, (0, 4, 8, 12)),
    "stripes": Shard(1, (0, 1, 3, 4), 3),
}


def values(dtype):
    return noise(*SHAPE, dtype=dtype, scale=1 if dtype.is_floating_point or dtype.is_complex else 2**62)


def expected_kinds(source, target):
    if source in (target, REPLICATE) or target == SUM:
        return []
    if source == SUM:
        return ["all_reduce" if target == REPLICATE else "reduce_scatter"]
    if target == REPLICATE:
        return ["all_gather"]
    return ["halo" if (source.dim, source.repeats) == (target.dim, target.repeats) else "all_to_all"]


def move(monkeypatch, source, target, mesh, dtype=torch.float64):
    """The collectives between a tensor placed as `source` and its copy placed as `target`."""

    def pinned(program, **kwargs):
        x, copy, *_ = program.graph.nodes
        program.pins = {x: source, copy: target}
        propagate(program, **kwargs)

    monkeypatch.setattr(pipeline, "propagate", pinned)
    monkeypatch.setattr("spmd_compiler.passes.propagate._is_split_alike", lambda *_: False)  # pin the bounds too
    plan = simulate(lambda x: x.clone().clone(), values(dtype), mesh=mesh, shard=(0, 1)[: len(mesh)], tolerance=0)
    names = [node.name for node in plan.nodes]
    return [
        each.kind for each in plan.collectives if names.index("clone") < names.index(each.node) < names.index("clone_1")
    ]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(PLACEMENTS, repeat=2)))
def test_every_pair_on_one_axis(monkeypatch, source, target):
    source, target = PLACEMENTS[source], PLACEMENTS[target]
    assert move(monkeypatch, (source,), (target,), (3,)) == expected_kinds(source, target)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_through_every_exchange(monkeypatch, dtype):
    for pair in ("rows lopsided_rows", "rows columns", "columns stripes", "columns whole", "sum whole", "sum rows"):
        source, target = map(PLACEMENTS.get, pair.split())
        with monkeypatch.context() as patch:
            kinds = move(patch, (source,), (target,), (3,), dtype)
        # A sum of booleans or of float8 is reduced at once, before the copy.
        assert kinds == expected_kinds(source, target) or (source == SUM and dtype.itemsize == 1)


HALVES = [
    REPLICATE,
    SUM,
    Shard(0, (0, 3, 5)),
    Shard(1, (0, 8, 12)),
    Shard(1, (0, 12, 12)),
    Shard(1, (0, 1, 4), 3),
    Shard(1, (0, 1, 2), 6),
]
layouts = st.sampled_from([layout for layout in itertools.product(HALVES, repeat=2) if is_coherent(layout)])


@given(layouts, layouts)
@settings(max_examples=settings().max_examples * 3)
def test_pairs_on_two_axes(source, target):
    with pytest.MonkeyPatch.context() as monkeypatch:
        kinds = move(monkeypatch, source, target, (2, 2))
    assert len(kinds) <= 3


@given(st.integers(0, 40), st.integers(1, 9))
def test_edges_split_as_torch_chunk(size, ranks):
    sizes = [len(chunk) for chunk in torch.arange(size).chunk(ranks)]
    assert Shard(0, chunk_bounds(size, ranks)).sizes == tuple(sizes + [0] * (ranks - len(sizes)))


spans = st.builds(range, st.integers(-5, 25), st.integers(-5, 25), st.sampled_from([1, 2, -1, -3]))


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.lists(spans, max_size=3))
@settings(max_examples=200)
def test_an_exchange_names_each_row_once_in_order(cuts, reads):
    bounds = (0, *sorted(cuts))
    (pieces,) = plan_exchange(bounds, (tuple(reads),)).pieces
    got = [None if piece.owner is None else bounds[piece.owner] + row for piece in pieces for row in piece.rows]
    assert got == [row if 0 <= row < bounds[-1] else None for span in reads for row in span]
    assert all(
        0 <= row < bounds[p.owner + 1] - bounds[p.owner] for p in pieces if p.owner is not None for row in p.rows
    )
