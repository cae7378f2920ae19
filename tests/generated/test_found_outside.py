"""Drawn programs that once failed, shrunk: code outside the call, and sharded weights."""

import pytest
from generator import Case, verify
from generator.case import RETURN
from generator.verification import simulate_case

from spmd_compiler import SpmdError

IMAGE = {"x0": "noise(2, 2, 4, 8, dtype=torch.float64).requires_grad_()"}


@pytest.mark.parametrize("write", ["x0[..., 0, :].add_(2)", "x0[..., 2:3:2] += 1", "x0.view(-1)[1:].neg_()"])
def test_a_tensor_with_a_history_is_written_through_a_view_under_no_grad(write):
    verify(Case(IMAGE, [RETURN, write, "v1 = x0 * 2"], outputs=["v1"], mode="ops", dtensors=True, order=0))


@pytest.mark.parametrize("place", [1, 2, 3])
def test_the_base_of_a_chunk_is_written(place):
    lines = ["v1 = x0 * 2", "v2 = v1.chunk(2, 1)[0]", "v1.add_(1)", "v3 = v1.sin() + v2.detach().sum()"]
    lines.insert(place, RETURN)
    verify(Case(IMAGE, lines, outputs=["v3"], mode="ops", dtensors=True))


def test_the_second_derivative_gathers_a_weights_gradient_as_it_does_the_weight():
    case = Case(
        {
            "x0": "noise(1, 1, 11, 1, dtype=torch.float32, mean=1000)",
            "w1": "noise(1, dtype=torch.float64)",
            "w2": "noise(1, 1, 3, dtype=torch.float64)",
            "w3": "noise(1, dtype=torch.float64)",
            "w4": "noise(1, 1, 3, dtype=torch.float64).requires_grad_()",
        },
        [
            "v1 = x0.count_nonzero(-1).double()",
            "v2 = F.group_norm(F.conv1d(v1, self.w2, padding='same'), 1, None, self.w3)",
            "v3 = F.hardswish(F.batch_norm(v1, None, None, None, self.w1, True) + v2)",
            "v4 = F.hardswish(v1 - F.conv1d(v3, self.w4, padding='same').mean((0, 2), True) + v3)",
        ],
        outputs=["v4"],
        mode="ops",
        order=2,
        sharded_weights=True,
    )
    verify(case)


def test_weights_are_sharded_for_an_input_that_is_written():
    case = Case(
        {
            "x0": "noise(2, 1, 8, 1, dtype=torch.float32).expand([2, 1, 8, 3]).requires_grad_()",
            "x2": "noise(2, 1, 8, 3, dtype=torch.float32)",
        },
        [
            "x0.transpose(0, -1).mul_(2)",
            "v1 = torch.add(x0, x2, alpha=3)",
            RETURN,
        ],
        outputs=["v1"],
        mode="compile",
        leaves=False,
        sharded_weights=True,
    )
    verify(case)


def test_a_second_derivative_notices_that_the_input_was_written():
    lines = ["v1 = x0.softmax(-1).square().sum()", RETURN, "x0.neg_()"]
    with pytest.raises(SpmdError, match="modified by an inplace operation"):
        simulate_case(Case(IMAGE, lines, outputs=["v1"], mode="compile", order=2, leaves=False))


def test_a_weights_collective_that_is_coalesced_with_a_halo_stays_in_place():
    case = Case(
        {
            "x0": "noise(1, 21, 8, dtype=torch.float16)",
            "w1": "noise(21, 21, 3, dtype=torch.float16)",
            "w2": "noise(21, dtype=torch.float16)",
            "w3": "noise(21, 21, 3, dtype=torch.float16)",
            "w4": "noise(1, 1, 21, 8, dtype=torch.float16).requires_grad_()",
            "w5": "torch.ones(21, 21).tril().triu(-2) > 0",
        },
        [
            "v1 = F.gelu(F.group_norm(F.conv1d(x0, self.w1, padding='same'), 21, self.w2))",
            "v2 = F.relu(F.conv1d(v1, self.w3, padding='same') + v1)",
            "v3 = F.scaled_dot_product_attention(v2[None], self.w4, v2[None], self.w5).detach()",
        ],
        outputs=["v3"],
        mesh=(2, 2),
        shard=(-2, -1),
        sharded_weights=True,
    )
    verify(case, allow_known_gathers=True)


def test_only_results_that_start_in_one_place_have_one_address():
    lines = ["v0 = x0 * 2", RETURN, "v1 = v0 + (v0.data_ptr() == v0.clone().data_ptr())"]
    lines += ["v2 = v0 + (v0.data_ptr() == v0[None].data_ptr())"]
    verify(Case(IMAGE, lines, outputs=["v1", "v2"], mode="ops", dtensors=True))


def test_autograd_adds_a_dtensors_gradient_to_a_sharded_one():
    tensors = {"x0": "noise(3, 6)", "m1": "nn.Linear(6, 1, dtype=torch.float64)"}
    lines = ["v0 = x0 * 2", RETURN, "v1 = self.m1(x0)[..., -1]", "v1.retain_grad()", "self.kept['k'] = v1"]
    lines += ["v2 = F.max_pool1d((v1 + 1)[None, None], 1, 2, ceil_mode=True, dilation=2)"]
    hook = "self.m1.register_full_backward_hook(lambda m, i, o: None)"
    verify(Case(tensors, lines, ["v2"], (2, 2), (-2, -1), "compile", order=2, sharded_weights=True, before=(hook,)))


def test_a_view_from_no_grad_retains_its_gradient_after_a_write_to_its_base():
    lines = ["v0 = x0.movedim(-1, 0)", RETURN, "x0.view(-1)[1:].sub_(2)", "v0.retain_grad()", "v1 = x0.sin()"]
    verify(Case(IMAGE, lines, ["v1"], mode="compile", dtensors=True, order=0))


@pytest.mark.parametrize("dim", [None, -2])
def test_a_pinned_input_shows_a_later_write(dim):
    verify(Case(IMAGE, [f"v1 = pin(x0, ({dim},))", RETURN, "x0.neg_()"], ["v1"], mode="ops", leaves=False))


@pytest.mark.parametrize("mode", ["compile", "ops"])
@pytest.mark.parametrize("write", ["x0.mul_(3)", "v1.mul_(3)", "pass"])
def test_a_returned_view_with_a_hook_shares_the_inputs_memory(write, mode):
    lines = ["v1 = x0[1:]", "v1.register_hook(lambda g: g.tanh())", "v2 = v1 + 1", RETURN, write]
    verify(Case(IMAGE, lines, ["v1", "v2"], mode=mode, leaves=False))


@pytest.mark.parametrize("mode", ["compile", "ops"])
def test_the_gradient_of_a_returned_alias_passes_the_view_that_it_is_of(mode):
    lines = ["v1 = x0.sin()", "v2 = v1[..., 1:, :]", "v3 = v2[...]", "v4 = v3[:]"]
    verify(Case(IMAGE, lines, ["v4", "v1", "v2", "v3"], unused=("v2", "v3"), wrt=("v2", "v3"), mode=mode))


def test_an_input_retains_no_gradient_from_before_a_later_write():
    tensors = {"x0": "noise(4, 8)", "w1": "noise(4, 8).requires_grad_()"}
    lines = ["x0.copy_(self.w1)", "v1 = x0 + 1", RETURN, "v2 = x0 + 2", "x0.neg_()"]
    verify(Case(tensors, lines, ["v1", "v2"], mode="ops", by="inputs"))
