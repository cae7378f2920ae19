"""Drawn programs that once failed, shrunk: rare types."""

import pytest
from generator import Case, verify


def test_variance_of_complex_numbers():
    case = Case(
        {
            "x0": "noise(1, dtype=torch.complex64).expand([3])",
        },
        [
            "v1 = x0.var((-1,), keepdim=False, correction=0)",
        ],
        outputs=["v1"],
        mesh=(3,),
        shard=None,
    )
    verify(case)


def test_cast_to_float8():
    case = Case(
        {
            "x0": "noise(3, 7, dtype=torch.float64)[..., 1::2, :]",
        },
        [
            "v8 = x0.to(torch.float8_e5m2)",
        ],
        outputs=["v8"],
        shard=(-2,),
    )
    verify(case)


def test_product_of_float8():
    case = Case(
        {
            "x0": "noise(4, 2, 116, 14, dtype=torch.float8_e4m3fn)",
            "w50": "noise(2, 928, dtype=torch.float8_e4m3fn)",
        },
        [
            "v5 = self.w50 @ x0.flatten(0, 2)",
        ],
        outputs=["v5"],
        shard=(-2,),
        kernels=False,
    )
    verify(case)


def test_all_of_float8():
    case = Case(
        {
            "x0": "noise(12, 11, dtype=torch.float8_e4m3fn).permute([1, 0])",
        },
        [
            "v7 = x0.all((-1,), keepdim=False)",
        ],
        outputs=["v7"],
    )
    verify(case)


def test_index_add_of_uint16():
    case = Case(
        {
            "x0": "noise(11, 1, dtype=torch.uint16).expand([11, 4])",
            "w14": "torch.randint(4, (4,))",
        },
        [
            "v3 = x0.index_add(-1, self.w14, x0)",
        ],
        outputs=["v3"],
        mesh=(5,),
        shard=None,
    )
    verify(case)


def test_bilinear_resize_of_uint8():
    case = Case(
        {
            "x0": "noise(4, 194, 2, 8, dtype=torch.uint8, scale=4.61169e+18).permute([0, 2, 1, 3])",
        },
        [
            "v0 = F.interpolate(x0, (194, 16), mode='bilinear', align_corners=False)",
        ],
        outputs=["v0"],
        shard=(-2,),
    )
    verify(case)


def test_lone_strided_uint32_is_sent():
    case = Case(
        {
            "x0": "noise(3, 8, dtype=torch.uint32)",
        },
        [
            "v0 = prims.clone(x0.detach())",
            "x0[..., 0].copy_(x0[..., 0].roll(1, -1).clone())",
        ],
        outputs=["v0"],
        shard=(-2,),
    )
    verify(case)


def test_gather_of_booleans_on_two_axes():
    case = Case(
        {
            "x0": "noise(2, 1, 5, 10, dtype=torch.float64).requires_grad_()",
            "w1": "noise(1, 1, 1, 1, dtype=torch.float64)",
            "w2": "noise(1, dtype=torch.float64).requires_grad_()",
            "w4": "noise(3, 1, 1, 1, dtype=torch.float64).requires_grad_()",
            "w7": "torch.randint(2, (2, 3, 5, 10))",
        },
        [
            "v0 = F.conv2d(x0, self.w1, self.w2, (1, 1), (0, 0), dilation=(3, 1), groups=1)",
            "v1 = v0.contiguous(memory_format=torch.channels_last)",
            "v5 = F.conv2d(v1, self.w4, None, (3, 1), (0, 0), dilation=(2, 2), groups=1)",
            "v6 = v5.to(torch.bool)",
            "v9 = v6.gather(-2, self.w7)",
        ],
        outputs=["v9"],
        mesh=(2, 3),
        shard=(-1, -2),
    )
    verify(case)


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


def test_complex_random_op_after_another():
    case = Case(
        {
            "x0": "noise(1, 3, 3, 9, dtype=torch.complex128, mean=1000).permute([0, 1, 3, 2]).requires_grad_()",
        },
        [
            "v3 = x0 + torch.randint(9, (1, 3, 9, 3), device=x0.device)",
            "v5 = x0 * torch.rand_like(x0)",
        ],
        outputs=["v3", "v5"],
        own_random=True,
        order=0,
    )
    verify(case)


def test_upper_half_of_uint64_meets_floats():
    lines = ["v0 = x0.sum(-1, dtype=torch.float32)", "v1 = x0.sum(0, dtype=torch.complex128)"]
    edges = "torch.tensor([1, 2**62, 2**63 + 2**62], dtype=torch.uint64)"
    lines += ["v2 = torch.searchsorted(self.w2, x0.double())"]
    verify(Case({"x0": "noise(2, 11, 4, dtype=torch.uint64, scale=4e18)", "w2": edges}, lines, ["v0", "v1", "v2"]))


def test_shard_of_uint8_with_one_column_and_many_channels():
    line = "v0 = F.interpolate(x0.gt(0).mul(255).byte(), (9, 4), mode='bicubic')"
    verify(Case({"x0": "noise(2, 6, 61, 39, dtype=torch.float32)"}, [line], ["v0"], mesh=(3,)))


@pytest.mark.parametrize("mode", ["graph", "ops"])
@pytest.mark.parametrize(("dtype", "other"), [("complex64", "uint8"), ("int16", "int64"), ("float32", "int32")])
def test_split_last_dimension_is_viewed_as_another_type(dtype, other, mode):
    tensors = {"x0": f"noise(1, 28, dtype=torch.{dtype}, scale=99)"}
    verify(Case(tensors, [f"v0 = x0.view(torch.{other}) + 1"], ["v0"], mesh=(3,), mode=mode))


@pytest.mark.parametrize("order", ["inf", "-inf", "2", "0"])
def test_norm_of_a_lone_float8(order):
    tensors = {"x0": "noise(1, dtype=torch.float8_e5m2)"}
    verify(Case(tensors, [f"v0 = torch.linalg.vector_norm(x0, {order}, (-1,))"], ["v0"]))


def test_a_complex_convolution_one_column_wide_is_flattened():
    case = Case(
        {
            "x0": "noise(4, 2, 12, 1, dtype=torch.complex128)",
            "w2": "noise(2, 1, 3, 1, dtype=torch.complex128)",
            "w3": "noise(2, dtype=torch.complex128)",
        },
        [
            "v2 = F.conv2d(x0, self.w2, self.w3, (1, 3), (0, 0), dilation=(1, 1), groups=2)",
            "v6 = aten._reshape_alias(v2.contiguous(), [80], [1])",
        ],
        outputs=["v6"],
        kernels=False,
    )
    verify(case)


@pytest.mark.parametrize("mode", ["graph", "ops"])
def test_booleans_are_shifted(mode):
    lines = ["v1 = x0 << 1", "v2 = x0 >> x0.int()"]
    verify(Case({"x0": "noise(3, 14, dtype=torch.bool)"}, lines, ["v1", "v2"], mode=mode))


def test_a_float8_product_that_only_eager_mode_folds_into_one_matrix():
    x, w = "noise(1, 11, 4, 3, dtype=torch.float8_e4m3fn)", "noise(11, 8, dtype=torch.float8_e4m3fn)"
    verify(Case({"x0": f"{x}.permute(2, 3, 0, 1)", "w1": w}, ["v1 = x0 @ self.w1"], ["v1"], shard=(-3,)))
