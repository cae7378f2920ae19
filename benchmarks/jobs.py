"""The MONAI and weather recipes from disk to disk, on 4 ranks and in one eager process.

    python benchmarks/jobs.py monai [--op-by-op]
    python benchmarks/jobs.py weather [--op-by-op]

Each process runs its job three times: to compile and to make the data, for the time, and for the peak of its tensors.
It needs the `recipes` extra.
"""

import argparse
import contextlib
import importlib
import io
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
from observe import observe
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "recipes"))

RANKS = 4
SCANS = {"size": [96, 96, 256], "channels": [16, 32, 64], "epochs": 1}
GRIDS = [361, 720], [1141, 2278]  # the second has ten times the points


def count_reads() -> list[int]:
    """Have zarr's stores note each chunk of the history that they read."""
    import zarr

    reads, get = [], zarr.storage.LocalStore.get

    async def counting(store: zarr.storage.LocalStore, key: str, *args: object, **kwargs: object) -> object:
        if store.root.name == "history.zarr" and key.startswith("c/"):
            reads.append(1)
        return await get(store, key, *args, **kwargs)

    zarr.storage.LocalStore.get = counting
    return reads


def measure(recipe: str, folder: Path, options: dict) -> None:
    main, reads = importlib.import_module(recipe).main, count_reads()

    def run() -> float:
        if dist.is_initialized():
            dist.barrier()
        (folder / "checkpoint.pt").unlink(missing_ok=True)
        reads.clear()
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            main(folder, **options)
        return time.perf_counter() - start

    run()
    found = {"seconds": run(), "chunks": len(reads), "peak": observe(run, [])["peak"]}
    (folder / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(found))


def run_job(recipe: str, options: dict, ranks: int, op_by_op: bool) -> list[dict]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    environment = os.environ | ({"TORCH_COMPILE_DISABLE": "1"} if op_by_op else {})
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, __file__, "--measure", json.dumps([recipe, folder, options])]
        subprocess.run(command, env=environment, check=True)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


def monai(op_by_op: bool) -> None:
    (alone,), ranks = (
        run_job("monai_segmentation", SCANS, 1, True),
        run_job("monai_segmentation", SCANS, RANKS, op_by_op),
    )
    named = {"one eager process": alone, "rank 0, which loads": ranks[0]}
    named["the largest other rank"] = max(ranks[1:], key=lambda each: each["peak"])
    rows = [(name, each["peak"] / 2**20, each["peak"] / alone["peak"], each["seconds"]) for name, each in named.items()]
    print(tabulate(rows, ("", "peak MiB", "of one process", "seconds"), "github", floatfmt=("", ".0f", ".3f", ".1f")))


def chunks_touched(grid: list[int], rank: int) -> int:
    """How many chunks of a time step a rank's quarter overlaps."""
    count = 1
    for size, place in zip(grid, divmod(rank, 2)):
        chunk, half = min(size // 3, 128), math.ceil(size / 2)
        count *= (min((place + 1) * half, size) - 1) // chunk - place * half // chunk + 1
    return count


def weather(op_by_op: bool) -> None:
    rows = []
    for grid in GRIDS:
        options = {"grid": grid, "width": 32}
        (alone,), ranks = (
            run_job("weather_rollout", options, 1, True),
            run_job("weather_rollout", options, RANKS, op_by_op),
        )
        steps = alone["chunks"] / math.prod(math.ceil(size / min(size // 3, 128)) for size in grid)
        excess = max(each["chunks"] / steps / chunks_touched(grid, rank) for rank, each in enumerate(ranks))
        for name, results, ratio in (("one eager process", [alone], None), (f"{RANKS} ranks", ranks, excess)):
            peak, seconds, chunks = (max(each[key] for each in results) for key in ("peak", "seconds", "chunks"))
            rows.append(("x".join(map(str, grid)), name, peak / 2**20, seconds, chunks, ratio))
    columns = "grid", "", "peak MiB", "seconds", "chunks read", "of those that its part touches"
    print(tabulate(rows, columns, "github", floatfmt=("", "", ".0f", ".1f", "", ".2f")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("monai", "weather"), nargs="?", default="monai")
    parser.add_argument("--op-by-op", action="store_true", help="with Dynamo switched off")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure[0], Path(args.measure[1]), args.measure[2])
    else:
        {"monai": monai, "weather": weather}[args.job](args.op_by_op)
