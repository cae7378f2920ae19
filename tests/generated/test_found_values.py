"""Programs that `scripts/soak` has found wrong, continued from `test_found.py`."""

import pytest
from generator import Case, verify


def test_adaptive_maximum_is_the_last_nan():
    case = Case(
        {
            "x0": "noise(2, 1, 56, dtype=torch.float32, holes=nan)",
        },
        [
            "v0 = F.adaptive_max_pool1d(x0, (40,), return_indices=True)[1]",
        ],
        outputs=["v0"],
    )
    verify(case)


def test_float8_may_accumulate_more_exactly():
    case = Case(
        {
            "x0": "noise(3, 9, 14, dtype=torch.float8_e5m2)[..., 1::2, :]",
            "w23": "torch.randint(3, (3,))",
        },
        [
            "v2 = aten._unsafe_index_put(x0, [self.w23], x0, True)",
        ],
        outputs=["v2"],
        shard=(-3,),
    )
    verify(case)


def test_operands_split_one_dimension_on_two_axes():
    case = Case(
        {
            "x0": "noise(101, 317, dtype=torch.float32).requires_grad_()",
            "x1": "noise(1, 1, 203, 317, dtype=torch.float32)[..., 1::2, :]",
            "x4": "noise(101, 317, dtype=torch.float32).requires_grad_()",
            "w8": "torch.randint(317, (317,))",
        },
        [
            "v0 = F.scaled_dot_product_attention(x0[None, None], x1, x0[None, None])",
            "v1 = aten.index_put(x0, [None, self.w8], x4, True)",
        ],
        outputs=["v0", "v1"],
        mesh=(2, 2),
        shard=(-1, -2),
        mode="compile",
        dtensors=True,
        kernels=False,
        leaves=False,
    )
    verify(case)


def test_dilated_window_of_minus_infinity_reports_its_first_true_row():
    line = "v0 = F.max_pool2d(x0, 2, 1, 1, dilation=2, return_indices=True)[1]"
    verify(Case({"x0": "torch.full((1, 5, 6), -inf)"}, [line], ["v0"], mesh=(2, 2), shard=(-2, -1)))


def test_running_mean_that_cancels_is_within_rounding():
    case = Case(
        {
            "x0": "noise(1, 2, dtype=torch.float32, scale=1e+16).permute([0, 1]).requires_grad_()",
            "w2": "noise(2, dtype=torch.float32).requires_grad_()",
            "w3": "torch.zeros(2, dtype=torch.float32)",
            "w4": "torch.ones(2, dtype=torch.float32)",
        },
        [
            "v2 = F.pad(x0, [2, 2, 0, 1], 'constant', 1)",
            "v3 = torch.fft.irfftn(v2, dim=(-1,))",
            "v5 = F.instance_norm(v3[None], self.w3, self.w4, self.w2, None, True)",
            "torch._dynamo.graph_break()",
        ],
        outputs=["v5"],
        mesh=(3,),
        mode="compile",
        order=2,
    )
    verify(case)


@pytest.mark.parametrize("mode", ["compile", "ops"])
@pytest.mark.parametrize("options", ["", "self.w2", "is_causal=True, scale=0.3"])
def test_second_derivative_of_attention(mode, options):
    tensors = {
        "x0": "noise(2, 4, 5).mT.requires_grad_()",  # for such strides eager mode takes its plain form
        "w1": "noise(2, 5, 4)",
        "w2": "(torch.rand(5, 5) < 0.6) | torch.eye(5).bool()",
    }
    line = f"v0 = F.scaled_dot_product_attention(x0, x0, self.w1, {options})"
    verify(Case(tensors, [line], ["v0"], shard=(-2,), mode=mode, order=2))


def test_baddbmm_of_float8():
    case = Case(
        {
            "x0": "noise(1, 4, 10, 196, dtype=torch.float8_e5m2).contiguous(memory_format=torch.channels_last)",
            "w41": "noise(7, dtype=torch.float8_e5m2)",
            "w42": "noise(4, 196, 7, dtype=torch.float8_e5m2)",
        },
        [
            "v5 = torch.baddbmm(self.w41, x0.flatten(0, 1), self.w42)",
        ],
        outputs=["v5"],
    )
    verify(case)


@pytest.mark.parametrize("dtensors", [False, True])
@pytest.mark.parametrize("copy", ["x0.flip(0)", "x0.roll(2, 1)", "F.gelu(x0)"])
@pytest.mark.parametrize("use", ["v1 = v0", "v1 = v0 @ self.w1", "v1 = x2.copy_(v0) + 1"])
def test_copy_that_moves_nothing_keeps_its_values_when_the_input_is_written(use, copy, dtensors):
    tensors = {"x0": "noise(1, 2, 8)", "w1": "noise(8, 3).requires_grad_()", "x2": "noise(1, 2, 8)"}
    lines = [f"v0 = {copy}", "x0.neg_()", use]
    verify(Case(tensors, lines, ["v1"], shard=(-3,), mode="compile" if dtensors else "graph", dtensors=dtensors))


def test_complex_draw_after_another():
    case = Case(
        {
            "x0": "noise(1, 3, 3, 9, dtype=torch.complex128, mean=1000).permute([0, 1, 3, 2]).requires_grad_()",
        },
        [
            "v3 = x0 + torch.randint(9, (1, 3, 9, 3), device=x0.device)",
            "v5 = x0 * torch.rand_like(x0)",
        ],
        outputs=["v3", "v5"],
        own_draws=True,
        order=0,
    )
    verify(case)


@pytest.mark.parametrize("view", ["diagonal(1, -1, 0)", "as_strided((3, 2), (5, 2), 1)"])
def test_complex_scatter_through_a_view(view):
    tensors = {"x0": "noise(4, 3, 5, dtype=torch.complex128).requires_grad_()"}
    lines = ["v0 = x0 * 2", f"v0.{view}.mul_(3j)", f"v1 = x0.{view} * 1"]
    verify(Case(tensors, lines, ["v0", "v1"], shard=(-2,)))
