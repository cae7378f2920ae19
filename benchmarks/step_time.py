"""Time a ConvNeXt training step on several ranks, beside one Inductor process.

    python benchmarks/step_time.py

Every process has one thread. The contenders take turns inside the same processes, so that a change in the
machine's speed reaches both; while the single process runs, the other ranks sleep.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from convnext import PRESETS

LOSS_TOLERANCE = 1e-3


class Contender:
    def __init__(
        self, model: torch.nn.Module, compiler: Callable[[torch.nn.Module], Callable[..., torch.Tensor]]
    ) -> None:
        model = copy.deepcopy(model)
        self.optimizer = torch.optim.Adam(model.parameters(), 1e-4)
        self.model = compiler(model)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def train(self, images: torch.Tensor, labels: torch.Tensor, steps: int) -> None:
        for _ in range(steps):
            start = time.perf_counter()
            loss = torch.nn.functional.cross_entropy(self.model(images), labels)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.item())  # on a GPU, this also waits for the step
            self.seconds.append(time.perf_counter() - start)


def measure(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    device = torch.device(args.device, int(os.environ["LOCAL_RANK"])) if args.device == "cuda" else torch.device("cpu")
    if args.device == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cuda:nccl,cpu:gloo" if args.device == "cuda" else "gloo", timeout=timedelta(hours=1))
    preset = PRESETS[args.preset]
    torch.manual_seed(0)
    model = preset.build().to(device)
    batch = torch.randn(preset.input_shape).to(device), torch.randint(preset.classes, preset.input_shape[:1]).to(device)
    single = Contender(model, torch.compile)
    sharded = Contender(
        model, lambda module: torch.compile(module, backend="spmd", options={"shard": -1, "strict": True})
    )
    for steps in [args.warm_up] + [args.steps] * args.rounds:
        if dist.get_rank() == 0:
            single.train(*batch, steps)
        dist.all_reduce(torch.zeros(1))
        sharded.train(*batch, steps)
    if dist.get_rank() == 0:
        report({"Inductor, 1 process": single, f"spmd, {args.ranks} ranks": sharded}, args.warm_up)
    dist.destroy_process_group()


def report(contenders: dict[str, Contender], warm_up: int) -> None:
    baseline = next(iter(contenders.values()))
    rows = []
    for name, contender in contenders.items():
        low, median, high = (1e3 * each for each in statistics.quantiles(contender.seconds[warm_up:]))
        speed_up = 1e3 * statistics.median(baseline.seconds[warm_up:]) / median
        error = max(abs(a - b) for a, b in zip(contender.losses, baseline.losses))
        rows.append((name, f"{median:.0f}", f"{low:.0f} to {high:.0f}", f"{speed_up:.2f}x", f"{error:.0e}"))
        if not error <= LOSS_TOLERANCE:
            sys.exit(f"{name} is wrong: its loss differs from the single process's by {error:.1e}.")
    print(tabulate(rows, ("", "median step ms", "quartiles", "speed-up", "largest loss difference")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="medium")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--warm-up", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    args = parser.parse_args()
    if "RANK" in os.environ:
        measure(args)
    else:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={args.ranks}"]
        sys.exit(subprocess.call([*launch, *sys.argv], env={**os.environ, "OMP_NUM_THREADS": "1"}))


if __name__ == "__main__":
    main()
