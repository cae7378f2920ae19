"""`verify` notices an op that gathers where `docs/ops.md` says that it stays sharded."""

import pytest
import torch
from generator import Case, gathers, verify
from generator.verification import simulate_case

from spmd_compiler.ir.fallbacks import find_fallbacks
from spmd_compiler.rules import REGISTRY
from spmd_compiler.rules.factors import Factor
from spmd_compiler.rules.registry import as_rule

aten = torch.ops.aten
TOKENS = Case({"x0": "noise(1, 1, 12, 4)"}, ["v0 = F.scaled_dot_product_attention(x0, x0 * 2, x0 + 1)"], ["v0"])
TOKENS = TOKENS.but(shard=(-2,))


def one_line(tensor, expression, **options):
    return Case({"x0": tensor}, [f"v0 = {expression}"], ["v0"], **options)


STAY_SHARDED = {
    "attention": (torch.ops.spmd.attention.default, TOKENS),
    "index": (aten.index.Tensor, one_line("noise(12)", "x0[x0.gt(0).long() * 11]")),
    "gather": (aten.gather.default, one_line("noise(12)", "x0.gather(0, x0.gt(0).long() * 11)")),
    "fft": (aten._fft_r2c.default, one_line("noise(2, 12)", "torch.fft.rfft(x0)", mesh=(2, 2), shard=(0, 1))),
    "cumsum": (aten.cumsum.default, one_line("noise(2, 12)", "x0.cumsum(-1)")),
    "median": (aten.median.dim, one_line("noise(2, 12)", "x0.median(-1)[0]")),
}


@pytest.mark.parametrize(("op", "case"), STAY_SHARDED.values(), ids=STAY_SHARDED)
def test_a_planted_fallback_is_noticed(op, case, monkeypatch):
    verify(case)
    monkeypatch.setitem(REGISTRY.rules, op, as_rule(lambda: []))
    with pytest.raises(AssertionError, match=f"{op} gathers an operand"):
        verify(case, allow_known_gathers=True)


def test_a_planted_gather_that_is_not_reported_as_a_fallback_is_noticed(monkeypatch):
    def gather_keys_and_values(query, out):
        return [Factor(dict.fromkeys([query, *out], 2))]

    monkeypatch.setitem(REGISTRY.rules, torch.ops.spmd.attention.default, as_rule(gather_keys_and_values))
    _, programs = simulate_case(TOKENS)
    assert not any(map(find_fallbacks, programs))
    with pytest.raises(AssertionError, match=r"attention\.default gathers an operand"):
        verify(TOKENS)


ALLOWED = {
    "FFT of one line": one_line("noise(1, 12)", "torch.fft.rfft(pin(x0 * 2, (-1,)))"),
    "median with no free dimension": one_line("noise(2, 12)", "x0.median(-1)[0]", mesh=(2, 2), shard=(0, 1)),
    "few indices": one_line("noise(40, 12)", "x0[:, x0[0].gt(0).long()]"),
    "half-precision grid_sample of one channel": one_line(
        "noise(1, 1, 4, 6, dtype=torch.float16)", "F.grid_sample(x0, torch.stack([x0[0], x0[0]], -1))"
    ),
}


@pytest.mark.parametrize("case", ALLOWED.values(), ids=ALLOWED)
def test_a_gather_that_the_docs_allow_passes(case):
    assert "all_gather from Shard to Replicate" in verify(case).covered


FAULTS = {
    "attention with sharded features and no heads to shard": TOKENS.but(shard=(-1,)),
    "indexing of a type with few kernels, such as uint16": one_line(
        "noise(12, dtype=torch.uint16, scale=11)", "x0[x0.long()]"
    ),
    "scan or sort of such a type with no other dimension to shard": one_line(
        "noise(2, 12, dtype=torch.uint16, scale=99)", "x0.sort(-1)[0]", mesh=(2, 2), shard=(0, 1)
    ),
    "scatter_reduce of integers that takes a mean or leaves out self": one_line(
        "noise(12, dtype=torch.int64, scale=9)", "x0.scatter_reduce(0, x0.abs(), x0, 'amax', include_self=False)"
    ),
    "scatter whose source is longer than its index": one_line(
        "noise(12)", "x0.scatter_add(0, x0[:9].gt(0).long(), x0)"
    ),
    "resizing of uint8 with no other dimension to shard": one_line(
        "noise(1, 1, 1, 12, dtype=torch.uint8, scale=255)", "F.interpolate(x0, (1, 20), mode='bilinear')"
    ),
}


@pytest.mark.xfail(strict=True, raises=gathers.KnownGather, reason="it gathers, although the docs say that it does not")
@pytest.mark.parametrize("fault", gathers.KNOWN_FAULTS)
def test_a_known_fault_stays_sharded(fault):
    verify(FAULTS[fault])
