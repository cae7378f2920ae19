"""A call sees the module hooks and input attributes that one process sees, on simulated ranks."""

import pytest
import torch
from gradient_scripts import assert_equals_eager
from module_scripts import SCRIPTS

from spmd_compiler.frontend.recording import recorded, recorded_as_one_graph


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("stance", ["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def test_a_script_equals_eager_mode(script, stance, executor):
    with torch.compiler.set_stance(stance):
        assert_equals_eager(script, lambda model: recorded(executor, model, dtensors=False))


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_equals_eager_mode_under_the_bare_backend(script, executor):
    assert_equals_eager(script, lambda model: recorded_as_one_graph(executor, model))
