"""A message's buffers are used again as soon as it has been awaited, wherever the GPU is."""

import mock_cuda
import pytest
from reserved import LAYERS, reserved_bytes

pytestmark = pytest.mark.skipif(not mock_cuda.ACTIVE, reason="needs mock GPUs")


@pytest.mark.parametrize("form", LAYERS)
def test_a_compiled_step(form):
    in_step = reserved_bytes(form, "host in step", layers=2)
    assert reserved_bytes(form, "host ahead", layers=2) <= 1.25 * in_step
    copy_of_input = 16 << 20  # which a CUDA graph keeps
    assert reserved_bytes(form, "reduce-overhead", layers=2) <= 1.2 * in_step + copy_of_input


@pytest.mark.short
@pytest.mark.parametrize("form", LAYERS)
def test_op_by_op(form):
    in_step, ahead = (reserved_bytes(form, way, layers=2, op_by_op=True) for way in ("host in step", "host ahead"))
    assert ahead <= 1.25 * in_step
