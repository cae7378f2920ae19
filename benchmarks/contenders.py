"""One rank of one contender. `rig.py` starts it, and sends it a method's name and arguments on each line."""

import json
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from observe import observe
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend
from workloads import CHOICES, OVERLAP, WORKLOADS, loss_of

LEARNING_RATE = 1e-4


class TorchTrainer:
    def __init__(
        self, workload: str, tool: str, device: str, widen: int, options: dict[str, Any], stubbed: bool, updates: bool
    ) -> None:
        self.tool, self.options, self.updates, self.planning = tool, options, updates, [0.0]
        self.device = torch.device("cuda", int(os.environ["RANK"])) if device == "cuda" else torch.device("cpu")
        model, x = (WORKLOADS | CHOICES | OVERLAP)[workload].build(widen)
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        x = x.chunk(ranks, -1)[rank].contiguous() if tool.startswith("slab") else x
        self.model, self.x = model.to(self.device), x.to(self.device)
        for stage in self.model.stages if options.pop("breaks", False) else ():
            stage.register_forward_hook(lambda *_: print(end=""))
        if tool.startswith(("spmd", "shardtensor")):
            if device == "cuda":
                torch.cuda.set_device(self.device)
            if stubbed:
                stub_messages(rank, ranks, device)
            else:
                dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(minutes=30))
        if tool in ("spmd", "shardtensor", "shardtensor-eager"):
            self.x = self._sharded(self.x)
        if tool.startswith("spmd"):
            self.planning = time_our_passes()
        if options.pop("shard_weights", False):
            import spmd_compiler

            spmd_compiler.shard_weights(self.model, self.x, **options)
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE)
        self.call = self._compiled()

    def _sharded(self, x: torch.Tensor) -> torch.Tensor:
        mesh, placements = init_device_mesh(self.device.type, (dist.get_world_size(),)), [Shard(x.ndim - 1)]
        part = x.chunk(dist.get_world_size(), -1)[dist.get_rank()].contiguous()
        if self.tool == "spmd":
            return DTensor.from_local(part, mesh, placements, shape=x.shape, stride=x.stride())
        from physicsnemo import domain_parallel

        if self.device.type == "cpu":
            domain_parallel.register_custom_ops()
        return domain_parallel.ShardTensor.from_local(part, mesh, placements)

    def _compiled(self) -> Callable[[torch.Tensor], torch.Tensor]:
        if self.tool == "spmd":
            import spmd_compiler

            return spmd_compiler.compile(self.model, strict=True, **self.options)
        if self.tool == "spmd-whole":
            return torch.compile(self.model, backend="spmd", fullgraph=True, options={"strict": True, **self.options})
        return self.model if self.tool.endswith("eager") else torch.compile(self.model, options=self.options)

    def _gradients(self) -> float:
        loss = loss_of(self.call(self.x))
        loss.backward()
        return loss.item()  # on a GPU, this also waits for the step

    def start(self) -> dict[str, float]:
        """The first forward and backward, which compile. They leave the weights as they are."""
        before, self.planning[0] = time.perf_counter(), 0
        counters.clear()
        loss = self._gradients()
        seconds = time.perf_counter() - before
        gradients = (parameter.grad for parameter in self.model.parameters() if parameter.grad is not None)
        norm = sum(float(gradient.double().square().sum()) for gradient in gradients) ** 0.5
        self.optimizer.zero_grad()
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        return {"seconds": seconds, "loss": loss, "gradient": norm, "planning": self.planning[0], "hits": hits}

    def restart(self) -> dict[str, float]:
        """The same with only the caches on disk."""
        torch.compiler.reset()
        torch._inductor.utils.clear_caches()
        self.call = self._compiled()
        return self.start()

    def step(self) -> float:
        loss = self._gradients()
        if self.updates:
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return loss

    def predict(self) -> dict[str, Any]:
        """What `explain` says of this rank."""
        import spmd_compiler

        options = self.options | ({"shard": -1, "dtensors": True} if self.tool == "spmd" else {})
        x = torch.empty(self.x.shape, device="meta")
        plan = spmd_compiler.explain(self.model, x, mesh=(dist.get_world_size(),), **options)
        return {
            "peak": plan.peak_bytes_per_rank,
            "handed_over": plan.sent_bytes_by_rank[dist.get_rank()],
            "halo_bytes": sum(each.bytes for each in plan.collectives if each.kind == "halo"),
            "hidden": plan.hidden_seconds / (plan.communication_seconds or 1),
            "shard": plan.shard,
            "moves": len(plan.moves),
        }

    def await_halos_at_once(self) -> None:
        """Generated code looks the op up at each call."""
        functional = torch.ops._c10d_functional
        start = functional.all_to_all_single.default
        functional.all_to_all_single.default = lambda *args: functional.wait_tensor(start(*args))

    def observe(self) -> dict[str, int]:
        figures = observe(self._gradients, [self.x, *self.model.parameters(), *self.model.buffers()])
        self.optimizer.zero_grad()
        return figures


def stub_messages(rank: int, ranks: int, device: str) -> None:
    """Torch's fake group drops them. Its all-to-all refuses a rank that only receives, so zeros arrive instead."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
    torch.library.impl("_c10d_functional::all_to_all_single", device)(lambda x, got, *_: x.new_zeros(sum(got)))


def time_our_passes() -> list[float]:
    """A cell that adds up the seconds spent in this project's passes, with the traces that only they need."""
    from spmd_compiler.executors import inductor, rank_compiler
    from spmd_compiler.frontend import gathering, graphs
    from spmd_compiler.planner import pipeline

    total, depth = [0.0], [0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            before = time.perf_counter()
            depth[0] += 1
            result = function(*args, **kwargs)
            depth[0] -= 1
            total[0] += 0 if depth[0] else time.perf_counter() - before
            return result

        return run

    for owner, names in (
        (pipeline.Planner, ["choose_split", "run"]),
        (inductor, ["replace_body", "finish"]),
        (rank_compiler, ["localize_rank"]),
        (rank_compiler.PlanRecord, ["of"]),
        (gathering, ["plan_gathering_graph"]),
        (graphs, ["plan_sharded_graph"]),
    ):
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    return total


def train(trainer: Any, steps: int) -> list[tuple[float, float]]:
    """The seconds and the loss of each step."""
    results = []
    for _ in range(steps):
        before = time.perf_counter()
        loss = trainer.step()
        results.append((time.perf_counter() - before, loss))
    return results


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print goes to the log
    settings = json.loads(sys.argv[1])
    if settings["tool"] == "jax":
        from jax_convnext import JaxTrainer

        assert settings["updates"], "JAX compiles its optimizer into the step"
        trainer: Any = JaxTrainer(
            settings["workload"], settings["options"]["devices"], settings["device"], LEARNING_RATE
        )
    else:
        trainer = TorchTrainer(**settings)
    for name, *arguments in map(json.loads, sys.stdin):
        reply = train(trainer, *arguments) if name == "train" else getattr(trainer, name)(*arguments)
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    serve()
