"""Drawn programs that were right, and that the comparison with eager mode once failed."""

import pytest
from generator import Case, verify
from generator.case import RETURN


def test_uninitialized_copies_may_differ():
    case = Case(
        {
            "x0": "noise(2, 63, 13, 40, dtype=torch.float32)[..., 1::2, :, :]",
            "w2": "torch.randint(13, (2, 31, 3, 40))",
        },
        [
            "v0 = x0.gather(-2, self.w2)",
            "v3 = v0 + torch.empty_like(v0).copy_(v0)",
        ],
        outputs=["v3"],
        shard=(-2,),
        mode="ops",
    )
    verify(case)


def test_causal_attention_with_large_scores():
    case = Case(
        {
            "x0": "noise(248, 3, 6, 2, dtype=torch.float64, mean=1000)",
        },
        [
            "v1 = F.scaled_dot_product_attention(x0, x0, x0, is_causal=True)",
        ],
        outputs=["v1"],
        shard=(-2,),
    )
    verify(case)


def test_copies_of_an_output_may_differ_by_rounding():
    tensors = {
        "x0": "noise(2, 1, 4, 15, 5, dtype=torch.cdouble)[..., 1::2, :]",
        "x14": "noise(1, 1, 4, 7, dtype=torch.cdouble)",
    }
    verify(Case(tensors, ["v0 = x14 * x0[..., 3]"], ["v0"]))


def test_exact_zero_is_within_rounding():
    case = Case(
        {
            "x0": "noise(1, dtype=torch.float32, holes=inf).expand([5]).requires_grad_()",
            "w1": "noise(1, dtype=torch.float32)",
        },
        [
            "v0 = F.instance_norm(x0[None, None], None, None, self.w1, None, True)",
            "v1 = v0.flatten(-3)",
            "v2 = v1.unfold(-1, 1, 2) * 1",
            "v3 = torch.logical_not(v2)",
        ],
        outputs=["v3"],
        shard=None,
        order=0,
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


def test_mean_of_shards_that_cancel_is_within_rounding():
    tensors = {"x0": "noise(2, 4, 6, 180, mean=100, slope=-1)", "w1": "torch.zeros(4).double()", "w2": "noise(4)"}
    lines = ["v0 = F.batch_norm(x0, self.w1, self.w2, None, None, True)"]
    verify(Case(tensors, lines, ["v0"], mesh=(4,), shard=None))


def test_sum_in_a_narrower_type_is_within_its_rounding():
    tensors = {"x0": "noise(98, 12, mean=100, slope=-2)"}
    verify(Case(tensors, ["v0 = x0.sum(-2, dtype=torch.float32)"], ["v0"], mesh=(4,), shard=(-2,)))


def test_noise_keeps_the_strides_that_a_float8_sum_needs():
    case = Case(
        {
            "x0": "noise(4, 3, 3, 2, dtype=torch.float8_e5m2)[..., 1::2, :, :]",
            "w18": "noise(1, 1, 2, 2, dtype=torch.float16).requires_grad_()",
        },
        [
            "v0 = x0.roll(6)",
            "v2 = x0.sum()",
            "v3 = v0.roll((-1, -2), (-4, -2))",
            "v7 = v3.sum(-2, dtype=torch.float16)",
            "v8 = torch.tensor([[-1, -1], [1, -1]]).half() + self.w18",
            "v9 = F.grid_sample(v7[None], v8, 'bicubic', 'border', False)",
            "v11 = v9.split([1, 1], -1)[1]",
        ],
        outputs=["v2", "v3", "v7", "v11"],
        shard=(-2,),
    )
    verify(case)


def test_an_input_with_gaps_is_dense_as_a_dtensor():
    tensors = {"x0": "noise(3, 2, 7, 9, dtype=torch.float32)[..., 1::2]"}
    verify(Case(tensors, [RETURN, "v1 = x0.contiguous()"], outputs=["v1"], mesh=(1,), mode="ops", dtensors=True))


def test_gelu_of_infinity_depends_on_the_kernel():
    verify(Case({"x0": "torch.tensor([[inf, 1, 2]] * 3)"}, ["v0 = F.gelu(x0)"], ["v0"]))


def test_resizing_infinity_at_an_edge_may_give_nan():
    line = "v0 = F.interpolate(x0, 2, mode='linear', align_corners=True)"
    verify(Case({"x0": "torch.tensor([[[0, 1, 2, inf]]])"}, [line], ["v0"]))


def test_attention_gives_an_infinite_value_no_weight():
    tensors = {
        "x0": "noise(1, 1, 6, 13, dtype=torch.float32, mean=100, slope=-2)",
        "w8": "noise(1, 1, 6, 13, dtype=torch.float32)",
        "w10": "(torch.rand(6, 6) < 0.6) | torch.eye(6).bool()",
        "w13": "noise(1, 1, 6, 13, dtype=torch.float32, holes=inf)",
    }
    line = "v5 = F.scaled_dot_product_attention(x0, self.w8, x0 + self.w13, self.w10)"
    verify(Case(tensors, [line], ["v5"], mesh=(3,), shard=(-2,)))


def test_a_nan_gradient_meets_a_convolution_s_padding():
    tensors = {
        "x0": "noise(4, 2, 4, 1, 9, dtype=torch.float32, holes=nan)",
        "w1": "noise(2, 2, 3, 3, 3, dtype=torch.float32).requires_grad_()",
    }
    verify(Case(tensors, ["v1 = F.conv3d(x0, self.w1, padding=1).square()"], ["v1"], shard=(-2,)))


def test_a_nan_takes_either_branch_of_a_derivative():
    verify(Case({"x0": "noise(40, 9, holes=nan).requires_grad_()"}, ["v1 = F.hardswish(x0)"], ["v1"]))


@pytest.mark.filterwarnings("ignore:aten.grid_sampler_2d")
def test_a_half_precision_linspace_rounds_by_the_size_of_its_ends():
    tensors = {"x0": "noise(7, 210, dtype=torch.float16, holes=-inf)", "w4": "noise(1, 7, 209, 2, dtype=torch.float16)"}
    lines = [
        "v1 = torch.meshgrid(*(torch.linspace(-1, 1, n, dtype=torch.float16) for n in (7, 209)), indexing='ij')",
        "v2 = torch.stack(v1[::-1], -1) + self.w4.sin() * 0.005",
        "v3 = F.grid_sample(x0[None, None, :, :-1], v2, 'nearest', 'reflection', True)",
    ]
    verify(Case(tensors, lines, ["v3"]))


def test_all_keys_of_a_head_hold_a_nan():
    tensors = {"x0": "noise(230, 4, 8, dtype=torch.bfloat16, holes=nan)"}
    lines = ["v1 = F.channel_shuffle(x0[None], 10)", "v2 = F.scaled_dot_product_attention(x0[None], v1, v1, scale=0.3)"]
    verify(Case(tensors, lines, ["v2"], mesh=(3, 2), shard=(-2, -3)))


def test_a_small_shard_sums_a_weights_gradient_in_turn():
    weight = "noise(1, 1, 3, dtype=torch.float32, scale=0.3).requires_grad_()"
    tensors = {"x0": "noise(223, 141, dtype=torch.float32)", "w7": weight, "w17": weight, "w18": weight}
    lines = [
        "v1 = x0.flatten(-2, -1)[None, None]",
        "v1.masked_fill_(v1 > 0, 1)",
        "v2 = F.leaky_relu(v1 - F.conv1d(v1, self.w7, padding=1).mean())",
        "v3 = F.conv1d(v2, self.w17, padding=1) * F.conv1d(v2, self.w18, padding=1)",
        "v4 = torch.autograd.grad(v3.sin().sum(), self.w17, retain_graph=True)[0]",
    ]
    verify(Case(tensors, lines, ["v4"], mesh=(4,), shard=(-2,)))


def test_a_second_derivative_may_not_pass_the_result_of_prod():
    tensors = {"x0": "noise(1, 2, 3, 24).requires_grad_()"}
    lines = ["v1 = x0.prod(1)", "v2 = v1 * 2"]
    verify(Case(tensors, lines, outputs=["v1", "v2"], mode="ops", dtensors=True, order=2, unused=("v1",), wrt=("v1",)))
