"""Programs that `scripts/soak --compiled` has found wrong: their faults lie between us and Inductor."""

import pytest
from generator import Case, real_ranks
from generator.case import RETURN

CASES = {
    "no-op on an input that the backward repeats": Case(
        {"x0": "noise(4, 12, 6).requires_grad_()", "w1": "torch.randint(12, (5,))"},
        ["v0 = x0[:, self.w1 - 0]"],
        ["v0"],
    ),
    "a result beside a detached copy that Inductor drops": Case(
        {"x0": "noise(1, 1, 10).requires_grad_()", "w1": "noise(1, 1, 1)"},
        ["v0 = F.conv1d(x0, self.w1)", "v1 = prims.convert_element_type(v0.detach(), torch.float64)"],
        ["v1", "v0"],
        shard=(-3,),
        mode="compile",
        dtensors=True,
    ),
    "a complex result is written": Case(
        {"x0": "noise(3, 6, dtype=torch.complex128).requires_grad_()"}, ["v0 = x0 * 2", RETURN, "v0.neg_()"], ["v0"]
    ),
    "deviation of half precision": Case({"x0": "noise(4, 90, dtype=torch.float16)"}, ["v0 = x0.std(-1)"], ["v0"]),
    "variance of values whose squares overflow": Case(
        {
            "x0": "noise(4, 7, 11, dtype=torch.float32, scale=1e17, mean=1e20)",
            "x1": "noise(3, 6, 1100, dtype=torch.float32, scale=1e18)",
        },
        ["v0 = x0.var()", "v1 = torch.var_mean(x0)[0]", "v2 = x1.var(-1, correction=0)", "v3 = x1.bfloat16().var(-1)"],
        ["v0", "v1", "v2", "v3"],
        shard=(-2,),
    ),
    "last windows that reach beyond the padding": Case(
        {"x0": "noise(3, 2, 19, 13).requires_grad_()"},
        [
            "v0 = F.avg_pool2d(x0, (4, 3), 3, (1, 0), ceil_mode=True)",
            "v1 = F.avg_pool3d(x0, (1, 3, 4), ceil_mode=True, padding=(0, 0, 1))",
            "v2 = F.avg_pool1d(x0[0], 2, ceil_mode=True)",
        ],
        ["v0", "v1", "v2"],
        shard=(-2,),
    ),
    "random ops that Inductor rewrites": Case(
        {"x0": "noise(5, 37)"},
        [
            "v0 = torch.bernoulli(x0.sigmoid()) + torch.bernoulli(x0.mT.sigmoid()).mT",
            "v1 = x0.mT.clone().bernoulli_(x0.mT.sigmoid())",
            "v2 = torch.normal(x0, 2.0) + torch.rand_like(x0.mT).mT + torch.randn_like(x0) + torch.randint_like(x0, 9)",
            "v3 = x0.clone().uniform_() + x0.clone().exponential_() + x0.clone().normal_() + F.dropout(x0)",
            "v4 = F.rrelu(x0, training=True) + x0.clone().log_normal_() + torch.poisson(x0.abs())",
        ],
        ["v0", "v1", "v2", "v3", "v4"],
    ),
    "own part of a gathered tensor, whose memory is used again": Case(
        {
            "x0": "noise(398, 72, dtype=torch.float32)",
            "x1": "noise(72, dtype=torch.float32).requires_grad_()",
            "w5": "noise(5, 398, dtype=torch.float32)",
        },
        [
            "v0 = x0 * x1",
            "v1 = v0 * torch.rand_like(v0)",
            "v2 = x0 * torch.randn_like(x0)",
            "v4 = F.avg_pool1d(v1[None], 3, 3, 1, ceil_mode=True)",
            "v5 = self.w5 @ x0",
            "v7 = x0 + torch.randint(9, (398, 72), device=x0.device)",
            "v8 = F.dropout(v5, 0.3)",
        ],
        ["v2", "v4", "v7", "v8"],
        shard=None,
    ),
    "polar of a shard with one column": Case(
        {"x0": "noise(2, 2, 2, 8).contiguous(memory_format=torch.channels_last)"},
        [
            "v0 = F.adaptive_max_pool2d(x0, (1, 4), return_indices=True)[1].mT",
            "v1 = torch.polar(v0.double().abs(), v0.double())",
        ],
        ["v1"],
        mesh=(2, 2),
        shard=(-2, -1),
    ),
    "complex scatter that is read after an exchange": Case(
        {
            "x0": "noise(5, 1, 7, 12, dtype=torch.complex128)[1::2].requires_grad_()",
            "w1": "noise(3, 1, 3, 2, dtype=torch.complex128)",
        },
        [
            "v0 = F.conv2d(x0, self.w1, None, (2, 1), (0, 3))",
            "v1 = x0.contiguous().as_strided((12, 7, 1, 2), (1, 12, 84, 84)) * 1",
        ],
        ["v0", "v1"],
    ),
    "redistributed input that gets no gradient": Case(
        {"x0": "noise(2, 8).requires_grad_()", "x1": "noise(2, 8).requires_grad_()"},
        ["v0 = x0 * (x0 > x1)"],
        ["v0"],
        mode="compile",
        dtensors=True,
    ),
    "write to a row of unsigned integers": Case(
        {"x0": "noise(3, 4, 18, dtype=torch.uint32, scale=99)", "x1": "noise(3, 18, dtype=torch.uint64, scale=99)"},
        ["x0[:, 0].fill_(2)", "x1[..., 1::2].zero_()", "x1[0].mul_(2)", "v0 = F.pad(x0, [1, 2]).double()"],
        ["v0"],
    ),
    "booleans that are accumulated": Case(
        {"x0": "noise(3, 8)", "w1": "torch.randint(3, (3,))"},
        [
            "v0 = x0.isnan()",
            "v1 = aten.index_put(v0, [self.w1], v0.roll(1, -1), True)",
            "v2 = x0.gt(0).index_add(0, self.w1, x0.lt(-1))",
            "v3 = x0.gt(0).scatter_add(0, self.w1[:, None].expand(3, 8), x0.lt(-1))",
        ],
        ["v1", "v2", "v3"],
    ),
    "indices and a grid that are made of NaN": Case(
        {
            "x0": "noise(2, 64, dtype=torch.float32, holes=nan)",
            "x1": "noise(2, 64, dtype=torch.float32).requires_grad_()",
        },
        [
            "v0 = torch.arange(64) + x0.tanh()",
            "v1 = x1.sin().gather(1, (v0.floor().long() + 1).clamp(0, 63))",
            "v2 = x1.scatter_add(1, v0.int().clamp(0, 63).long(), x1.cos())",
            "v3 = torch.stack([v0 / 32 - 1, v0 * 0], -1)[None]",
            "v4 = F.grid_sample(x1.sin()[None, None], v3, 'bicubic', 'border', False)",
        ],
        ["v1", "v2", "v4"],
    ),
    "a NaN query in eager mode's plain form of attention": Case(
        {
            "x0": "noise(1, 1, 4, 9, dtype=torch.float32, holes=nan)",
            "x1": "noise(1, 1, 4, 9, dtype=torch.float32).requires_grad_()",
        },
        ["v0 = F.scaled_dot_product_attention(x0.mT, x1.mT, x1.mT.sin(), is_causal=True)"],
        ["v0"],
    ),
    "results of no-ops, whose operands are then written": Case(
        {"x0": "noise(4, 12)", "x1": "noise(5)", "x2": "noise(5)"},
        [
            "v0 = x1 + x1.new_zeros(5)",
            "v1 = x0.cumsum(-1)",
            "v2 = x2[1:] * 1",
            "v3 = x2.sin()",
            "v4 = (v3 / 1)[None]",
            "x1.neg_()",
        ],
        ["v0", "v1", "v2", "v3", "v4"],
        order=0,
        leaves=False,
    ),
    "a view of an input and a no-op beside an op with an effect": Case(
        {"x0": "noise(4, 12)", "x1": "noise(3, 3)"},
        ["v0 = x0.cumsum(-1)", "v1 = x1[1:]", "v2 = x1 * 1", "v3 = torch.linalg.inv(x1)"],
        ["v0", "v1", "v2", "v3"],
        order=0,
    ),
    "a short sum beside a transposed operand": Case(
        {"x0": "noise(4, 64, 3, dtype=torch.float32)", "x1": "noise(4, 3, 64, dtype=torch.float32)"},
        ["v0 = (x0 * x1.mT).sum(-1)"],
        ["v0"],
    ),
    "truth values of float8": Case(
        {"x0": "noise(272, dtype=torch.float8_e5m2)"},
        ["v0 = x0.all(-1, keepdim=True)", "v1 = x0.any(-1)", "v2 = x0.bool()"],
        ["v0", "v1", "v2"],
    ),
    "padding of complex numbers whose memory format is ambiguous": Case(
        {
            "x0": "noise(1, 4, 1, 4, dtype=torch.complex128)",
            "w3": "torch.randint(1, (8, 1))",
            "w4": "torch.randint(4, (3,))",
            "w8": "noise(2, 4, 1, 1, dtype=torch.complex128)",
            "w9": "noise(2, dtype=torch.complex128)",
            "w14": "torch.rand((1, 2, 3, 2)).argsort(-1)",
        },
        [
            "v3 = x0[..., self.w3, self.w4]",
            "v5 = F.conv2d(v3, self.w8, self.w9, (3, 2), dilation=(3, 2))",
            "v10 = v5.scatter(-1, self.w14, v5.flip(-3))",
        ],
        ["v10"],
        mesh=(2, 2),
        shard=(-2, -1),
        mode="compile",
    ),
    "attention on a rank whose shards of the inputs are empty": Case(
        {"x0": "noise(4, 1, 4, dtype=torch.float32).requires_grad_()", "w1": "noise(4, 1, 4, dtype=torch.float32)"},
        ["v0 = F.scaled_dot_product_attention(x0, x0 + self.w1, x0)"],
        ["v0"],
        mesh=(3,),
        shard=(-1,),
        machine="distant",
    ),
}


@pytest.mark.slow
@pytest.mark.ranks
def test_through_inductor_on_real_ranks():
    assert real_ranks.failures_on_ranks(CASES) == dict.fromkeys(CASES)
