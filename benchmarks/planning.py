"""Plan the full ConvNeXt and Wan's video decoder: what planning costs here, and what it predicts for GPUs.

python benchmarks/planning.py [time] [gpus] [wan]
"""

import json
import operator
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from workloads import PRESETS

import spmd_compiler

FULL = PRESETS["full"]
COMMAND = [Path(sys.executable).with_name("spmd-dump-graph"), Path(__file__).parents[1] / "examples" / "convnext.py"]


def planning_cost(depth: int, shape: str, *arguments: str) -> list[str]:
    model = f"ConvNeXt({[depth * each for each in FULL.depths]}, {FULL.widths})"
    before = time.perf_counter()
    command = [*COMMAND, "--model", model, "--input", shape, *arguments, "--format", "json", "--strict"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        plan, (_, status, usage) = json.load(process.stdout), os.wait4(process.pid, 0)
    if status:
        sys.exit("spmd-dump-graph failed")
    seconds, hits = time.perf_counter() - before, plan["cache"]["hits"] / sum(plan["cache"].values())
    figures = f"{len(plan['nodes']):,}", f"{seconds:.0f}", f"{usage.ru_maxrss / 2**20:.2f}", f"{hits:.0%}"
    return [f"{depth * sum(FULL.depths)}", shape, " ".join(arguments), *figures]


def print_planning_costs() -> None:
    shape = "x".join(map(str, FULL.input_shape))
    rows = [
        planning_cost(1, shape, "--ranks", "4"),
        planning_cost(1, "1x3x16384x16384", "--mesh", "32x32"),
        planning_cost(10, shape, "--ranks", "4"),
    ]
    columns = "blocks", "input", "ranks", "nodes", "seconds", "peak GiB", "cache hits"
    print(tabulate(rows, columns, "github", disable_numparse=True), end="\n\n", flush=True)


def prediction(shape: tuple[int, ...], ranks: int, dtype: str = "float32", links: int = 8) -> list[str]:
    with torch.device("meta"):
        model, x = FULL.build(), torch.empty(shape)
    machine = {"preset": "a100-cluster", "network_links": links}
    plan = spmd_compiler.explain(model, x, mesh=ranks, machine=machine, dtensors=True, gradient_dtype=dtype)
    return [
        "x".join(map(str, shape)),
        f"{ranks}" + ", sums in bfloat16" * (dtype == "bfloat16") + f", {links} link a node" * (links < 8),
        f"{'x'.join(map(str, plan.mesh))} on {', '.join(map(str, plan.shard))}" + ", with a move" * bool(plan.moves),
        f"{1e3 * plan.compute_seconds:.0f}",
        f"{1e3 * plan.communication_seconds:.0f}",
        f"{1e3 * plan.exposed_seconds:.1f}",
        f"{plan.exposed_seconds / (plan.compute_seconds + plan.exposed_seconds):.0%}",
        f"{1e3 * plan.host_seconds:.0f}",
        f"{max(plan.network_bytes_by_node) / 2**30:.1f}",
        f"{plan.peak_bytes_per_rank / 2**30:.1f}",
    ]


def print_predictions() -> None:
    cases = [(FULL.input_shape, n) for n in (4, 16, 64)] + [((1, 3, 16384, 16384), n) for n in (64, 256, 1024)]
    cases += [(*cases[-1], "bfloat16"), (*cases[-2], "float32", 1)]
    columns = "input", "GPUs", "mesh and dimensions", "compute ms", "communication ms", "exposed ms", "of the step"
    columns += "host ms", "GiB from a node", "peak GiB a rank"
    print(tabulate([prediction(*case) for case in cases], columns, "github", disable_numparse=True))


def decode_frame(decoder: torch.nn.Module, is_first: bool) -> Callable[..., Any]:
    """One of the calls that `AutoencoderKLWan.decode` makes, with the cache of frames as an argument and a result."""

    def call(latents: torch.Tensor, cache: list[Any]) -> tuple[torch.Tensor, list[Any]]:
        cache = list(cache)
        return decoder(latents, feat_cache=cache, feat_idx=[0], first_chunk=is_first), cache

    return call


@torch.no_grad()
def print_wan(frames: int = 121, height: int = 704, width: int = 1280) -> None:
    """The first two latent frames have plans of their own, and all others share the third's."""
    from diffusers import AutoencoderKLWan

    with torch.device("meta"):
        vae = AutoencoderKLWan().bfloat16().eval()
        latents = torch.empty(1, 16, 1, height // 8, width // 8, dtype=torch.bfloat16)
    vae.clear_cache()
    calls, cache = [], vae._feat_map
    for at, count in enumerate([1, 1, (frames - 1) // 4 - 1]):
        calls.append((call := decode_frame(vae.decoder, is_first=not at), cache, count))
        cache = call(latents, cache)[1]
    rows = []
    for ranks in (1, 2, 4, 8):
        options = {"mesh": (ranks,), "shard": -1, "machine": "h100", "dtensors": True, "strict": True}
        plans = [(spmd_compiler.explain(call, latents, cache, **options), count) for call, cache, count in calls]

        def total(of: Callable[[Any], float], plans: Any = plans) -> float:
            return sum(of(plan) * count for plan, count in plans)

        seconds = total(lambda plan: max(plan.compute_seconds + plan.exposed_seconds, plan.host_seconds))
        parts = [total(operator.attrgetter(f"{name}_seconds")) for name in ("compute", "exposed", "host")]
        rounds = sum(not each.carrier for each in plans[-1][0].collectives)
        peak = max(plan.peak_bytes_per_rank for plan, _ in plans) / 2**30
        rows.append([ranks, *parts, seconds, (rows[0][4] if rows else seconds) / seconds, rounds, peak])
    columns = "H100s", "compute s", "exposed s", "host s", "clip s", "speed-up", "rounds a call", "peak GiB a rank"
    print(tabulate(rows, columns, "github", floatfmt=("", ".3f", ".3f", ".3f", ".3f", ".2f", "", ".1f")))


if __name__ == "__main__":
    parts = {"time": print_planning_costs, "gpus": print_predictions, "wan": print_wan}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
