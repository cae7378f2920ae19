"""Ordinary training loops on four real ranks, against one eager process.

Inductor needs a few seconds for each kernel and rank, so the models are tiny, and scenarios share them.
"""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Scenarios, collectives_of, step, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.testing.comparison import compare

scenario = Scenarios()
DOUBLE = {"dtype": torch.float64}


class Convolution(nn.Conv2d):
    """Under DDP and FSDP, Dynamo starts only at code that is not torch's own."""

    def __init__(self):
        super().__init__(2, 2, 3, padding=1, **DOUBLE)

    def forward(self, x):
        return self.encode(x)

    def encode(self, x):
        return F.conv2d(x, self.weight, self.bias, padding=1)


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "space"))


@scenario
def dtensors_stay_sharded_with_uneven_and_empty_shards():
    model, x = Convolution(), torch.randn(1, 2, 6, 5, **DOUBLE).requires_grad_()
    compiled, sharded = spmd_compiler.compile(model, strict=True), distribute_tensor(x, line(), [Shard(3)])
    compare(step(compiled, model, sharded), step(model, model, x))
    y = compiled(sharded)
    assert y.placements == (Shard(3),)
    assert y.to_local().shape == x[spmd_compiler.local_slices(x.shape, y.device_mesh, y.placements)].shape
    ran = collectives_of(lambda: compiled(sharded).to_local().sum().backward())
    assert [name for name, _ in ran] == ["all_to_all_single", "all_to_all_single", "all_reduce"]
    assert sharded.grad.placements == (Shard(3),)
    assert torch.equal(compiled.encode(sharded).to_local(), y.to_local())
    assert list(compiled.state_dict()) == ["weight", "bias"]
    return list(y.to_local().shape)


@scenario.slow
def a_dtensor_script_needs_only_the_wrapper():
    mesh = line()
    reference = nn.Sequential(Convolution(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def replicate(name, module, mesh):
        for key, parameter in module.named_parameters(recurse=False):
            parameter = nn.Parameter(distribute_tensor(parameter, mesh, [Replicate()]))
            parameter.register_hook(lambda grad: grad.redistribute(mesh, [Replicate()]))
            module.register_parameter(key, parameter)

    model = spmd_compiler.compile(distribute_module(copy.deepcopy(reference), mesh, replicate))
    x, target = torch.randn(2, 2, 6, 9, **DOUBLE).requires_grad_(), torch.tensor([0, 1])
    sharded = distribute_tensor(x, mesh, [Shard(3)]), distribute_tensor(target, mesh, [Replicate()])
    results = []
    for net, (images, labels) in ((model, sharded), (reference, (x, target))):
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.CrossEntropyLoss()(net(images), labels).backward()
            optimizer.step()
        results.append({"input.grad": whole(images.grad)} | {k: whole(v).detach() for k, v in net.named_parameters()})
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    compare(*results)


@scenario.slow
def a_loss_over_tiles_with_a_data_axis():
    mesh, model = grid(), Convolution()
    x, target = torch.randn(3, 2, 4, 7, **DOUBLE), torch.randint(2, (3, 4, 7))

    def loss(x, target):
        return {"loss": F.cross_entropy(model(x), target)}

    sharded = distribute_tensor(x, mesh, [Shard(0), Shard(3)]), distribute_tensor(target, mesh, [Shard(0), Shard(2)])
    compiled = spmd_compiler.compile(loss, strict=True)
    compare(step(compiled, model, *sharded), step(loss, model, x, target))
    assert "all_gather_into_tensor" not in dict(collectives_of(lambda: step(compiled, model, *sharded)))


@scenario.slow
def the_mesh_is_chosen_with_no_options():
    def function(x):
        return F.avg_pool2d(x.sin(), 3, 1, 1).sum()

    with pytest.raises(RuntimeError, match="inputs of different shapes"):
        torch.compile(function, backend="spmd")(torch.ones(4 if dist.get_rank() else 1, 1, 64, 64))
    torch.compiler.reset()
    x = torch.randn(1, 1, 256, 256, **DOUBLE)
    compiled, plan = torch.compile(function, backend="spmd"), spmd_compiler.explain(function, x, mesh=4)
    compare({"output": compiled(x)}, {"output": function(x)})
    assert plan.mesh == (2, 2)
    assert [8 * count for _, count in collectives_of(lambda: compiled(x))] == [each.bytes for each in plan.collectives]


def check_data_parallel(wrap):
    """Each replica has its own sample, which two ranks split. The wrapper averages over replicas."""
    mesh, reference, x = grid(), Convolution(), torch.randn(2, 2, 4, 8, **DOUBLE)
    model = copy.deepcopy(reference)
    wrapped, own = wrap(model, mesh), x[mesh["data"].get_local_rank()][None]
    for _ in range(2):
        wrapped(own).square().sum().backward()
        (reference(x).square().sum() / 2).backward()
    compare(*({f"{name}.grad": whole(p.grad) for name, p in each.named_parameters()} for each in (model, reference)))
    assert "all_reduce" in dict(collectives_of(lambda: wrapped(own).sum().backward()))


@scenario.slow
def under_ddp():
    def wrap(model, mesh):
        ddp = nn.parallel.DistributedDataParallel(model, process_group=mesh["data"].get_group())
        return torch.compile(ddp, backend="spmd", options={"mesh": mesh["space"]})

    check_data_parallel(wrap)
    check_data_parallel(
        lambda model, mesh: nn.parallel.DistributedDataParallel(
            spmd_compiler.compile(model, mesh=mesh["space"]), process_group=mesh["data"].get_group()
        )
    )


@scenario.slow
def under_fsdp():
    check_data_parallel(
        lambda model, mesh: spmd_compiler.compile(fully_shard(model, mesh=mesh["data"]), mesh=mesh["space"])
    )
    check_data_parallel(
        lambda model, mesh: fully_shard(spmd_compiler.compile(model, mesh=mesh["space"]), mesh=mesh["data"])
    )
    check_data_parallel(
        lambda model, mesh: torch.compile(
            fully_shard(model, mesh=mesh["data"]), backend="spmd", options={"mesh": mesh["space"]}
        )
    )


@scenario.slow
def resuming_on_another_rank_count():
    mesh, reference, x = grid(), Convolution(), torch.randn(1, 2, 4, 8, **DOUBLE)

    def train(model, saved=None):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        if saved:
            for holder, state in zip((model, optimizer), torch.load(io.BytesIO(saved))):
                holder.load_state_dict(state)
        for _ in range(2):
            optimizer.zero_grad()
            for factor in (1, -2):  # accumulated, then clipped
                model(x * factor).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
        return file.getvalue()

    on_four = train(spmd_compiler.compile(copy.deepcopy(reference)))
    on_two = train(spmd_compiler.compile(Convolution(), mesh=mesh["space"]), on_four)
    train(reference, train(reference))
    (plain := Convolution()).load_state_dict(torch.load(io.BytesIO(on_two))[0])
    compare(plain.state_dict(), reference.state_dict())


@scenario
def bare_compile_names_the_function_for_dtensors():
    with pytest.raises(RuntimeError, match=r"SpmdError.*spmd_compiler\.compile"):
        torch.compile(torch.sin, backend="spmd")(distribute_tensor(torch.ones(2, 8), line(), [Shard(1)]))


@scenario
def fullgraph_refuses_a_break_by_line():
    def broken(x):
        print("here")
        return x + 1

    with pytest.raises(SpmdError, match=rf"graph break at .*:{broken.__code__.co_firstlineno + 1} \(print"):
        spmd_compiler.compile(broken, fullgraph=True)(torch.ones(2, 8))


@scenario
def a_dtensor_that_is_no_argument_is_refused():
    x, hidden = (distribute_tensor(torch.ones(2, 8), line(), [Shard(1)]) for _ in range(2))
    with pytest.raises(SpmdError, match="Pass it as an argument"):
        spmd_compiler.compile(lambda x: x + hidden)(x)


@scenario.slow
def a_dtensor_input_is_changed_in_place():
    x = distribute_tensor(torch.ones(2, 8), line(), [Shard(1)])
    y = spmd_compiler.compile(lambda x: x.add_(1) * 2)(x)
    assert whole(x).eq(2).all() and whole(y).eq(4).all()


results = scenario.fixture(4)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_four_ranks(results, name):
    values = [rank[name] for rank in results]
    if name == "dtensors_stay_sharded_with_uneven_and_empty_shards":
        assert [shape[3] for shape in values] == [2, 2, 1, 0]


if __name__ == "__main__":
    scenario.main()
