"""Drawn programs that once failed, shrunk: gradients and second derivatives."""

import pytest
from generator import Case, verify
from generator.case import BREAK, RETURN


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


def test_bias_gradient_beside_sharded_channels():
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


def test_half_norm_whose_backward_is_replicated():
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


def test_replicated_batch_norm_whose_input_needs_no_gradient():
    tensors = {"x0": "noise(2, 17, 13)", "w1": "noise(2)", "w2": "noise(2).requires_grad_()"}
    lines = ["v0 = x0.sum(-2)", "v1 = F.batch_norm(v0[None], None, None, self.w1, self.w2, True)"]
    verify(Case(tensors, lines, ["v1"], shard=(-2,), mode="ops"))


def test_result_of_a_checkpoint_that_two_layers_keep():
    tensors = {
        "x0": "noise(4, 2, 4, 25, dtype=torch.complex128)[..., 1::2].requires_grad_()",
        "w1": "noise(2, 2, 1, 1, dtype=torch.complex128)",
        "w2": "noise(1, 2, 2, 3, dtype=torch.complex128)",
        "w3": "noise(1, dtype=torch.complex128)",
    }
    lines = [
        "v0 = torch.utils.checkpoint.checkpoint(lambda t: t * t.mean(-1, keepdim=True), x0, use_reentrant=False)",
        "v1 = F.conv2d(v0, self.w1, dilation=(2, 3))",
        "v2 = F.conv2d(v0, self.w2, self.w3, padding=3, dilation=(3, 2))",
    ]
    verify(Case(tensors, lines, ["v1", "v2"], shard=(-2,)))


def test_a_pinned_input_has_a_gradient_of_its_own():
    lines = ["v1 = pin(x0, (-2,))", "v2 = x0.sin()"]
    verify(Case({"x0": "noise(7, 3).requires_grad_()"}, lines, ["v1", "v2"], wrt=("v1",)))


def test_autograd_grad_in_the_model_runs_the_hooks_of_an_input():
    lines = ["x0.register_hook(lambda g: g * 3)", "v1 = torch.autograd.grad(x0.sin().sum(), x0)[0]"]
    verify(Case({"x0": "noise(2, 8).requires_grad_()"}, lines, ["v1"], mode="compile"))


def test_a_replay_repeats_a_permutation_beside_a_sharded_tensor_of_the_seeds_shape():
    lines = ["v1 = x0.sum(0).sin()", "v2 = x0[torch.randperm(9)] * v1"]
    verify(Case({"x0": "noise(9, 2).requires_grad_()"}, lines, ["v1", "v2"], own_random=True, wrt=("v1",)))


def test_a_returned_tensor_retains_its_gradient():
    lines = ["v1 = x0.sin()", "v1.retain_grad()"]
    verify(Case({"x0": "noise(2, 8).requires_grad_()"}, lines, ["v1"], mode="compile"))


def test_a_graph_that_gets_none_for_a_gradient_gives_none():
    tensors = {"x0": "noise(4, 6).requires_grad_()", "w1": "noise(6).requires_grad_()"}
    hook = "self.register_full_backward_hook(lambda m, i, o: None)"  # it passes None on for an unused output
    lines = ["v1 = x0 * self.w1", BREAK, "v2 = x0.sin()"]
    verify(Case(tensors, lines, ["v1", "v2"], before=(hook,), unused=("v1",)))


@pytest.mark.parametrize("part", ["1::2", "1:"])
def test_an_input_with_gaps_or_an_offset_does_not_count_as_written(part):
    lines = ["v1 = x0[None]", BREAK, "v2 = v1.sin()"]
    verify(Case({"x0": f"noise(9, 6)[{part}].requires_grad_()"}, lines, ["v2"]))


@pytest.mark.parametrize(
    "options", [{}, {"mode": "ops"}, {"mode": "compile", "dtensors": True, "sharded_weights": True}]
)
def test_a_model_that_is_called_under_no_grad_may_enable_gradients(options):
    tensors = {"x0": "noise(4, 6).requires_grad_()", "w1": "noise(6, 6).requires_grad_()"}
    lines = ["with torch.enable_grad(): v1, v2 = torch.autograd.grad((x0 @ self.w1).sin().sum(), (x0, self.w1))"]
    lines += [
        "v3 = x0.cos()",
        "with torch.enable_grad(): v4 = v3 * x0",
    ]
    lines += ["v5 = v4 * v4.requires_grad + v3.requires_grad"]
    verify(Case(tensors, lines, ["v1", "v2", "v5"], order=0, **options))


def test_a_replay_repeats_complex_random_numbers():
    lines = ["v1 = x0 * torch.rand(x0.shape, dtype=x0.dtype)", "v2 = v1.sin()"]
    tensors = {"x0": "noise(4, 6, dtype=torch.complex128).requires_grad_()"}
    verify(Case(tensors, lines, ["v1", "v2"], own_random=True, wrt=("v1",)))


def test_a_graph_gets_a_lazy_conjugate_as_its_gradient():
    lines = ["v0 = x0.to(torch.complex128)", RETURN, "v1 = v0.conj()"]
    verify(Case({"x0": "noise(7).requires_grad_()"}, lines, ["v1"]))


@pytest.mark.parametrize("mode", ["graph", "compile"])
@pytest.mark.parametrize("line", ["v0 = x0.sigmoid().mul_(2)", "v0 = x0 // 2"])
def test_a_backward_that_would_raise_is_never_run(line, mode):
    lines = [line, "v1 = x0.sin()"]
    verify(Case({"x0": "noise(3, 7).requires_grad_()"}, lines, ["v0", "v1"], unused=("v0",), mode=mode))


@pytest.mark.parametrize("line", ["F.scaled_dot_product_attention(v0, v0, v0)", "F.pad(v0, (1, 1), 'circular')"])
def test_an_unused_result_of_a_module_with_a_backward_hook_gives_no_gradient(line):
    tensors = {"x0": "noise(2, 3, 8).requires_grad_()", "w1": "noise(8).requires_grad_()"}
    lines, hook = (
        ["v0 = x0 * self.w1", f"v1 = {line}", "v2 = x0.sin()"],
        "self.register_full_backward_hook(lambda *_: None)",
    )
    verify(Case(tensors, lines, ["v1", "v2"], unused=("v1",), before=(hook,), mode="ops"))


def test_second_derivative_of_abs_passes_a_zero_tensor_without_memory():
    case = Case(
        {
            "x0": "noise(1, 3, 12, 1, dtype=torch.uint16, scale=99)",
            "m35": "nn.Linear(1, 1, dtype=torch.float64)",
            "w47": "noise(1, 3, 12, 1, dtype=torch.float64)",
        },
        ["v10 = self.m35(x0.double())", "v12 = torch.abs(v10)", "v14 = v12 + self.w47"],
        outputs=["v10", "v14"],
        mode="ops",
        dtensors=True,
        machine="nvlink",
        order=2,
        leaves=False,
        sharded_weights=True,
        unused=("v10",),
        wrt=("v10",),
        by="inputs",
    )
    verify(case)


@pytest.mark.parametrize("mode", ["compile", "ops"])
@pytest.mark.parametrize("dtensors", [False, True])
@pytest.mark.parametrize("keyword", ["create_graph", "retain_graph"])
def test_a_result_retains_the_gradient_of_a_backward_inside_the_call(mode, dtensors, keyword):
    lines = ["v0 = x0 * 2", "v0.retain_grad()", f"v1 = torch.autograd.grad(v0.sin().sum(), x0, {keyword}=True)[0]"]
    verify(Case({"x0": "noise(2, 6).requires_grad_()"}, lines, ["v0", "v1"], mode=mode, dtensors=dtensors))
