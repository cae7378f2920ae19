"""Time the split that the cost model picks beside every split that a user could name.

python benchmarks/choices.py [WORKLOAD ...]
"""

import argparse
import contextlib
import sys
from pathlib import Path

from rig import Contender, cache_folder, take_turns
from tabulate import tabulate
from workloads import CHOICES


def measure(workload: str, args: argparse.Namespace, cache: Path) -> list[str]:
    shape = CHOICES[workload].shape
    dims = [dim for dim, size in enumerate(shape) if size > 1 and dim != 1]
    manual = [Contender(str(dim), "spmd-whole", args.ranks, options={"shard": dim}) for dim in dims]
    automatic = Contender("automatic", "spmd-whole", args.ranks)
    with contextlib.ExitStack() as stack:
        for contender in (*manual, automatic):
            stack.callback(contender.stop)
            contender.launch(workload, "cpu", cache)
            contender.ask("start")
        choice = automatic.ask("predict")[0]
        take_turns([*manual, automatic], args.rounds, args.steps)
    if failed := [each.failure for each in (*manual, automatic) if each.failure]:
        sys.exit(f"{workload} {failed[0]}")
    return [
        workload,
        "x".join(map(str, shape)),
        ", ".join(f"{each.name}: {1e3 * each.median:.0f}" for each in manual),
        f"{choice['shard'][0]}{', with a move' * bool(choice['moves'])}: {1e3 * automatic.median:.0f}",
        f"{automatic.median / min(each.median for each in manual):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(CHOICES))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    parser.add_argument("--cache", type=Path, help="keep compile caches here")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(CHOICES):
        parser.error(f"unknown: {', '.join(unknown)}")
    with cache_folder(args.cache) as cache:
        rows = [measure(workload, args, cache) for workload in args.workloads or CHOICES]
    print(tabulate(rows, ("workload", "input", "shard: step ms", "chosen", "chosen / fastest"), "github"))


if __name__ == "__main__":
    main()
