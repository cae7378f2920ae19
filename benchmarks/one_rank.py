"""One job of `gpu_report.py`. It compiles, prints "ready", waits for a line on its input, and prints its figures.

Ranks other than this one do not exist: messages are posted to torch's fake process group, which drops them.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from gpu_jobs import await_measurement, take_the_gpu
from slabs import SLABS, SMALL_SLABS, Slab, make_step
from torch._inductor.output_code import CompiledFxGraph
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend
from workloads import PRESETS

import spmd_compiler
from spmd_compiler.options.machines import preset_for

FULL_RANKS = 4
WARM_UP_STEPS, TIMED_STEPS = 4, 9


def warm_up(step: Callable[[], None], device: torch.device, count: int) -> None:
    """Jobs compile side by side, but take turns to run: together they would fill the GPU and upset autotuning."""
    start = time.monotonic()

    @functools.cache
    def take_a_turn() -> None:
        print(f"compiled after {time.monotonic() - start:.0f} s", flush=True)
        take_the_gpu()
        print(f"has the GPU after {time.monotonic() - start:.0f} s", flush=True)

    def run_in_turn(graph: CompiledFxGraph, inputs: list[object]) -> object:
        take_a_turn()
        return run(graph, inputs)

    run = CompiledFxGraph.__call__
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        mock.patch.object(CompiledFxGraph, "__call__", run_in_turn),
    ):
        for _ in range(count):
            step()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    print(f"warm after {time.monotonic() - start:.0f} s", flush=True)


def measure(step: Callable[[], None], device: torch.device, count: int) -> dict[str, float]:
    """Time steps back to back, as in training, and each from an idle GPU, as after reading the loss."""
    synchronize = torch.get_device_module(device).synchronize
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()

    def timed(steps: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        launched = time.perf_counter()
        synchronize()
        return 1e3 * (time.perf_counter() - start) / steps, 1e3 * (launched - start) / steps

    idle, host = map(statistics.median, zip(*[timed(1) for _ in range(count)]))
    figures = {"ms": statistics.median(timed(count)[0] for _ in range(3)), "idle_ms": idle, "host_ms": host}
    if device.type == "cuda":
        figures |= {"peak": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    return figures


def profile_kernels(step: Callable[[], None]) -> float:
    """Return the milliseconds that one step spends in kernels, and list those in the job's log."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda each: -each.self_device_time_total)
    for each in kernels:
        if each.self_device_time_total:
            print(f"{each.self_device_time_total / 1e3:8.3f} ms {each.count:4} x {each.key[:150]}")
    return sum(each.self_device_time_total for each in kernels) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*SLABS, "full", "prediction"])
    parser.add_argument("ranks", type=int, help="0 for plain Inductor")
    parser.add_argument("mode", nargs="?", default="default", help="as in torch.compile")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    preset = PRESETS["small" if args.small else "full"]
    if args.model == "prediction":
        with torch.device("meta"):
            model, x = preset.build(), torch.empty(preset.input_shape)
        machine = preset_for(args.device)
        plan = spmd_compiler.explain(model, x, mesh=(args.ranks,), shard=-1, machine=machine, dtensors=True)
        times = {"ms": 1e3 * plan.compute_seconds, "host_ms": 1e3 * plan.host_seconds}
        print(json.dumps({**times, "peak": plan.peak_bytes_per_rank}))
        return
    if args.ranks:
        dist.init_process_group("fake", store=dist.HashStore(), rank=1, world_size=args.ranks)
    is_full = args.model == "full"
    whole = Slab(preset.build, (*preset.input_shape[:-1], preset.input_shape[-1] // FULL_RANKS))
    slab = whole if is_full else (SMALL_SLABS if args.small else SLABS)[args.model]
    step, model = make_step(slab, args.device, args.ranks, half=not is_full, mode=args.mode)
    warm_up(step, args.device, WARM_UP_STEPS)
    await_measurement()
    count = 1 if args.small else TIMED_STEPS
    figures: dict[str, object] = {**measure(step, args.device, count), "shape": "x".join(map(str, slab.shape))}
    if args.mode == "reduce-overhead":  # a replay allocates nothing, so only the reserved memory tells
        figures.pop("peak", None)
    if is_full:
        optimizer = torch.optim.Adam(model.parameters())
        figures["with_adam"] = measure(lambda: step() or optimizer.step(), args.device, count)
    if args.device.type == "cuda" and not args.small:
        figures["kernel_ms"] = profile_kernels(step)
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
