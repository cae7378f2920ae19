"""Drawn programs that once failed, shrunk: halos for indices and masks, and sharded weights."""

import pytest
from generator import Case, verify


@pytest.mark.parametrize(
    "mask",
    ["torch.eye(6, dtype=torch.bool)", "torch.arange(6)[:, None] - torch.arange(6) == 3"],
    ids=["each rank sees only its own keys", "a rank sees no key"],
)
def test_a_halo_of_keys_with_no_boundary_region(mask):
    lines = [f"v0 = F.scaled_dot_product_attention(x0.sin(), x0 * 2, x0.cos(), {mask})"]
    verify(Case({"x0": "noise(1, 1, 6, 4).requires_grad_()"}, lines, ["v0"], mesh=(3,), shard=(-2,)))


def test_a_sharded_bias_where_a_rank_has_no_work():
    tensors = {"x0": "noise(3, 1, 8)", "w1": "noise(3, 1, 1)", "w2": "noise(3).requires_grad_()"}
    verify(Case(tensors, ["v0 = F.conv1d(x0, self.w1, self.w2)"], ["v0"], shard=(-2,), sharded_weights=True))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_sampling_from_a_sharded_dimension_of_one_row(padding, mode, align_corners):
    tensors = {"x0": "noise(1, 1, 9, 47).requires_grad_()", "w1": "noise(1, 1, 5, 2, scale=0.8).requires_grad_()"}
    line = f"v1 = F.grid_sample(x0[:, :, :1], self.w1, {mode!r}, {padding!r}, {align_corners})"
    verify(Case(tensors, [line], ["v1"], shard=(-2,), mode="ops"))
