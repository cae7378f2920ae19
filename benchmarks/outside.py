"""The cost of code outside the compiled call: a loss's peak, and an optimizer's step beside torch's own DTensors.

    torchrun --standalone --nproc-per-node 4 benchmarks/outside.py loss
    torchrun --standalone --nproc-per-node 2 benchmarks/outside.py optimizer

It needs the `recipes` extra.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from observe import observe
from tabulate import tabulate
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import spmd_compiler

CLASSES, VOLUME = 14, (256, 64, 64)
STEPS = 300
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD with momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "Adam": torch.optim.Adam,
    "Adam, foreach": functools.partial(torch.optim.Adam, foreach=True),
    "Adam, fused": functools.partial(torch.optim.Adam, fused=True),
}


def largest(number: float) -> float:
    dist.all_reduce(value := torch.tensor(float(number)), dist.ReduceOp.MAX)
    return value.item()


def loss_rows(mesh: DeviceMesh) -> Iterator[tuple[Any, ...]]:
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet

    yield "loss", "inside, MiB", "outside, MiB", "ratio"
    torch.manual_seed(0)
    volumes = torch.randn(1, 1, *VOLUME), torch.randint(CLASSES, (1, 1, *VOLUME))
    image, labels = (distribute_tensor(x, mesh, [Shard(2)]) for x in volumes)
    criteria = {
        "cross_entropy": lambda y, labels: nn.functional.cross_entropy(y, labels[:, 0]),
        "DiceCELoss": DiceCELoss(to_onehot_y=True, softmax=True),
    }

    net = UNet(3, 1, CLASSES, (16, 32, 64), (2, 2), num_res_units=2)
    model = spmd_compiler.compile(net, strict=True)

    def peak(loss: Callable[[], torch.Tensor]) -> float:
        def step() -> None:
            loss().backward()
            net.zero_grad()

        step()
        return largest(observe(step, [image, labels, *net.parameters()])["peak"]) / 2**20

    def row(name: str) -> tuple[Any, ...]:
        with_loss = spmd_compiler.compile(lambda image, labels: criteria[name](net(image), labels), strict=True)
        inside, outside = peak(lambda: with_loss(image, labels)), peak(lambda: criteria[name](model(image), labels))
        return name, inside, outside, outside / inside

    yield from map(row, criteria)


def step_times(weights: list[nn.Parameter]) -> list[float]:
    """The least, in ms, of clipping and of each optimizer."""
    for x in weights:
        x.grad = torch.ones_like(x)
    steps = [functools.partial(nn.utils.clip_grad_norm_, weights, 1.0)]
    steps += [make(weights, 1e-3).step for make in OPTIMIZERS.values()]

    def seconds(step: Callable[[], Any]) -> float:
        dist.barrier()
        before = time.perf_counter()
        step()
        return time.perf_counter() - before

    rounds = [[seconds(step) for step in steps] for _ in range(STEPS)]  # in turn, as the machine's speed drifts
    return [1e3 * largest(min(times)) for times in zip(*rounds)]


def optimizer_rows(mesh: DeviceMesh) -> Iterator[tuple[Any, ...]]:
    """The weights are small, so that the host's time shows, as it does on a GPU."""
    yield "step", "DTensor, ms", "spmd, ms", "ratio"

    def model() -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Conv1d(96, 96, 1) for _ in range(100)))

    def as_dtensor(x: torch.Tensor) -> DTensor:
        return distribute_tensor(x, mesh, [Shard(0)] if x.ndim > 1 else None)

    theirs = step_times([nn.Parameter(as_dtensor(x.detach())) for x in model().parameters()])
    ours = step_times(list(spmd_compiler.shard_weights(model(), torch.ones(1, 96, 64), mesh=mesh).parameters()))
    for name, before, after in zip(("clip_grad_norm_", *OPTIMIZERS), theirs, ours):
        yield name, before, after, after / before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("loss", "optimizer"))
    rows = {"loss": loss_rows, "optimizer": optimizer_rows}[parser.parse_args().what]
    dist.init_process_group("gloo")
    table = list(rows(init_device_mesh("cpu", (dist.get_world_size(),))))
    if dist.get_rank() == 0:
        print(tabulate(table, "firstrow", "github", floatfmt=".2f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
