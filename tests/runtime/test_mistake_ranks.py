"""Ranks that differ in their data, weights or program. All three must get an error that names the cause."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ranks import Scenarios, assert_identical_on_all_ranks
from tiny_calls import RANK, data, layer, op_by_op, refused, split, spmd
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import spmd_compiler
from spmd_compiler import SpmdError, comm
from spmd_compiler.runtime.checks.peers import default_timeout
from spmd_compiler.torch_private import inductor

scenario = Scenarios()


@scenario
def different_data():
    model, x = spmd(layer()), data()
    with refused(r"different data: .* on rank 2 differs from rank 0's. Unlike with DDP"):
        model(x + 1e-6 * (RANK == 2))
    model(x * 0)
    with refused("different data"):
        model(x + RANK)  # a first batch that is the same everywhere hides nothing
    model(x)
    first = spmd(layer(), check="First")
    for differs in (0, 0, 1, 0):  # the third call is not compared
        first(x + RANK * differs)
    always = spmd(layer(), check="always")
    always(x)
    always(x)
    with refused("different data: .* on ranks 1, 2"):
        always(x + RANK)


@scenario
def different_targets():
    with refused("different data: the gradient of output 0 on rank 1"):
        F.mse_loss(spmd(layer())(data()), data() * (RANK == 1)).backward()


def refused_in_the_same_call(model, weight):
    """After many good calls, and with no call after the bad one."""
    x = data()
    for _ in range(4):
        F.mse_loss(model(x), x).backward()
    with pytest.raises(SpmdError, match=r"different data: .* on rank 2 differs from rank 0's.*same seed"):
        model(x + 1e-6 * (RANK == 2))
    with pytest.raises(SpmdError, match=r"different data: .* on rank 2"):
        model((x + (RANK == 2)).as_subclass(Tagged))
    weight.grad = None
    with pytest.raises(SpmdError, match=r"gradient of output 0 on rank 1"):
        F.mse_loss(model(x), x * (RANK != 1)).backward()
    assert weight.grad is None
    weight.data.neg_() if RANK == 0 else None  # which autograd's count of writes does not show
    with pytest.raises(SpmdError, match=r"different weights: .*weight' on ranks 1, 2"):
        model(x)
    weight.data.neg_() if RANK == 0 else None
    model(x)


class Tagged(torch.Tensor):
    pass


@scenario
def every_call_is_checked():
    refused_in_the_same_call(spmd(model := layer()), model[0].weight)
    refused_in_the_same_call(op_by_op(model, check="LATE" if RANK else "first"), model[0].weight)


@scenario
def every_call_of_one_graph_is_checked():
    refused_in_the_same_call(spmd_compiler.compile(model := layer()), model[0].weight)


def plain_operands():
    """Each way to bring a number that is no tensor argument, parameter or buffer into a call."""
    module, generator, closure = nn.Identity(), torch.Generator(), torch.zeros(6)

    def attribute(x, number):
        module.scale = torch.full((6,), float(number))
        return x * module.scale

    def reused(x, number):
        return x * closure.fill_(1) + closure.fill_(number)

    return {
        "attribute": attribute,
        "closure written between two uses": reused,
        "NumPy": lambda x, number: x + torch.from_numpy(np.random.default_rng(number).normal(size=6)),
        "generator": lambda x, number: x * torch.rand((), generator=generator.manual_seed(number)),
        "list of indices": lambda x, number: x[..., [number, 3]],
        "array of indices": lambda x, number: x[..., np.array([number, 3])],
        "nested indices": lambda x, number: x[..., [(number, 3)]],
        "range of indices": lambda x, number: x[..., range(number, number + 2)],
        "inference tensor": torch.inference_mode()(lambda x, number: x * (own := torch.ones(6)) + own.fill_(number)),
        "view": lambda x, number: x * torch.arange(9.0)[number : number + 6],
    }


@scenario
def plain_operands_are_checked_op_by_op():
    for function in plain_operands().values():
        model = op_by_op(function, shard=1)
        for _ in range(2):
            model(data().expand(1, 3, 6), 1)
        with pytest.raises(SpmdError, match=r"plain tensor of shape .* at .*test_mistake_ranks.py:\d+ on rank 2.*seed"):
            model(data().expand(1, 3, 6), 1 + (RANK == 2))


@scenario
def values_that_no_op_reads_may_differ():
    module, own = nn.Identity(), torch.full((1, 6, 6), float(RANK))
    module.last_loss = torch.tensor(float(RANK))
    op_by_op(lambda x: torch.baddbmm(own, module(x).mT, x, beta=0).type_as(own).to(own))(data())


@scenario
def targets_are_checked_outside_a_call():
    model, x = op_by_op(layer()), split(data())
    for _ in range(4):
        F.mse_loss(model(x), data()).backward()
    with pytest.raises(SpmdError, match=r"different data: the plain tensor of shape \(1, 1, 6\).* on rank 1"):
        F.mse_loss(model(x), data() * (RANK != 1))
    with pytest.raises(SpmdError, match=r"different data: the gradient of a gathered tensor on rank 1"):
        F.mse_loss(model(x).full_tensor(), data() * (RANK != 1)).backward()
    with pytest.raises(SpmdError, match=r"different data: the plain tensor of shape \(2,\).* on rank 2"):
        model(x)[..., [0, 1 + (RANK == 2)]]


@scenario
def numbers_are_checked_outside_a_call():
    model, x = op_by_op(layer()), split(data())
    uses = [
        lambda y, number: (y * number).sin().sum(),
        lambda y, number: F.softplus(y, beta=number).full_tensor(),
        lambda y, number: model(y.clone().mul_(number)),
        lambda y, number: (y * (y.mean() + number)).sum(),
        lambda y, number: torch.stack([y, -y])[number - 1].sum(),
        lambda y, number: (y * torch.tensor(number)).sum(),
    ]
    for use in uses:
        with torch.no_grad():
            y = model(x)
            for _ in range(2):
                use(y, 1)
                y * 3 if RANK else None  # as for a log
            with pytest.raises(SpmdError, match=r"with different numbers|plain tensor of one element .* on rank 1"):
                use(y, 1 + (RANK == 1))
    with pytest.raises(SpmdError, match="with different numbers"):
        (model(x) + RANK).square().sum().backward()


@scenario
def targets_of_a_hooked_feature_are_checked():
    model, features = nn.Sequential(layer(), nn.Tanh()), []
    model[0].register_forward_hook(lambda _, args, y: features.append(y))
    op_by_op(model)(data())
    with pytest.raises(SpmdError, match=r"different data: the plain tensor of shape \(1, 1, 6\).* on rank 1"):
        features[0] * (data() + (RANK == 1))


@scenario
def lazy_modules_and_broadcast_images_are_accepted():
    op_by_op(nn.Sequential(nn.LazyConv1d(1, 1)))(data())
    image = torch.arange(36_000.0).view(100, 120, 3).permute(2, 0, 1)
    assert torch.equal(op_by_op(torch.neg)(comm.broadcast(None if RANK else image)), -image)


@scenario
def rounding_and_parts_are_no_drift():
    model, weight = op_by_op(layer()), torch.ones((), requires_grad=True)
    x = data().index_fill(2, torch.tensor(1), torch.nan)
    for _ in range(7):
        model(x * weight * (1 + 2e-7 * RANK)).backward(data() * (1 + 2e-7 * RANK))
        model(split(data())).to_local().sum().mul(RANK).backward()


@scenario
def backwards_come_in_different_orders():
    for model, x in ((spmd(layer()), data()), (op_by_op(layer()), split(data()))):
        outputs = [model(x), model(x)]
        with refused("backwards of different calls"):
            outputs[RANK == 1].backward(x)


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@scenario
def threads_take_turns():
    model = op_by_op(plain := layer())
    for _ in range(4):
        y = in_thread(model, data())
        assert torch.equal(y, plain(data()))
        in_thread(y.sum().backward)
    with refused("Ranks pass different data"):  # at once, though it is the fifth call
        in_thread(model, data() + RANK)
    x = data().requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    in_thread(model, data())


@scenario
def threads_come_in_different_orders():
    model, x, gates = op_by_op(layer()), split(data()), [threading.Event(), threading.Event()]

    def job(number):
        gates[number].wait()
        model(x + number)

    with ThreadPoolExecutor(2, "job") as pool:
        futures, first = [pool.submit(job, number) for number in range(2)], int(RANK == 1)
        gates[first].set()
        error = futures[first].exception()
        model = torch.sin
        gates[1 - first].set()
    assert "different threads: 'job_0' on rank 0, but 'job_1' on rank 1" in str(error)


@scenario
def a_cache_folder_cannot_be_written():
    bare = spmd(torch.t)  # torch.compile itself raises if the folder is lost between the import and this line
    for compile in (lambda _: bare, spmd_compiler.compile):
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if RANK == 1:
                patch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{__file__}/cache")
            assert torch.equal(compile(torch.t)(data()[0]), data()[0].t())
        assert any("cache folder cannot be written" in str(each.message) for each in caught) == (RANK == 1)


@scenario
def different_shapes():
    model = spmd(layer())
    model(data())
    with refused(r"different shapes.*\(1, 1, 6\) on ranks 0, 2, but float32 \(1, 1, 9\) on rank 1"):
        model(data(9 if RANK == 1 else 6))
    model(data())


@scenario
def different_options():
    with refused("different options.*strict=True .* on rank 0, but"):
        spmd(layer(), strict=RANK == 0)(data())
    with refused("Unknown option 'shards'. Did you mean 'shard'"):
        spmd(layer(), **({"shards": 1} if RANK == 1 else {}))(data())


@scenario
def different_programs():
    with refused("different programs: ranks 0, 1 against rank 2"):
        spmd(lambda x: x.sum() * (3 if RANK == 2 else 2))(data())
    with refused("different programs"):
        spmd(lambda x: x[..., RANK : RANK + 3].sum())(data())
    with refused("different programs"):
        spmd(lambda x: (x * torch.tensor([[1.0], [RANK]])).sum())(data())


@scenario
def different_weights():
    torch.manual_seed(RANK)
    model = layer()
    with refused(r"different weights: '0.weight' on ranks 1, 2 .* broadcast_weights=True"):
        spmd(model)(data())
    first = comm.broadcast(model[0].weight.detach().clone() if RANK == 0 else None)
    assert torch.equal(spmd(model, broadcast_weights=True)(data()), data() * first)
    assert_identical_on_all_ranks(model.parameters())
    with refused("different weights"):
        spmd(layer())(data())  # another instance, which reuses the first one's graph
    spmd(twin := layer(), broadcast_weights=True)(data())
    assert_identical_on_all_ranks(twin.parameters())


@scenario
def one_rank_recompiles_alone():
    model = spmd(layer())
    expected = model(data())
    if RANK == 1:
        torch.compiler.reset()
    assert torch.equal(model(data()), expected)


@scenario
def one_rank_skips_the_backward():
    model = spmd(layer())
    y = model(data())
    with refused("the model's forward on rank 0, but the model's backward on ranks 1, 2"):
        model(data()) if RANK == 0 else y.sum().backward()


@scenario
def an_error_on_every_rank_leaves_them_in_step():
    model = spmd(layer())
    (loss := model(data()).sum()).backward()
    with refused("second time"):
        loss.backward()
    checkpoint(model, data(), use_reentrant=False).sum().backward()  # this stops its recomputation by an exception
    assert default_timeout() == 240


@scenario
def compilation_fails_on_one_rank():
    def fail(*args):
        raise OSError("disk full")

    with (
        pytest.MonkeyPatch.context() as patch,
        refused("disk full" if RANK == 1 else "Rank 1 failed to compile.*disk full"),
    ):
        if RANK == 1:
            patch.setattr(inductor, "inductor_with_passes", fail)
        spmd(layer())(data())


@scenario
def tracing_fails_on_one_rank():
    with refused("invalid for input" if RANK == 2 else "(?s)Rank 2 failed to run.*invalid for input"):
        spmd_compiler.compile(lambda x: x.view(5 if RANK == 2 else 6) * 2)(data())


@scenario
def a_dtensor_is_cut_wrongly():
    mesh, model = init_device_mesh("cpu", (3,)), spmd_compiler.compile(layer())
    with refused(r"local shape of \(1, 1, 1\), not \(1, 1, 2\)"):
        model(DTensor.from_local(data(1 if RANK == 2 else 2), mesh, [Shard(2)], shape=(1, 1, 6), stride=(6, 6, 1)))
    with refused("different data: input 0"):
        model(DTensor.from_local(data() + RANK, mesh, [Replicate()]))


results = scenario.fixture(3)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario)
def test_on_three_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
