"""A recording replays every write, and refuses code that depends on values."""

import pytest
import torch
import torch.nn.functional as F

from spmd_compiler.torch_private.recording import Recorder, as_function

WRITES = {
    "method": lambda y: y.neg_(),
    "operator": lambda y: y.view(torch.int32).__ior__(1 << 22),
    "inplace": lambda y: F.relu(y, inplace=True),
    "out": lambda y: torch.neg(y, out=y),
    "out of a view": lambda y: torch.neg(y[:2], out=y[:2]),
}


def recorded(function):
    recorder = Recorder({})
    x = recorder.add_input(torch.ones(4))
    with recorder.recording():
        y = function(x)
    return as_function(recorder.finish([y]))


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_replayed(name):
    def function(x):
        WRITES[name](y := x * 2)
        return y + 1

    x = torch.tensor([-1.0, 2, -4, 5])
    assert torch.equal(recorded(function)(x)[0], function(x))


@pytest.mark.parametrize("read", [torch.Tensor.item, bool, float])
def test_a_value_cannot_be_read(read):
    with pytest.raises(RuntimeError, match="must not read"):
        recorded(lambda x: x * read(x.sum()))
