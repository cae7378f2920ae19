"""A result that is a view of another result lies on the path of that one's gradient, until their base is written."""

import pytest
from generator import Case, verify
from generator.case import RETURN

MODES = {
    "bare": {},
    "compile": {"mode": "compile"},
    "ops": {"mode": "ops"},
    "DTensors": {"mode": "compile", "dtensors": True},
}
# The lines that follow v1, its view v2 and that one's view v3, and then the outputs.
PROGRAMS = {
    "both views": ([], "v2 v3"),
    "with their base": ([], "v3 v1 v2"),
    "one is kept": (["self.kept['k'] = v2"], "v3"),
    "one is kept and retains its gradient": (["v2.retain_grad()", "self.kept['k'] = v2"], "v3 v1"),
    "the last is kept and used": (["self.kept['k'] = v3", "v4 = v3.sin()"], "v4 v2"),
    "one has a hook and stays inside": (["v2.register_hook(lambda g: g * 3)"], "v3 v1"),
    "one gets a hook outside": ([RETURN, "v2.register_hook(lambda g: g * 3)"], "v3 v1"),
    "the last is written": (["v3.mul_(2)"], "v3 v2"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("base", ["x0 * 2", pytest.param("x0", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_ranks_equal_one_process(name, base, mode):
    lines, outputs = PROGRAMS[name]
    lines = [f"v1 = {base}", "v2 = v1[1:]", "v3 = v2[0]", *lines]
    options = {"wrt": ("v2",) * ("v2" in outputs), "leaves": "written" not in name, **MODES[mode]}
    verify(Case({"x0": "noise(3, 2, 8).requires_grad_()"}, lines, outputs.split(), **options))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("base", ["x0 * 2", "x0"])
def test_an_alias_has_a_gradient_of_its_own(base, mode):
    lines = [f"v1 = {base}", "v2 = v1[...]", "v3 = v1.sin()"]
    verify(Case({"x0": "noise(3, 8).requires_grad_()"}, lines, ["v2", "v1", "v3"], wrt=("v2",), **MODES[mode]))


@pytest.mark.parametrize("mode", MODES)
def test_the_imaginary_part_of_a_returned_conjugate(mode):
    lines = ["v1 = torch.complex(x0, x0.sin())", "v2 = v1.conj()", "v3 = v2.imag"]
    verify(Case({"x0": "noise(3, 8).requires_grad_()"}, lines, ["v1", "v2", "v3"], wrt=("v2",), **MODES[mode]))


@pytest.mark.parametrize("reduction", ["x0.max(-1)[0]", "torch.var_mean(x0, -1)[0]", "x0.cumsum(-1)", "x0.argmin(-1)"])
def test_a_view_shares_memory_with_the_result_of_an_op_that_is_rewritten(reduction):
    lines = [f"v1 = {reduction}", "v2 = v1 * 2 if v1.data_ptr() == v1[None].data_ptr() else v1 + 1"]
    verify(Case({"x0": "noise(2, 3, 199)"}, lines, ["v2"]))


@pytest.mark.parametrize("view", ["v1.unbind(1)[-1]", "v1.chunk(2, -1)[0]", "v1.split(1)[1][0]"])
def test_the_gradient_of_one_of_several_views_passes_their_base(view):
    tensors = {"x0": "noise(3, 2, 8).requires_grad_()"}
    verify(Case(tensors, ["v1 = x0 * 2", f"v2 = {view}"], ["v1", "v2"], unused=("v1",), wrt=("v1",)))
