"""Drawn programs that once failed, shrunk: unusual splits and windows."""

import pytest
from generator import Case, verify


def test_grouped_convolution_of_a_merged_split():
    case = Case(
        {
            "x0": "noise(2, 3, 12, 3, dtype=torch.int32)",
            "w6": "noise(6, 108, 2, dtype=torch.int64)",
        },
        [
            "v2 = prims.reshape(x0.detach(), [216])",
            "v6 = F.one_hot(v2.gt(0).long(), 3)",
            "v7 = F.conv1d(v6[None], self.w6, None, (1,), (0,), dilation=(1,), groups=2)",
        ],
        outputs=["v7"],
    )
    verify(case)


def test_reshape_with_no_common_factor():
    verify(Case({"x0": "noise(9, 4).requires_grad_()"}, ["v0 = (x0 * 2).reshape(4, 9).sin()"], ["v0"]))


def test_split_is_searched_beside_split_inputs():
    case = Case(
        {
            "x0": "noise(2, 12, 1, dtype=torch.complex64, scale=1e+17, mean=1e+20).requires_grad_()",
            "w3": "torch.randint(2, (7,))",
            "w12": "noise(1, 12, 1, dtype=torch.complex64).requires_grad_()",
            "w13": "noise(7, 12, 1, dtype=torch.bool, scale=9)",
            "w14": "torch.randint(2, (6,))",
            "w21": "torch.randint(6, (2, 12, 1))",
        },
        [
            "v0 = aten._unsafe_index(x0, [self.w3])",
            "v1 = F.interpolate(v0.real[None].gt(0).mul(255).byte(), (30, 29), mode='bilinear', antialias=True)",
            "torch._dynamo.graph_break()",
            "v2 = torch.where(self.w13, v0, self.w12)",
            "v3 = x0.to(torch.float32)",
            "torch._dynamo.graph_break()",
            "v4 = F.interpolate(v1.double().gt(0).mul(255).byte(), (9, 19), mode='bilinear', antialias=False)",
            "v5 = v3[..., self.w14 - 0, :, :]",
            "v6 = v2[..., :3:, :, :]",
            "v7 = aten.__xor__(v5.gt(0).int(), 1)",
            "v8 = v7.gather(-3, self.w21)",
        ],
        outputs=["v2", "v3", "v4", "v5", "v6", "v8"],
        mesh=(2, 2, 2),
        shard=None,
        mode="compile",
        kernels=False,
        machine="nvlink",
    )
    verify(case)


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
    verify(case, allow_known_gathers=True)


def test_dilated_window_of_minus_infinity_reports_its_first_true_row():
    line = "v0 = F.max_pool2d(x0, 2, 1, 1, dilation=2, return_indices=True)[1]"
    verify(Case({"x0": "torch.full((1, 5, 6), -inf)"}, [line], ["v0"], mesh=(2, 2), shard=(-2, -1)))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest", "nearest-exact"])
@pytest.mark.parametrize("scale", [(2, 1.01), (2.05, 1.3)])
def test_replicated_tensor_is_resized_op_by_op(mode, scale):
    tensors = {"x0": "noise(2, 9, 10, 24, dtype=torch.float32).requires_grad_()"}
    lines = ["v0 = x0.sum(1, keepdim=True)", f"v1 = F.interpolate(v0, scale_factor={scale}, mode={mode!r})"]
    verify(Case(tensors, lines, ["v1"], shard=(1,), mode="ops"))


def test_a_block_of_keys_whose_scores_are_all_minus_infinity_gets_no_weight():
    tensors = {"x0": "noise(1, 1, 8, 3).abs()", "w1": "torch.zeros(8, 1).index_fill(0, torch.tensor(4), -inf)"}
    line = "v1 = F.scaled_dot_product_attention(x0, x0 + self.w1, x0, is_causal=True)"
    verify(Case(tensors, [line], ["v1"], shard=(-2,)))


@pytest.mark.parametrize("mode", ["graph", "ops"])
def test_a_reflection_crops_one_dimension_to_nothing(mode):
    lines = ["v0 = F.pad(x0, [1, -1, -1, 0], 'reflect')"]
    verify(Case({"x0": "noise(6, 1, 11).requires_grad_()"}, lines, ["v0"], mode=mode))
