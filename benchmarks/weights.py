"""A rank's tensor peak in a step with Adam and sharded weights, beside one process.

    torchrun --standalone --nproc-per-node 4 benchmarks/weights.py fno

The first rank runs the one-process contenders while the others wait. It needs the `recipes` extra.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from observe import observe
from tabulate import tabulate
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import spmd_compiler


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs).square().mean()


def fno() -> tuple[nn.Module, list[torch.Tensor]]:
    from neuralop.models import FNO

    model = FNO((64, 64), 1, 1, hidden_channels=48, n_layers=4)
    return WithLoss(model, lambda model, x: model(x)), [torch.randn(1, 1, 256, 256)]


def wan() -> tuple[nn.Module, list[torch.Tensor]]:
    from diffusers import WanTransformer3DModel

    sizes = {"attention_head_dim": 64, "text_dim": 64, "freq_dim": 64, "ffn_dim": 1024, "rope_max_seq_len": 64}
    model = WanTransformer3DModel(num_attention_heads=4, in_channels=4, out_channels=4, num_layers=3, **sizes)
    inputs = [torch.randn(1, 4, 8, 48, 48), torch.tensor([500]), torch.randn(1, 16, 64)]
    return WithLoss(model, lambda model, *inputs: model(*inputs).sample), inputs


def measure(model: nn.Module, call: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> tuple[float, int]:
    """The second step's loss, and the peak of the third."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step() -> float:
        loss = call(*inputs)
        (loss := loss.to_local() if isinstance(loss, DTensor) else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    loss = [step(), step()][-1]
    state: list[Any] = [x for each in optimizer.state.values() for x in each.values()]
    return loss, observe(step, [*inputs, *model.parameters(), *model.buffers(), *state])["peak"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=("fno", "wan"))
    parser.add_argument("--inductor", action="store_true", help="also one process under plain torch.compile")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mesh, (model, inputs) = init_device_mesh("cpu", (dist.get_world_size(),)), {"fno": fno, "wan": wan}[args.model]()
    alone, rows = copy.deepcopy(model), {}
    parts = [distribute_tensor(inputs[0], mesh, [Shard(2)]), *inputs[1:]]
    spmd_compiler.shard_weights(model, *parts)
    loss, peak = measure(model, spmd_compiler.compile(model, strict=True), parts)
    dist.all_reduce(largest := torch.tensor(peak), dist.ReduceOp.MAX)
    ranks, rank = mesh.size(), dist.get_rank()
    dist.destroy_process_group()
    if rank == 0:
        twin = copy.deepcopy(alone)
        rows["eager"] = measure(alone, alone, inputs)
        rows |= {"Inductor": measure(twin, torch.compile(twin), inputs)} if args.inductor else {}
        rows[f"spmd, {ranks} ranks"] = loss, largest.item()
        table = [(name, peak / 2**20, peak / rows["eager"][1], loss) for name, (loss, peak) in rows.items()]
        print(f"{sum(x.nbytes for x in alone.parameters()) / 2**20:.0f} MiB of weights")
        columns = args.model, "peak MiB", "of one eager process", "second loss"
        print(tabulate(table, columns, "github", floatfmt=("", ".0f", ".3f", ".6g")))


if __name__ == "__main__":
    main()
