"""Writes through `.data`, and writes before an error, on two real ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from eager_scripts import split
from ranks import Scenarios
from torch.testing import assert_close
from write_scripts import MODELS, assert_as_eager, model_of

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.passes import shard_weights

scenario = Scenarios()


def on_every_model(wrap, place=lambda x: x, names=MODELS):
    for name in names:
        try:
            assert_as_eager(name, wrap, place)
        except Exception as error:
            raise AssertionError(name) from error


def op_by_op(model):
    return spmd_compiler.compile(model, shard=-1, compile_after=99)


def with_sharded_weights(model, compile_after=99):
    forward, model.function = model.function, lambda self, x: self.conv(x * self.gain)
    with mock.patch.object(shard_weights, "MIN_ELEMENTS", 8):
        spmd_compiler.shard_weights(model, torch.randn(2, 4, 11, dtype=torch.float64), shard=-1)
    model.function = forward
    return spmd_compiler.compile(model, shard=-1, compile_after=compile_after)


@scenario
def a_few_models():
    on_every_model(op_by_op, names=["running_mean", "raises_after_writes", "raises_an_interrupt"])
    on_every_model(with_sharded_weights, split, ["initialises_from_data", "constrains_a_norm"])
    on_every_model(op_by_op, split, ["returns_a_written_alias", "writes_an_input_and_its_alias"])


@scenario
def a_write_to_a_dtensor_whose_slice_is_a_buffer_is_refused():
    def forward(self, x):
        y = self.conv(x)
        self.centre.data = y.data[0, :, -1]
        return y

    with torch.no_grad():
        y = op_by_op(model := model_of(forward))(split(torch.ones(2, 4, 11, dtype=torch.float64)))
        assert_close(model.centre, y.full_tensor()[0, :, -1])
        with pytest.raises(SpmdError, match=r"test_write_ranks.py.*cannot share memory.*Assign a clone"):
            y.clamp_(min=0)


@scenario.slow
def all_models():
    on_every_model(op_by_op)
    on_every_model(with_sharded_weights, split)


@scenario
def one_rank_raises():
    def forward(self, x, fails):
        self.centre = x.neg_() * 2
        if fails:
            raise ValueError("a bad sample")
        return self.centre.sum()

    model, x = model_of(forward), torch.ones(2, 4, 11)
    with pytest.raises((SpmdError, ValueError), match="a bad sample"):
        op_by_op(model)(x, dist.get_rank() == 1)
    assert type(model.centre) is torch.Tensor and model.centre.shape == (4,)
    assert op_by_op(model)(x, False) == -2 * x.numel()


@scenario
def late_hooks_and_callbacks_ask_for_a_type():
    def run(wrap):
        def forward(self, x, then=torch.sin):
            self.feature = x * 2
            return then(self.feature)

        model, x = model_of(forward), torch.ones(2, 4, 11, requires_grad=True)
        call = wrap(model)
        call(x)
        model.register_forward_hook(lambda _, __, y: y / 2 if type(y) is torch.Tensor else y)
        for _ in range(2):  # each time a new function
            y = call(x, lambda y: y.cos() if type(y) is torch.Tensor else y)
            model.feature.register_hook(lambda grad: -grad if type(grad) is torch.Tensor else grad)
            y.sum().backward()
        return y, x.grad

    assert_close(run(op_by_op), run(lambda model: model))


@scenario
def a_result_keeps_its_attributes():
    def forward(self, x):
        y = x * 2
        y.scale, y.parts = 2, [x.sin()]
        return y

    y = op_by_op(model_of(forward))(x := torch.ones(2, 4, 11))
    assert y.scale == 2 and y.parts[0].__class__ is torch.Tensor
    assert_close(y.parts, [x.sin()])


@scenario
def ranks_write_a_compared_tensor_differently():
    def scale(write):
        def forward(self, x):
            y = x * self.centre[:, None]
            write(self.centre, dist.get_rank())
            return y * self.centre[:, None]

        return op_by_op(model_of(forward))(torch.ones(2, 4, 11))

    writes = (
        lambda x, n: x.data[1:].add_(n),
        lambda x, n: setattr(x, "data", x + n),
        lambda x, n: x.numpy().fill(n),
    )
    for write in writes:
        with pytest.raises(SpmdError, match="on rank 1 differs"):
            scale(write)
    assert scale(lambda x, rank: rank or (x.data.sum(), x.numpy().sum())).eq(1).all()  # one rank may log it


@scenario.slow
def through_inductor():
    on_every_model(lambda model: spmd_compiler.compile(model, shard=-1), names=["writes_an_earlier_graphs_input"])
    on_every_model(lambda model: with_sharded_weights(model, 0), split, ["masks_its_weight", "constrains_a_norm"])
    names = ["masks_its_weight", "normalises_a_spectrum", "raises_for_an_index"]
    on_every_model(lambda model: torch.compile(model, backend="spmd", options={"shard": -1}), names=names)


results = scenario.fixture(2, timeout=600)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
