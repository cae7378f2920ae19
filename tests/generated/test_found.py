"""Programs that `scripts/soak` has found wrong, as it printed them."""

from generator import Case, verify
from generator.case import BREAK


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


def test_input_that_requires_grad_is_written_after_a_cast():
    case = Case(
        {
            "x0": "noise(1, 4, 189, 12, dtype=torch.float64, mean=1000).requires_grad_()",
            "x1": "noise(1, 1, 189, 1, dtype=torch.float64).requires_grad_()",
            "w3": "noise(4, dtype=torch.float32).requires_grad_()",
            "w4": "noise(4, dtype=torch.float32).requires_grad_()",
            "w5": "noise(12, 1, 3, 3, dtype=torch.float32).requires_grad_()",
        },
        [
            "v0 = x0 + torch.randn((1, 4, 189, 12), dtype=torch.float64, device=x0.device)",
            "v1 = v0 > x1",
            "v2 = x0.to(torch.float32)",
            "x0[..., 1::, :] += 1",
            "x0.transpose(0, -4).neg_()",
            "v5 = F.group_norm(v2, 2, self.w3, self.w4)",
            "v6 = F.gelu(v5)",
            "v7 = F.conv2d(v5, self.w5, None, (3, 3), (0, 0), dilation=(1, 3), groups=4)",
            "v8 = v6.var((-4, -2), keepdim=False, correction=0)",
            "v9 = v8.prod()",
        ],
        outputs=["v1", "v2", "v7", "v9"],
        mesh=(4,),
        shard=(-2,),
        budget=1.2,
        own_draws=True,
        leaves=False,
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


def test_moved_split_beside_a_written_input():
    case = Case(
        {
            "x0": "noise(4, 1, 7, 29, dtype=torch.float16, scale=0.001)[..., 1::2]",
            "w1": "noise(1, dtype=torch.float16).requires_grad_()",
            "x3": "noise(13, 7, 4, 1, dtype=torch.float16).permute([2, 3, 1, 0]).requires_grad_()",
            "w9": "noise(2, 27, 7, dtype=torch.bool, scale=9)",
        },
        [
            "v0 = torch.addcmul(x0, self.w1, x0.roll(1, -3), value=2)",
            "v1 = x0.detach().view(torch.int16)",
            "x0[..., :-1:].mul_(x3.clone())",
            "v3 = torch.fft.fftshift(v1, dim=(-4, -3))",
            "v4 = 3 - v1",
            "v5 = v4.view([2, 28, 7])",
            "v6 = v5.split([1, 27], -2)[1]",
            "v7 = torch.where(self.w9, v6, v6.flip(-2))",
            "v8 = prims.gt(v7.double().detach(), v7.double().detach().flip(-1))",
            "v9 = prims.mul(v4.double().detach(), v4.double().detach().flip(-1))",
            "v10 = v9.mean((-3, -1), keepdim=False)",
            "v11 = v10.any(-2, keepdim=False)",
        ],
        outputs=["v0", "v3", "v4", "v8", "v10", "v11"],
        mesh=(2, 2, 2),
        shard=None,
        machine="nvlink",
        own_draws=True,
    )
    verify(case)


def test_written_input_is_read_again_in_the_backward():
    case = Case(
        {
            "x0": "noise(11, 217, dtype=torch.float64)[..., 1::2, :]",
            "w7": "noise(217, dtype=torch.float64).requires_grad_()",
        },
        [
            "x0[..., 2::3, :].mul_(2)",
            "v4 = torch.mv(x0, self.w7)",
        ],
        outputs=["v4"],
        mode="compile",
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


def test_second_derivative_of_a_complex_product():
    case = Case(
        {
            "x0": "noise(14, 197, dtype=torch.complex128).requires_grad_()",
            "x6": "noise(14, 197, dtype=torch.complex128)",
        },
        [
            "v1 = torch.tensordot(x0, x6, dims=([-1], [-1]))",
        ],
        outputs=["v1"],
        mode="compile",
        order=2,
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


def test_bias_gradient_beside_split_channels():
    case = Case(
        {
            "x0": "noise(227, 115, dtype=torch.float32)",
            "w11": "noise(2, 226, 1, dtype=torch.float64)",
            "w12": "noise(2, dtype=torch.float64).requires_grad_()",
        },
        [
            "v0 = x0.diff(dim=-2)",
            "v5 = prims.convert_element_type(v0.detach(), torch.float64)",
            "v8 = F.conv1d(v5[None], self.w11, self.w12, (1,), (0,), dilation=(1,), groups=1)",
        ],
        outputs=["v8"],
        shard=(-2,),
    )
    verify(case)


def test_second_derivative_of_a_circular_pad_op_by_op():
    case = Case(
        {
            "x0": "noise(152, 4, 5, 10, dtype=torch.float32).permute([1, 3, 0, 2]).requires_grad_()",
        },
        [
            "v1 = F.pad(x0.flatten(0, 1), [1, 0, 0, 1], 'circular')",
            "v3 = F.avg_pool1d(v1, (2,), (1,), (0,), ceil_mode=False, count_include_pad=True)",
        ],
        outputs=["v3"],
        mode="ops",
        order=2,
    )
    verify(case)


def test_shuffle_that_moves_nothing_still_copies():
    verify(Case({"x0": "noise(2, 3, 10, 13)"}, ["v2 = F.channel_shuffle(x0, 3)", BREAK], ["v2"], mode="compile"))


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


def test_float8_buffer_is_written():
    case = Case(
        {
            "x0": "noise(2, 203, 3, 11, dtype=torch.float8_e5m2).permute([2, 0, 3, 1])",
            "w1": "noise(3, 2, 11, 203, dtype=torch.float8_e5m2)",
        },
        [
            "self.w1[..., 0] = x0.detach().flatten()[-1]",
            "v1 = F.pad(x0, [-2, -2], 'constant', 0)",
        ],
        outputs=["v1"],
        mode="compile",
    )
    verify(case)


def test_half_norm_whose_backward_is_whole():
    case = Case(
        {
            "x0": "noise(3, 1, 111, 10, dtype=torch.float64).requires_grad_()",
            "x1": "noise(3, 1, 10, dtype=torch.float16).requires_grad_()",
            "w5": "noise(1, dtype=torch.float16).requires_grad_()",
            "w6": "torch.zeros(1, dtype=torch.float16)",
            "w7": "torch.ones(1, dtype=torch.float16)",
        },
        [
            "v1 = x0.sum(-2, dtype=torch.float16)",
            "v2 = torch.einsum('...ij,...kj->...ik', v1, x1)",
            "v2[..., ::, :].mul_(v2.clone())",
            "v5 = v2.var((-2,), keepdim=True, correction=0)",
            "v6 = F.batch_norm(v5, self.w6, self.w7, self.w5, None, True)",
        ],
        outputs=["v6"],
        mesh=(3,),
        shard=(-2,),
        mode="ops",
        calls=2,
        leaves=False,
    )
    verify(case)


def test_copies_of_an_output_may_differ_by_rounding():
    tensors = {
        "x0": "noise(2, 1, 4, 15, 5, dtype=torch.cdouble)[..., 1::2, :]",
        "x14": "noise(1, 1, 4, 7, dtype=torch.cdouble)",
    }
    verify(Case(tensors, ["v0 = x14 * x0[..., 3]"], ["v0"]))


def test_output_that_is_a_view_only_inside_the_graph():
    case = Case(
        {
            "x0": "noise(4, 3, 15, 3, dtype=torch.float32, scale=1e-16)[..., 1::2, :].requires_grad_()",
        },
        [
            "v1 = x0.movedim(-1, 0)",
            "torch._dynamo.graph_break()",
            "torch._dynamo.graph_break()",
            "torch._dynamo.graph_break()",
            "v6 = v1.repeat_interleave(2, -1)",
            "torch._dynamo.graph_break()",
            "v11 = v6.flip(-3) if x0.flatten()[-1].item() == 0 else v6 * 2",
        ],
        outputs=["v11"],
        shard=None,
        mode="compile",
        dtensors=True,
        kernels=False,
        order=2,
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


def test_write_reaches_a_pinned_tensor_op_by_op():
    case = Case(
        {
            "x0": "noise(3, 2, 7, 10, dtype=torch.complex128, scale=1e+152, mean=1e+155).requires_grad_()",
            "w1": "torch.randperm(3)[:2]",
        },
        [
            "v0 = pin(x0, (None,))",
            "x0[..., self.w1, :, :, :] = x0[..., self.w1, :, :, :] * 2",
        ],
        outputs=["v0"],
        shard=(-4,),
        mode="ops",
        dtensors=True,
        kernels=False,
        machine="nvlink",
        order=0,
    )
    verify(case)


def test_second_derivative_through_a_zero_tensor():
    case = Case(
        {
            "x0": "noise(7, 87, dtype=torch.float32, scale=1e+16).requires_grad_()",
        },
        [
            "v0 = torch.polar(x0.abs(), x0)",
            "torch._dynamo.graph_break()",
        ],
        outputs=["v0"],
        mode="compile",
        order=2,
    )
    verify(case)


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
