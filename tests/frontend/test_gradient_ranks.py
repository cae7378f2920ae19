"""Hooks and gradients in the middle of a model, on two real ranks."""

import functools

import module_scripts
import pytest
import torch
from eager_scripts import OP_BY_OP, alone, split
from gradient_scripts import (
    SCRIPTS,
    assert_equals_eager,
    assert_replay_repeats_random_numbers,
    features_and_score,
    image,
    network,
    pooled_features,
)
from ranks import Scenarios

import spmd_compiler

scenario = Scenarios()
bare = functools.partial(torch.compile, backend="spmd", options={"shard": -1})


def on_dtensors(model, **options):
    call = spmd_compiler.compile(model, **options)
    return lambda *inputs: call(*map(split, inputs))


@scenario
def every_script_op_by_op():
    for script in (*SCRIPTS.values(), *module_scripts.SCRIPTS):
        assert_equals_eager(script, functools.partial(spmd_compiler.compile, shard=-1, **OP_BY_OP))


@scenario
def one_rank_logs_a_gradient_that_needs_no_other():
    _, score = spmd_compiler.compile(network(features_and_score), **OP_BY_OP)(image())
    seen = []
    alone(lambda: score.register_hook(seen.append))
    score.backward()
    assert alone(lambda: seen == [1]) is not False


@scenario.slow
def compiled_for_dtensors():
    for name in "pooled_features", "second_derivative_by_features", "idle_output_without_a_derivative":
        assert_equals_eager(SCRIPTS[name], on_dtensors)


@scenario.slow
def under_the_bare_backend():
    for name in "reversed_by_a_hook_on_a_dropped_output", "hook_inside_and_retained_outside", "idle_head":
        assert_equals_eager(SCRIPTS[name], bare)
    with pytest.raises(spmd_compiler.SpmdError, match=r"test_gradient_ranks.py:\d+ has create_graph=True"):
        torch.autograd.grad(bare(torch.sin)(x := image().requires_grad_()).sum(), x, create_graph=True)


class Tagged(torch.Tensor):
    pass


@scenario.slow
def with_an_input_of_a_subclass():
    for compile in bare, spmd_compiler.compile:
        assert_equals_eager(pooled_features, lambda model: lambda x: compile(model)(x.as_subclass(Tagged)))  # noqa: B023


@scenario.slow
def random_numbers_are_repeated():
    assert_replay_repeats_random_numbers(bare)


results = scenario.fixture(2)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
