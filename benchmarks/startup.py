"""Time the first training step of one rank, beside plain `torch.compile` on the same slab.

A slab is the workload's input, and the sample is one slab wide for each rank. Only rank 1 exists: its messages go to
torch's fake process group. Each figure is from a fresh process, in CPU seconds with the C++ compiler's, after imports.

    cold     nothing of the model is cached
    warm     the cache folder is that of the cold start
    bundle   a new folder, and `load_cache_artifacts` of what the cold start saved; the loading is timed

What Inductor does once for a machine is warm for all: a first process compiles one addition, which precompiles the C++
header and probes the CPU's instructions, and each new folder is a copy of its cache. Our own C++ kernels are not in it.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend
from workloads import WORKLOADS, loss_of

SCALING = ("convnext_small", "resnet18", "segresnet")
STARTS = ("cold", "warm", "bundle")


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def first_step(workload: str, ranks: int, start: str, bundle: Path) -> float:
    """Time this process's first step as rank 1 of `ranks`, or for 0 that of plain `torch.compile`."""
    importlib.import_module("torch._inductor.compile_fx")
    model, x = WORKLOADS[workload].build()
    if ranks:
        import spmd_compiler

        dist.init_process_group("fake", store=dist.HashStore(), rank=1, world_size=ranks)
        x = DTensor.from_local(x, init_device_mesh("cpu", (ranks,)), [Shard(x.ndim - 1)])
    before = cpu_seconds()
    if start == "bundle":
        torch.compiler.load_cache_artifacts(bundle.read_bytes())
    compiled = spmd_compiler.compile(model, strict=True) if ranks else torch.compile(model)
    loss_of(compiled(x)).backward()
    seconds = cpu_seconds() - before
    if start == "cold":
        bundle.write_bytes(torch.compiler.save_cache_artifacts()[0])
    return seconds


def in_fresh_process(code: str, cache: Path) -> str:
    """Run code that may use this file's functions, and return what it prints."""
    # Compiling in the process itself keeps the time in its children, and not in a pool that outlives the step.
    settings = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); from startup import *; "
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(workload: str, ranks: int, start: str, root: Path) -> float:
    name = f"{workload}-{ranks}"
    cache = root / (f"{name}-from-bundle" if start == "bundle" else name)
    if not cache.exists():
        shutil.copytree(root / "machine", cache)
    code = f"print(first_step({workload!r}, {ranks}, {start!r}, Path({str(root / f'{name}.bundle')!r})))"
    return float(in_fresh_process(code, cache).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=SCALING, help=f"by default {', '.join(SCALING)}")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS, help="the others need a cold one first")
    parser.add_argument("--ranks", type=int, default=8)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    if args.ranks < 2:
        parser.error("--ranks must be at least 2")
    print(f"| workload | start | torch.compile, s | rank 1 of {args.ranks}, s | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        in_fresh_process("torch.compile(lambda x: x + 1)(torch.ones(64))", root / "machine")
        for workload in dict.fromkeys(args.workloads):
            for start in (each for each in STARTS if each == "cold" or each in args.starts):
                plain, ours = (measure(workload, ranks, start, root) for ranks in (0, args.ranks))
                print(f"| {workload} | {start} | {plain:.1f} | {ours:.1f} | {ours / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
