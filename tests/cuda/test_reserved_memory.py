"""A message's buffers are used again as soon as it has been awaited, wherever the GPU is."""

import os
import subprocess
import sys

import mock_cuda
import pytest
from reserved import LAYERS, reserved_bytes

pytestmark = pytest.mark.skipif(not mock_cuda.ACTIVE, reason="needs mock GPUs")


@pytest.mark.parametrize("form", LAYERS)
def test_a_compiled_step(form):
    """In a fresh process, since what other tests have left may be freed meanwhile."""
    script = f"from reserved import *; print(*(reserved_bytes({form!r}, way, layers=2) for way in WAYS))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-"], input=script, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    in_step, ahead, captured = map(int, done.stdout.split())
    assert ahead <= 1.25 * in_step
    assert captured <= 1.25 * in_step


@pytest.mark.short
@pytest.mark.parametrize("form", LAYERS)
def test_op_by_op(form):
    in_step, ahead = (reserved_bytes(form, way, layers=2, op_by_op=True) for way in ("host in step", "host ahead"))
    assert ahead <= 1.25 * in_step
