"""Each rank's share of attention's arithmetic falls as 1/N, also under a causal mask or with few queries."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from attention import FORMS, program_of, slowest_work
from far_reaching import attend, distances
from harness import inner_collectives, simulate, tensor

from spmd_compiler import explain
from spmd_compiler.passes.localize.rings import RingRunner
from spmd_compiler.sharding.blocks import BlockSchedule, Visibility

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
TOKENS = 16384
QUICK = [("causal", 4), ("one key head, causal", 2), ("causal mask", 2), ("one query", 4)]
BALANCED = [name for name in FORMS if name != "causal mask with a bias"]  # its blocks would cost too much to send


@pytest.mark.parametrize(
    ("name", "ranks"), [*QUICK, *(pytest.param(name, 8, marks=pytest.mark.slow) for name in BALANCED)]
)
def test_the_slowest_ranks_work_falls_as_one_over_n(name, ranks):
    alone, shared = (slowest_work(program_of(FORMS[name], TOKENS, n)) for n in (1, ranks))
    assert alone[0]
    assert all(ranks * part <= 1.07 * whole for part, whole in zip(shared, alone))


@pytest.mark.parametrize("at_keys", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_schedule_has_each_visible_score_once(is_causal, at_keys):
    cuts = [each for count in (1, 2, 3) for each in itertools.combinations_with_replacement(range(0, 7, 2), count)]
    for queries, keys in itertools.product(cuts, repeat=2):
        if len(queries) != len(keys):
            continue
        schedule = BlockSchedule((0, *queries, 7), (0, *keys, 6), Visibility(is_causal), at_keys)
        blocks = [block for step in schedule.steps for block in step]
        pairs = [(i, j) for block in blocks for i in block.queries for j in block.keys if j <= i or not is_causal]
        assert sorted(pairs) == [(i, j) for i in range(7) for j in range(6) if j <= i or not is_causal]
        assert sum(block.scores for block in blocks) == len(pairs)
        assert all(block.rank in (block.query_owner, block.key_owner) for block in blocks)


def with_keys(tokens):
    return lambda x: F.scaled_dot_product_attention(
        x.sin(), x[:, :1, :tokens] * 0.5, x[:, :1, :tokens].cos(), is_causal=True, enable_gqa=True
    )


CASES = {
    "causal": (lambda x: attend(x, is_causal=True), (1, 1, 23, 4), (4,), 2),
    "an empty shard": (lambda x: attend(x[:, :, :14] * 2, is_causal=True), (1, 1, 17, 4), (6,), 2),
    "two ranks and a batch": (lambda x: attend(x, is_causal=True), (3, 1, 11, 4), (2, 2), (0, 2)),
    "fewer keys": (with_keys(17), (1, 1, 19, 4), (3,), 2),
    "keys that are gathered": (with_keys(13), (1, 5, 13, 4), (2,), 2),
    "a mask": (lambda x: attend(x, distances(x) >= -1), (1, 1, 23, 4), (3,), 2),
    "the other triangle": (lambda x: attend(x, distances(x) < 0), (1, 1, 23, 4), (4,), 2),
    "a bias": (lambda x: attend(x, (distances(x) >= 0).double().log() - distances(x) / 4), (1, 1, 13, 4), (2,), 2),
    "one query": (lambda x: F.scaled_dot_product_attention(x[:, :, -1:], x.sin(), x.cos()), (1, 2, 23, 4), (4,), 2),
}
SLOW = {"fewer keys", "the other triangle", "a bias", "two ranks and a batch"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES])
def test_values_and_gradients(name, monkeypatch):
    function, shape, mesh, shard = CASES[name]
    monkeypatch.delattr(RingRunner, "run")  # a plain ring would be right too
    plan = simulate(function, tensor(*shape), mesh=mesh, shard=shard)
    assert inner_collectives(plan)["ring"] == 2


def test_a_causal_ring_is_priced_at_half_the_time_and_sends_less():
    x = torch.empty(1, 3, TOKENS, 64)
    full, causal = (
        explain(lambda x, c=c: attend(x, is_causal=c), x, mesh=8, shard=2, dtensors=True) for c in (False, True)
    )
    assert causal.compute_seconds == pytest.approx(full.compute_seconds / 2, rel=0.05)
    assert causal.balance > 0.99
    assert causal.collectives[0].bytes < full.collectives[0].bytes
