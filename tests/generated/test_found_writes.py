"""Drawn programs that once failed, shrunk: writes in place, views and copies."""

import pytest
from generator import Case, verify
from generator.case import BREAK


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
        own_random=True,
        leaves=False,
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
        own_random=True,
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


def test_shuffle_that_moves_nothing_still_copies():
    verify(Case({"x0": "noise(2, 3, 10, 13)"}, ["v2 = F.channel_shuffle(x0, 3)", BREAK], ["v2"], mode="compile"))
    verify(Case({"x0": "noise(1, 8, 13)"}, ["v2 = F.channel_shuffle(x0, 1)", "x0.neg_()"], ["v2"], mode="compile"))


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


@pytest.mark.parametrize("dtensors", [False, True])
@pytest.mark.parametrize("copy", ["x0.flip(0)", "x0.roll(2, 1)", "F.gelu(x0)"])
@pytest.mark.parametrize("use", ["v1 = v0", "v1 = v0 @ self.w1", "v1 = x2.copy_(v0) + 1"])
def test_copy_that_moves_nothing_keeps_its_values_when_the_input_is_written(use, copy, dtensors):
    tensors = {"x0": "noise(1, 2, 8)", "w1": "noise(8, 3).requires_grad_()", "x2": "noise(1, 2, 8)"}
    lines = [f"v0 = {copy}", "x0.neg_()", use]
    verify(Case(tensors, lines, ["v1"], shard=(-3,), mode="compile" if dtensors else "graph", dtensors=dtensors))


@pytest.mark.parametrize("view", ["diagonal(1, -1, 0)", "as_strided((3, 2), (5, 2), 1)"])
def test_complex_scatter_through_a_view(view):
    tensors = {"x0": "noise(4, 3, 5, dtype=torch.complex128).requires_grad_()"}
    lines = ["v0 = x0 * 2", f"v0.{view}.mul_(3j)", f"v1 = x0.{view} * 1"]
    verify(Case(tensors, lines, ["v0", "v1"], shard=(-2,)))


@pytest.mark.parametrize("mode", ["graph", "ops"])
@pytest.mark.parametrize("write", ["v0.neg_()", "v1.add_(v0)", "v2.add_(1)"])
def test_write_after_an_attention_that_eager_mode_does_not_fuse(write, mode):
    lines = [
        "v0 = x0 * 2",
        "v2 = x0[..., :6].detach() * 1",
        "v1 = F.scaled_dot_product_attention(v0, v0, x0, v2)",
        write,
    ]
    verify(Case({"x0": "noise(2, 2, 8, 6).mT.requires_grad_()"}, lines, ["v0", "v1"], shard=(2,), mode=mode))


def test_written_input_links_the_backwards_of_two_calls():
    lines = ["x0[x0 > 0] = 1", "v0 = x0.roll(3, 0)", "x0.neg_()"]
    tensors = {"x0": "noise(8, 7, mean=1000).requires_grad_()"}
    verify(Case(tensors, lines, ["v0"], shard=(0,), calls=2, leaves=False))


def test_a_view_of_a_trained_input_is_returned_and_the_input_written_under_no_grad():
    verify(Case({"x0": "noise(3, 6).requires_grad_()"}, ["v0 = x0.t()", "x0.neg_()"], ["v0"], order=0))


def test_weights_are_sharded_for_a_model_that_assigns_to_their_data():
    tensors = {"x0": "noise(4, 3, 9)", "w1": "noise(4, 1, 9).requires_grad_()"}
    lines = ["self.w1.data = 0.5 * self.w1.data + x0.detach().mean(-2, keepdim=True)", "v1 = x0 + self.w1"]
    verify(Case(tensors, lines, ["v1"], shard=(-2,), sharded_weights=True))


def test_weights_are_sharded_for_a_model_that_returns_a_view_of_an_input_that_it_writes():
    lines = ["v0 = x0 * 2", "v1 = x0.t()", "x0.neg_()"]
    verify(Case({"x0": "noise(4, 6).requires_grad_()"}, lines, ["v0", "v1"], order=0, sharded_weights=True))


@pytest.mark.parametrize("write", ["self.w1.data *= self.w2", "self.w1.data = self.w1.data * self.w2"])
def test_a_weight_whose_data_is_assigned_gets_its_gradient_from_one_of_two_results(write):
    tensors = {"x0": "noise(4, 6).requires_grad_()", "w1": "noise(6).requires_grad_()", "w2": "noise(6)"}
    verify(Case(tensors, [write, "v1 = x0 * self.w1", "v2 = x0.sin()"], ["v1", "v2"]))


@pytest.mark.parametrize("lines", [["x0.neg_()"], [BREAK, "x0.neg_()"]])
def test_a_replay_copies_an_input_with_gaps_where_the_forward_did(lines):
    tensors = {"x0": "noise(3, 17)[:, 1::2]", "w1": "noise(8).requires_grad_()"}
    lines = ["v1 = x0.contiguous() * self.w1", "v2 = v1.sin()", *lines]
    verify(Case(tensors, lines, ["v1", "v2"], wrt=("v1",), mode="compile"))


def test_one_of_several_views_of_an_input_with_new_data():
    lines = ["x0.data = x0.data.flip(-1)", "v1 = x0.split([1, 1])[1]"]
    verify(Case({"x0": "noise(2, 7).requires_grad_()"}, lines, ["v1"], mode="compile"))


@pytest.mark.parametrize("mode", ["graph", "compile"])
@pytest.mark.parametrize("base", ["x0", "x0 * 2"])
@pytest.mark.parametrize(
    "write",
    [
        "v1.masked_fill_(v1 > 0, 1)",
        "aten.tril_(v1)",
        "v1.scatter_(0, torch.tensor([[1, 0]]), 1)",
        "v1[1:].fill_diagonal_(1)",
    ],
)
def test_a_view_follows_a_write_to_a_transposed_tensor(write, base, mode):
    lines = [f"v0 = {base}", "v1 = v0.t()", write, "v2 = v0.view(-1) * 2"]
    verify(Case({"x0": "noise(8, 4).requires_grad_()"}, lines, ["v2"], mode=mode, leaves=False))


@pytest.mark.parametrize("mode", ["graph", "compile"])
@pytest.mark.parametrize(
    "line", ["self.w2 = self.w2 + x0.sum(-1)", "if not hasattr(self, 'p0'): self.p0 = nn.Parameter(x0.amax(-1))"]
)
def test_state_is_assigned_before_an_index_is_out_of_range(line, mode):
    tensors = {"x0": "noise(7, 14)", "w1": "torch.zeros(3).long()", "w2": "noise(7)"}
    before = "self.fails = call == 0 and (IndexError, RuntimeError)", "self.w1.fill_(7 if call == 0 else 0)"
    verify(Case(tensors, [line, "v1 = x0[self.w1]"], ["v1"], calls=2, before=before, mode=mode))


@pytest.mark.parametrize("mode", ["graph", "ops"])
def test_two_views_of_an_input_keep_their_gradients_when_it_gets_other_data(mode):
    lines = ["v1, v2, v3 = x0[None], x0.view_as(x0), x0 + 1", "x0.data = x0.data.flip(-2)"]
    verify(Case({"x0": "noise(2, 9, 2).requires_grad_()"}, lines, ["v1", "v2", "v3"], mode=mode))


@pytest.mark.parametrize("mode", ["compile", "ops"])
def test_a_hook_stays_on_a_sharded_weight_whose_data_was_written(mode):
    tensors = {"x0": "noise(4, 9)", "w1": "noise(4, 9).requires_grad_()", "w2": "noise(4, 9)"}
    lines = ["self.w1.data *= self.w2", "v1 = x0 + self.w1", "self.w1.register_hook(lambda g: g * 2)"]
    verify(Case(tensors, lines, ["v1"], calls=2, sharded_weights=True, mode=mode))


def test_a_view_from_no_grad_is_kept_while_its_base_is_written():
    lines = ["self.kept['k'] = x0[None]", "x0[...] = 2", "v1 = x0.sin()"]
    verify(Case({"x0": "noise(2, 10).requires_grad_()"}, lines, ["v1"], order=0, sharded_weights=True))


@pytest.mark.parametrize("mode", ["graph", "ops"])
def test_a_hook_of_an_input_runs_after_a_write_to_its_data(mode):
    lines = ["x0.data *= 2", "v1 = torch.autograd.grad(x0.sin().sum(), x0)[0]"]
    before = ("x0.register_hook(lambda g: g.flip(-1))",)
    verify(Case({"x0": "noise(3, 8).requires_grad_()"}, lines, ["v1"], leaves=False, before=before, mode=mode))


@pytest.mark.parametrize("mode", ["graph", "compile"])
def test_a_backward_that_never_runs_would_raise_for_a_write_to_a_view(mode):
    lines = ["x0[1:].tanh_()", "x0[..., 0].neg_()", "v1 = x0.argmax(0)"]
    verify(Case({"x0": "noise(3, 8).requires_grad_()"}, lines, ["v1"], leaves=False, mode=mode))


def test_a_closures_variable_is_assigned_before_an_op_that_may_raise():
    lines = ["v0 = x0 * 2", BREAK, "v1 = v0.sin()", "v2 = torch.linalg.vector_norm((lambda y: y + v1)(v0))"]
    verify(Case({"x0": "noise(2, 6).requires_grad_()"}, lines, ["v2"], mode="compile"))


def test_an_input_that_a_write_gives_a_history_keeps_it_through_a_write_to_its_data():
    case = Case(
        {
            "x0": "noise(1, 1, 10, 1, dtype=torch.float32)",
            "x8": "noise(1, 1, dtype=torch.float32).requires_grad_()",
            "w24": "noise(10, 10, dtype=torch.float32)",
        },
        [
            "x0[..., 2::, :] = x8.clone()",
            "x0.data += 2",
            "v7 = F.scaled_dot_product_attention(x0, x0.flip(-1), x0, self.w24)",
        ],
        outputs=["v7"],
    )
    verify(case)


def test_a_result_that_retains_its_gradient_is_the_tensor_that_the_model_kept():
    case = Case(
        {
            "x0": "noise(2, 2, 14, 11, dtype=torch.float64, mean=100, slope=-2)",
            "w5": "noise(2, 2, 14, 11, dtype=torch.float64).requires_grad_()",
            "w6": "(torch.arange(2) + torch.randint(-1, 2, (2,))).clamp(0, 1)",
            "x9": "noise(2, 11, 14, 2, dtype=torch.float64).permute([3, 0, 2, 1])",
        },
        [
            "v2 = self.w5.scatter_add(-3, (self.w6).view([-1, 1, 1]).expand((2, 2, 14, 11)), x0)",
            "v2.retain_grad()",
            "self.kept['k0'] = v2",
            "# the call returns, and the script goes on",
            "v2.data.add_(x9.data.clone())",
        ],
        outputs=["v2"],
        shard=(-2,),
        mode="ops",
    )
    verify(case)


def test_data_of_an_input_with_symbolic_sizes():
    lines = ["x0.data *= 2", "v0 = x0[:, ::2].view(3, 4, 14)"]
    verify(Case({"x0": "noise(3, 8, 14).requires_grad_()"}, lines, ["v0"], mode="compile", dynamic=True, leaves=False))
