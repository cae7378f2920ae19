"""Uses of autograd and of in-place ops that the generator does not draw."""

import pytest
import torch
from generator import Case, verify
from generator.case import BREAK, NAMES, RETURN
from generator.verification import simulate_case

import spmd_compiler
from spmd_compiler import SpmdError

TENSORS = {"x0": "noise(3, 8).requires_grad_()", "w1": "noise(8).requires_grad_()", "w2": "noise(3, 1)"}
MODES = {"ops": {"mode": "ops"}, "weights": {"mode": "compile", "dtensors": True, "sharded_weights": True}}
library = torch.library.Library("found", "DEF")
library.define("double_(Tensor(a!) x) -> ()")  # unlike `custom_op`, this counts no write
library.impl("double_", lambda x: torch._foreach_mul_([x], 2) and None, "CompositeExplicitAutograd")


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Either(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2 if second is None else second * 3


PROGRAMS = {
    "a function gives a weight None": ["v1 = Masked.apply(x0, self.w1)"],
    "a function wants None": ["v1 = Either.apply(x0 * self.w1)[0]"],
    "batched gradients": [
        "v0 = torch.stack([x0, x0 * 2]).detach()",
        "v1 = torch.autograd.grad(x0.sin(), x0, v0, retain_graph=True, is_grads_batched=True)[0]",
    ],
    "a weight is a leaf": ["v1 = x0 * (self.w1.is_leaf + 2 * x0.is_leaf + 4 * (x0.grad_fn is None))"],
    "a weight is a parameter": ["v1 = x0 * (isinstance(self.w1, nn.Parameter) + 2 * isinstance(x0, nn.Parameter))"],
    "a weight gets a second name": ["self.tied = self.w1", "v1 = x0 * self.tied * len(self._parameters)"],
    "a new leaf": ["v0 = x0.new_zeros(3, 8, requires_grad=True)", "self.kept['k'] = v0", "v1 = (v0 + x0).sin()"],
    "a replicated result feeds another": ["v0 = x0.mean(-1)", "self.kept['k'] = v0", "v1 = v0.sin()"],
    "a gradient is set": ["self.w1.grad = x0.detach().sum(0)", "v1 = x0 * self.w1"],
    "a gradient is read": ["(x0 * self.w1).sum().backward()", "v1 = x0 * self.w1.grad.clone()"],
    "a hook follows the accumulation": [
        "self.w1.register_post_accumulate_grad_hook(lambda p: self.seen.append(('grad', p.grad.clone())))",
        "v1 = x0 * self.w1",
    ],
    "a written input is replayed": ["x0.mul_(2)", "x0.register_hook(torch.tanh)", "v1 = x0 * self.w1"],
    "a hook keeps a statistic": [
        "v0 = x0 * self.w1",
        "v0.register_hook(lambda g: self.w2.add_(g.mean()) * g)",
        "v1 = v0.sin()",
    ],
    "hooks run in their order": [
        "v1 = x0 * self.w1",
        "v1.register_hook(torch.tanh)",
        RETURN,
        "v1.register_hook(lambda g: g * 3)",
    ],
    "a hook precedes a write": ["v1 = x0 * self.w1", BREAK, "v1.register_hook(torch.tanh)", "v1.mul_(3)"],
    "a hook reads a later setting": [
        "v0, self.scale = x0 * self.w1, 2",
        "v0.register_hook(lambda g: g * self.scale)",
        "v1, self.scale = v0.sin(), 5",
    ],
    "foreach on a weight and a buffer": [
        "with torch.no_grad(): torch._foreach_mul_([self.w2, self.w1], 2)",
        "v1 = x0 * self.w1 * self.w2",
    ],
    "foreach through data": ["torch._foreach_mul_([self.w1.data], 2)", "v1 = x0 * self.w1"],
    "a view of new data is written": ["x0.data = x0.data * 2", "v1 = x0[1:]", RETURN, "x0.data.neg_()"],
    "a library's op writes": ["v1 = x0.detach() * 2", BREAK, "torch.ops.found.double_(v1)"],
    "a plain and a sharded out": [
        "v1, v2 = x0.detach().clone(), self.w2.repeat(1, 8)",
        BREAK,
        "torch.aminmax(torch.stack([v1, v1 * 2]), dim=0, out=(v1, v2))",
    ],
}


@pytest.mark.filterwarnings("ignore::spmd_compiler.FallbackWarning")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_ranks_equal_one_process(name, mode, monkeypatch):
    for function in Masked, Either:
        monkeypatch.setitem(NAMES, function.__name__, function)
    verify(
        Case(
            TENSORS, PROGRAMS[name], ["v1"], by="backward", leaves=name != "a written input is replayed", **MODES[mode]
        )
    )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("write", ["x0.data = x0.data.flip(-1)", "x0.data *= 3"])
def test_an_input_that_is_written_and_given_other_data_keeps_its_history(order, write):
    lines = [*["x0.mul_(2)", write][::order], "v1 = x0.sin()"]
    verify(Case(TENSORS, lines, ["v1"], mode="compile", leaves=False, calls=2))


@pytest.mark.parametrize("by", ["grad", "backward", "inputs"])
def test_a_returned_view_that_the_call_has_used_gets_its_whole_gradient(by):
    lines = ["v0 = x0 * self.w1", "v1, v2 = v0[1:], x0[1:]", "v3 = v1.sin() * v2"]
    verify(Case(TENSORS, lines, ["v0", "v1", "v2", "v3"], mode="ops", wrt=("v0", "v1", "v2"), by=by))


def test_a_graph_takes_a_view_from_no_grad_and_writes_its_base():
    verify(Case(TENSORS, ["v0 = x0[1:]", BREAK, "v1 = v0 * 2", "x0.neg_()"], ["v1"], order=0, leaves=False))


@pytest.mark.parametrize("mode", ["graph", "compile"])
def test_a_view_from_no_grad_whose_base_was_written_passes_a_break(mode):
    lines = ["v0 = x0[1:]", "x0.neg_()", BREAK, "v1 = v0 * 2"]
    verify(Case(TENSORS, lines, ["v1"], order=0, leaves=False, mode=mode))


@pytest.mark.parametrize("name", ["a function wants None", "a hook reads a later setting"])
def test_what_a_graph_would_get_wrong_is_refused_under_fullgraph(name, monkeypatch):
    monkeypatch.setitem(NAMES, "Either", Either)
    module, arguments = Case(TENSORS, PROGRAMS[name], ["v1"]).build()
    with pytest.raises(SpmdError, match=r"graph break at .*:\d+ .*Leave out fullgraph"):
        spmd_compiler.compile(module, fullgraph=True)(*arguments.values())


def test_a_hook_on_an_input_that_is_then_written_is_refused_under_fullgraph():
    def forward(x):
        x.register_hook(torch.neg)
        return x.mul_(2).sin()

    with pytest.raises(SpmdError, match=r"test_autograd_and_writes.py:\d+ registers a hook .*Leave out fullgraph"):
        spmd_compiler.compile(forward, fullgraph=True)(torch.ones(3, requires_grad=True) * 2)


@pytest.mark.parametrize("mode", ["graph", "ops"])
@pytest.mark.parametrize("label", [-1, 3])
def test_a_class_out_of_range_raises(label, mode):
    tensors = {"x0": f"torch.tensor([[0, 1, 2, 0, 1, 2, {label}, 0]])"}
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        simulate_case(Case(tensors, ["v1 = F.one_hot(x0, 3)"], ["v1"], mode=mode))


def test_a_sharded_weight_gets_its_gradient_in_its_own_memory_order():
    tensors = {"x0": "noise(8, 6).t()", "w1": "noise(6, 8).requires_grad_()"}
    verify(Case(tensors, [RETURN, "v1 = x0 - self.w1"], ["v1"], mode="ops", sharded_weights=True, by="inputs"))
