"""A message's buffers are used again as soon as it has been awaited, wherever the GPU is."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import mock_cuda
import pytest
from reserved import LAYERS, WAYS, reserved_bytes

pytestmark = pytest.mark.skipif(not mock_cuda.ACTIVE, reason="needs mock GPUs")


@pytest.mark.parametrize("form", LAYERS)
def test_a_compiled_step(form):
    """In a fresh process, since what other tests have left may be freed meanwhile."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        in_step, ahead, captured = process.map(functools.partial(reserved_bytes, form, layers=2), WAYS, timeout=900)
    assert ahead <= 1.25 * in_step
    assert captured <= 1.25 * in_step


@pytest.mark.short
@pytest.mark.parametrize("form", LAYERS)
def test_op_by_op(form):
    in_step, ahead = (reserved_bytes(form, way, layers=2, op_by_op=True) for way in ("host in step", "host ahead"))
    assert ahead <= 1.25 * in_step
