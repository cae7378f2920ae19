"""Sizes that keep changing, on two real ranks."""

import gc
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compiles import counting, matches_eager, split
from ranks import Scenarios
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import spmd_compiler
from spmd_compiler import SpmdError

scenario = Scenarios()


def convs(*between):
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), *between, nn.Tanh(), nn.Conv2d(3, 2, 3, padding=1)).double()


def images(*sizes, batch=1):
    return [(batch, 2, *size) for size in sizes]


class Model(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function, self.parts = forward, nn.ModuleDict(parts).double()

    def forward(self, x):
        return self.function(x, **self.parts)


@scenario.short
def the_second_size_serves_all_later_ones():
    model = convs(nn.BatchNorm2d(3))
    compiled = spmd_compiler.compile(model, strict=True)
    first = matches_eager(compiled, model, images((6, 20)), split)
    assert (first.fixed, first.general) == (1, 0)
    second = matches_eager(compiled, model, images((6, 27)), split)
    assert (second.fixed, second.general) == (0, 1)
    later = matches_eager(compiled, model, images((9, 27), (5, 34), (11, 13)), split)
    assert (later.programs, later.generated) == (0, 0), later
    with torch.profiler.profile() as profile:
        compiled(split(torch.randn(1, 2, 7, 22, dtype=torch.float64, requires_grad=True)))
    assert "aten::tanh" not in {each.name for each in profile.events()}


@scenario.slow
def volumes_under_strides_a_norm_and_interpolation():
    def forward(x, first, norm, down, up):
        y = F.gelu(norm(first(x)))
        small = down(y)
        return torch.cat([y + F.interpolate(small, y.shape[2:], mode="trilinear"), up(small)], 1)

    first, down, up = nn.Conv3d(1, 4, 3, padding=1), nn.Conv3d(4, 4, 3, 2, 1), nn.ConvTranspose3d(4, 2, 3, 2, 1, 1)
    model = Model(forward, first=first, norm=nn.GroupNorm(2, 4), down=down, up=up).float()
    compiled = spmd_compiler.compile(model, strict=True, dynamic=True)
    # The largest passes the size from which ATen takes another convolution, and Inductor another sum.
    sizes = (16, 18, 32), (20, 14, 48), (12, 22, 40), (80, 70, 12)
    work = matches_eager(compiled, model, [(1, 1, *size) for size in sizes], split, torch.float32, tolerance=1e-3)
    assert (work.fixed, work.general) == (0, 1)


@scenario
def plain_inputs_with_views_and_writes_under_torch_compile():
    def forward(x, body):
        y = body(x).mul_(x.shape[-1] ** -0.5)
        return y, y[:, 0], y.mean((2, 3))

    model = Model(forward, body=convs())
    compiled = torch.compile(model, backend="spmd", dynamic=True, options={"shard": -1, "strict": True})
    work = matches_eager(compiled, model, [(3, 2, 6, 20), (4, 2, 9, 28), (5, 2, 7, 16)])
    assert (work.fixed, work.general) == (0, 1)

    doubling = torch.compile(lambda x: x.mul_(2).roll(1, -1), backend="spmd", dynamic=True, options={"shard": -1})
    for width in (12, 18):
        x = torch.randn(3, width)
        expected = 2 * x
        assert torch.equal(doubling(x), expected.roll(1, -1)) and torch.equal(x, expected)


@scenario.slow
def a_weight_whose_size_varies_may_be_written():
    def forward(x, scale):
        y = x.roll(1, -1) * scale.weight
        scale.weight.data -= x.detach().amax(0)
        return y

    for height, width in (8, 7), (12, 13), (14, 17):
        model, x = Model(forward, scale=nn.LayerNorm(width, bias=False)), torch.randn(height, width).double()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*cannot be compiled with symbolic sizes")
            got = spmd_compiler.compile(model, dynamic=True, shard=0)(x)
        torch.testing.assert_close((got, model.parts.scale.weight), (x.roll(1, -1), 1 - x.amax(0)))


@scenario.slow
def sizes_cross_a_graph_break():
    def forward(x, body):
        height, width = x.shape[2:]
        y, area = F.avg_pool2d(body(x), 2), height * width
        torch._dynamo.graph_break()
        return F.interpolate(y, (height, width)) / area + x

    model = Model(forward, body=convs())
    compiled = spmd_compiler.compile(model, strict=True)
    matches_eager(compiled, model, images((6, 20), (8, 28)), split)
    work = matches_eager(compiled, model, images((10, 32), (4, 16), (12, 40), (14, 24)), split)
    assert not (work.programs or work.warnings)


@scenario.slow
def marks_and_dynamic_mean_what_they_do_in_torch():
    def marked(x):
        torch._dynamo.mark_dynamic(x := split(x), 3)
        return x

    model, shapes = convs(), images((6, 20), (6, 31))
    work = matches_eager(spmd_compiler.compile(model), model, shapes, marked)
    assert (work.fixed, work.general) == (0, 1)
    for compiled in (spmd_compiler.compile(model, dynamic=False), torch.compile(model, backend="spmd", dynamic=False)):
        work = matches_eager(compiled, model, shapes)
        assert (work.fixed, work.general) == (2, 0)


@scenario.slow
def a_function_that_serves_two_layers_stays_fixed():
    def layer(x):
        torch._dynamo.graph_break()
        return F.avg_pool2d(x.sin(), 2)

    model = Model(lambda x: layer(layer(x)))
    work = matches_eager(spmd_compiler.compile(model), model, images((8, 32), (8, 32)), split)
    assert (work.fixed, work.general) == (2, 0)


@scenario
def ranks_plan_alike_whatever_dynamo_or_a_failed_call_has_left():
    """A wide image is split along its width and a tall one along its height, unless an earlier size has decided."""
    model = nn.Conv2d(2, 2, 3, padding=1).double()
    compiled = spmd_compiler.compile(model)
    wide, tall = images((16, 40), (40, 16))
    with pytest.raises(SpmdError, match="differ"):
        compiled(torch.randn((wide, tall)[dist.get_rank()], dtype=torch.float64, requires_grad=True))
    matches_eager(compiled, model, [wide, tall])
    if dist.get_rank():
        torch.compiler.reset()
    matches_eager(compiled, model, [tall, (1, 2, 44, 18), wide])


@scenario.slow
def a_counter_in_a_symbolic_graph_runs_op_by_op():
    def forward(x, count):
        torch._dynamo.graph_break()
        return x.roll(1, -1) * count

    compiled = spmd_compiler.compile(forward, shard=-1, dynamic=True)
    with counting() as work:
        for count in range(3, 9):
            assert torch.equal(compiled(x := torch.randn(4, 10), count), forward(x, count))
    assert work.programs == 1 and any("changes in every call" in each for each in work.warnings)


@scenario.slow
def a_later_size_may_return_and_write_more():
    def forward(x, total):
        y = x.roll(1, -1)
        if x.shape[-1] < 20:
            return (y,)
        total.add_(1)
        return y.sum(0), y

    compiled = spmd_compiler.compile(forward, shard=-1)
    for width in (12, 16, 24):
        x, total = torch.randn(3, width), torch.zeros(2)
        results = [each.full_tensor() for each in compiled(split(x), total)]
        torch.testing.assert_close(results, list(forward(x, expected := torch.zeros(2))))
        assert torch.equal(total, expected)


@scenario.slow
def a_replay_at_a_later_size_repeats_its_dropout():
    compiled = spmd_compiler.compile(lambda x: F.dropout(x), shard=-1)
    for width in (12, 16, 24):
        x = torch.ones(3, width, requires_grad=True)
        y = compiled(split(x)).full_tensor()
        assert torch.equal(torch.autograd.grad(y.sum(), x, create_graph=True)[0], y)


@scenario.slow
def a_size_may_be_an_argument_and_no_input_is_kept():
    def forward(x, width):
        return F.interpolate(x, (6, width), mode="bilinear")

    compiled, storages = spmd_compiler.compile(forward, shard=-1), []
    with counting() as work:
        for width in (40, 48, 56, 64):
            x = torch.randn(1, 2, 6, 20, requires_grad=True)
            torch.testing.assert_close(compiled(x, width), forward(x, width))
            storages.append(StorageWeakRef(x.untyped_storage()))
    del x
    gc.collect()
    assert work.programs < 4 and all(each.expired() for each in storages), work


results = scenario.fixture(2)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
