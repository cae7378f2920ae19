"""Measure the machine that this runs on, and print its `machine` option. Launch it as you launch your training:

torchrun --nnodes 2 --nproc-per-node 8 ... -m spmd_compiler.measure
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.machines import preset_for
from spmd_compiler.sharding.routes import ring_passes

TRIALS = 5
TRIAL_SECONDS = 0.1  # long enough to outlast a shaped link's burst, and a GPU's queue of launches
TIMEOUT = timedelta(minutes=5)
Figures = dict[str, Any]


class Bench:
    """Benchmarks that all ranks run at once, as in a training step. Each reports the slowest rank's time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"

    def seconds(self, work: Callable[[], object]) -> float:
        """Time one call of `work`: the median of a few trials, after one call that warms up."""
        work()
        calls = min(math.ceil(TRIAL_SECONDS / self._trial(work, 1)), 1000)
        return statistics.median(self._trial(work, calls) for _ in range(TRIALS))

    def _trial(self, work: Callable[[], object], calls: int) -> float:
        self._largest(0.0)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if self.on_gpu:
            torch.cuda.synchronize()
        return self._largest(time.perf_counter() - start) / calls

    def _largest(self, own: float) -> float:
        value = torch.tensor([own], dtype=torch.float64, device=self.device)
        if dist.is_initialized():
            dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    def flops(self) -> float:
        """Measure the rate of a 3x3 convolution in float32, for which cuDNN uses TF32."""
        channels, side = (256, 512) if self.on_gpu else (64, 96)
        x, weight = (
            torch.randn(shape, device=self.device).to(memory_format=torch.channels_last)
            for shape in ((1, channels, side, side), (channels, channels, 3, 3))
        )
        return 2 * weight.numel() * side**2 / self.seconds(lambda: torch.conv2d(x, weight, padding=1))

    def product_flops(self, dtype: torch.dtype) -> float:
        """Measure the rate of a matrix product, for which torch leaves TF32 off."""
        x = torch.randn(4096, 4096, dtype=dtype, device=self.device)
        return 2 * len(x) ** 3 / self.seconds(lambda: x @ x)

    def launch_overhead(self) -> float:
        """Measure the host's time for one kernel launch, with kernels so small that the GPU keeps up."""
        x = torch.zeros(1, device=self.device)
        return self.seconds(lambda: x + x)

    def memory_bandwidth(self) -> float:
        x, y, out = torch.ones(3, 1 << (26 if self.on_gpu else 24), device=self.device)
        return 3 * x.nbytes / self.seconds(lambda: torch.add(x, y, out=out))

    def smallest_memory(self) -> int:
        """Return the memory of the smallest GPU among the ranks, in MiB."""
        return round(-self._largest(-float(torch.cuda.get_device_properties(self.device).total_memory >> 20)))

    def latency(self, group: dist.ProcessGroup) -> float:
        """Measure the latency of an all-to-all, which is what carries a halo, per doubling of the group's size."""
        x, out = torch.zeros(2, group.size(), device=self.device)
        return self.seconds(lambda: dist.all_to_all_single(out, x, group=group)) / math.log2(group.size())

    def bandwidth(self, group: dist.ProcessGroup, takes_part: bool = True) -> float:
        """Measure the bytes a second that a rank sends in an all-reduce that is large enough to hide its latency."""

        def summing(size: int) -> Callable[[], object]:
            x = torch.zeros(size // 4, device=self.device)
            return lambda: takes_part and dist.all_reduce(x, group=group)

        size, limit = 1 << 14, 1 << (28 if self.on_gpu else 24)
        summing(size)()  # the first call connects the ranks
        while size < limit and self._trial(summing(size), 1) < TRIAL_SECONDS:
            size *= 2
        return ring_passes("all_reduce", group.size()) * size / self.seconds(summing(size))

    def ranks_per_node(self) -> int:
        ranks, rank = dist.get_world_size(), dist.get_rank()
        size = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        is_consecutive = int(os.environ.get("LOCAL_RANK", rank)) == rank % size and ranks % size == 0
        is_irregular = self._largest(size) != size or not is_consecutive
        if self._largest(float(is_irregular)):  # on any rank
            raise SpmdError(
                "A machine has the same number of consecutive ranks on each node, but by LOCAL_WORLD_SIZE and "
                "LOCAL_RANK this launch has not. Give each node's torchrun the same --nproc-per-node."
            )
        return size


def _own_group(rows: torch.Tensor) -> Any:
    return dist.new_subgroups_by_enumeration(rows.tolist(), TIMEOUT)[0]


def measure(device: torch.device) -> Figures:
    """Measure the figures of the `machine` option, equal on all ranks. The preset supplies those it cannot measure."""
    bench, ranks = Bench(device), dist.get_world_size() if dist.is_initialized() else 1
    size = bench.ranks_per_node() if ranks > 1 else 1
    figures: Figures = {"flops": bench.flops(), "memory_bandwidth": bench.memory_bandwidth()}
    if bench.on_gpu:
        figures["float32_flops"], figures["float64_flops"] = map(bench.product_flops, (torch.float32, torch.float64))
        figures["launch_overhead"] = bench.launch_overhead()
    grid = torch.arange(ranks).view(-1, size)
    if size > 1:
        within = _own_group(grid)
        figures |= {"link_bandwidth": bench.bandwidth(within), "latency": bench.latency(within)}
    if ranks > size:
        across = _own_group(grid.T)
        figures |= {"ranks_per_node": size, "network_latency": bench.latency(across)}
        # The number of links is the bandwidth of all of a node's ranks together, over that of one rank alone.
        together, alone = size * bench.bandwidth(across), bench.bandwidth(across, dist.get_rank() % size == 0)
        links = min(max(round(together / alone), 1), size)
        figures |= {"network_bandwidth": together / links, "network_links": links}
    rounded = {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in figures.items()}
    if bench.on_gpu:
        rounded["memory"] = f"{bench.smallest_memory()}MiB"
    return {"preset": preset_for(device), **rounded}


def render(figures: Figures) -> str:
    texts = {name: f"{value:.3g}" if isinstance(value, float) else json.dumps(value) for name, value in figures.items()}
    python = ", ".join(f'"{name}": {text}' for name, text in texts.items())
    flag = ",".join(f"{name}={text}" for name, text in texts.items()).replace('"', "").removeprefix("preset=")
    lines = [f"machine = {{{python}}}", f"# --machine {flag}"]
    if "latency" not in figures:
        lines.append("# No two ranks share a node, so link_bandwidth and latency are the preset's.")
    return "\n".join(lines)


def _device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if (needed := int(os.environ.get("LOCAL_WORLD_SIZE", index + 1))) > count:
        raise SpmdError(f"{needed} rank(s) need a GPU each, but this node has {count}. Start fewer, or --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m spmd_compiler.measure", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=str.lower, choices=("cpu", "cuda"), default=default)
    try:
        device = _device(parser.parse_args(argv).device)
        if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
        figures = measure(device)
    except SpmdError as error:
        print(f"spmd_compiler.measure: error: {error}", file=sys.stderr)
        return 1
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(render(figures), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
