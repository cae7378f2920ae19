"""Hooks and gradients in the middle of a model are those of one process, on simulated ranks."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from gradient_scripts import (
    SCRIPTS,
    assert_equals_eager,
    assert_replay_repeats_random_numbers,
    features_and_score,
    image,
    network,
    two_heads,
)
from torch.testing import assert_close

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.executors.dry_run import OpRun
from spmd_compiler.frontend.plain_stages import PlainStages
from spmd_compiler.frontend.recording import recorded, recorded_as_one_graph
from spmd_compiler.options.parse import parse_options
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import inductor

WITH_BREAKS = "backward_hook", "inside_the_model", "behind_a_break", "by_the_model", "retained_outside"


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("stance", ["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def test_a_script_equals_eager_mode(name, stance, executor):
    with torch.compiler.set_stance(stance):
        assert_equals_eager(SCRIPTS[name], lambda model: recorded(executor, model, dtensors=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SCRIPTS if not name.endswith(WITH_BREAKS)])
def test_a_script_equals_eager_mode_under_the_bare_backend(name, executor):
    assert_equals_eager(SCRIPTS[name], lambda model: recorded_as_one_graph(executor, model))


def convolutions_op_by_op(executor):
    return [run.op for run in executor.runs if isinstance(run, OpRun) and "convolution" in run.op.name]


@pytest.mark.parametrize("forward", [features_and_score, two_heads])
def test_a_backward_that_nobody_watches_stays_compiled(forward, executor):
    outputs = recorded(executor, model := network(forward), dtensors=False)(image())
    outputs[1].register_hook(lambda grad: grad)
    torch.autograd.grad(outputs[1].sum(), list(model.body.parameters()), retain_graph=True)
    outputs[1].sum().backward()
    assert not convolutions_op_by_op(executor)


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_replay_stays_sharded_and_says_so(is_bare, executor):
    model = network(features_and_score)
    features, score = (recorded_as_one_graph(executor, model) if is_bare else recorded(executor, model, False))(image())
    with pytest.warns(UserWarning, match="gradient_scripts.py:.* runs again in the backward"):
        torch.autograd.grad(score, features)
    ops = convolutions_op_by_op(executor)
    assert ops and all(split_dims(op.request.layouts[0]) for op in ops)


def test_a_replay_draws_the_numbers_of_the_compiled_forward(executor):
    assert_replay_repeats_random_numbers(lambda model: recorded(executor, model, dtensors=False))


def test_numbers_that_cannot_be_drawn_again_are_refused(executor):
    def forward(self, x):
        features = self.body(x)
        return features, self.head(features[:, torch.ones(2).multinomial(2)]).mean()

    features, score = recorded(executor, network(forward), dtensors=False)(image())
    with pytest.raises(SpmdError, match=r"test_gradients.py:\d+.* cannot repeat its random numbers"):
        torch.autograd.grad(score, features)


def test_a_backward_frees_the_inputs_though_the_loss_is_kept():
    def backend(module, examples):
        stages = PlainStages(module, examples)
        assert stages.stages
        return stages.around(stages.module.forward, parse_options({}))

    call = torch.compile(network(lambda self, x, y: features_and_score(self, x * y)), backend=backend)
    call(image(), torch.ones(1).double())
    gc.disable()
    try:
        score = call(image(), scale := torch.ones(1).double())[1]
        scale = weakref.ref(scale)
        score.backward()
        assert scale() is None
    finally:
        gc.enable()


@pytest.fixture
def without_inductor():
    """Stands for a lone process."""
    torch.compiler.reset()
    backend = torch._dynamo.lookup_backend("aot_eager")
    with mock.patch.object(inductor, "plain_inductor", lambda module, examples, _: backend(module, examples)):
        yield


@pytest.mark.filterwarnings("ignore:For create_graph")
def test_a_gradient_penalty_in_a_lone_process(without_inductor):
    model, x = network(lambda self, x: self.body(x).tanh().sum()), image().requires_grad_()

    def penalty(call):
        return torch.autograd.grad(torch.autograd.grad(call(x), x, create_graph=True)[0].square().sum(), x)

    assert_close(penalty(spmd_compiler.compile(model)), penalty(model))


def test_views_of_changing_sizes_in_a_lone_process(without_inductor):
    def views(x):
        y, mean = x * 2, x.mean(1, keepdim=True)
        return y, y.view(x.shape[0] * x.shape[1]), mean, mean.expand_as(y)

    def step(call, x):
        y, *others = call(x)
        y.relu_()
        return others, torch.autograd.grad(sum(each.square().sum() for each in others), x)

    compiled = torch.compile(views, backend="spmd", dynamic=True)
    for x in (torch.randn(3, width, requires_grad=True) for width in (5, 7)):
        assert_close(step(compiled, x), step(views, x))
