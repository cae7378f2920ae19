"""Train the same models with this backend and with its peers, and print time, memory, traffic and compile time.

    python benchmarks/compare.py [WORKLOAD ...] [--ranks 2] [--device cuda] [--only NAME,...]

A step is forward, loss, backward and Adam, in float32. Sharded contenders split the last dimension, and no rank holds
the whole input. ShardTensor and JAX come with the `peers` extra, and the workloads with `models`.
"""

import argparse
import contextlib
import importlib.util
import json
import statistics
import sys
from pathlib import Path
from typing import Any

from rig import Contender, Failure, cache_folder, take_turns
from tabulate import tabulate
from workloads import WORKLOADS

from spmd_compiler.planner.cache import compiler_digest, digest

LOSS_TOLERANCE = 1e-4  # relative, for the loss before any update
TOLERANCE = 1e-2  # relative, for the norm of the first gradient, and for what the updates take off the loss
COMPARED_STEPS = 3  # later, rounding grows from step to step
PACKAGES = {"shardtensor": "physicsnemo", "shardtensor-eager": "physicsnemo", "jax": "jax"}


def contenders_for(workload: str, args: argparse.Namespace) -> dict[str, Contender]:
    ranks, ours = args.ranks, {"mode": args.mode} if args.mode else {}
    several = f"{ranks} ranks"
    everyone = {
        "eager": Contender("eager, 1 process", "eager"),
        "inductor": Contender("Inductor, 1 process", "inductor"),
        "threads": Contender(f"Inductor, 1 process, {ranks} threads", "inductor", threads=ranks),
        "shardtensor-eager": Contender(f"ShardTensor eager, {several}", "shardtensor-eager", ranks),
        "shardtensor": Contender(f"ShardTensor compiled, {several}", "shardtensor", ranks),
        "jax": Contender(f"JAX, {ranks} devices", "jax", options={"devices": ranks}),
        "single": Contender("spmd, 1 rank", "spmd", options=ours),
        "copies": Contender("spmd, 1 rank", "spmd", copies=ranks, options=ours),
        "stock": Contender(f"spmd, {several}, kernels=False", "spmd", ranks, options=ours | {"kernels": False}),
        "limit": Contender(f"Inductor on {ranks} slabs, no messages", "slab", ranks),
        "stubbed": Contender(
            f"spmd, {several}, kernels=False, messages stubbed",
            "spmd",
            ranks,
            options=ours | {"kernels": False},
            stubbed=True,
        ),
        "spmd": Contender(f"spmd, {several}", "spmd", ranks, options=ours),
        "weights": Contender(
            f"spmd, {several}, sharded weights", "spmd", ranks, options=ours | {"shard_weights": True}
        ),
        "breaks": Contender(
            f"spmd, {several}, a break after each stage", "spmd", ranks, options=ours | {"breaks": True}
        ),
        "slab-eager": Contender(f"eager on {ranks} slabs, no messages", "slab-eager", ranks),
        "op-by-op": Contender(f"spmd, {several}, op by op", "spmd", ranks, options={"compile_after": sys.maxsize}),
        "weak": Contender(f"spmd, {several}, {ranks}x the width", "spmd", ranks, widen=ranks, options=ours),
    }
    if args.memory_budget:
        budget = ours | {"memory_budget": args.memory_budget}
        everyone["budget"] = Contender(f"spmd, {several}, budget {args.memory_budget}", "spmd", ranks, options=budget)
    if unknown := set(args.only or ()) - set(everyone):
        sys.exit(f"Unknown contenders: {', '.join(unknown)}. Choose from {', '.join(everyone)}.")
    if workload not in ("convnext", "convnext_wide"):
        del everyone["jax"], everyone["breaks"]
    for each in everyone.values():
        each.updates = not args.no_optimizer
    if args.device == "cuda":
        del everyone["threads"], everyone["copies"]
    return {key: each for key, each in everyone.items() if key == "eager" or key in (args.only or everyone)}


def start(contender: Contender, workload: str, device: str, caches: Path) -> dict[str, Any]:
    """Compile, and measure all but the step time."""
    if contender.tool in PACKAGES and not importlib.util.find_spec(PACKAGES[contender.tool]):
        raise Failure(f"skipped: {PACKAGES[contender.tool]} is not installed")
    source = compiler_digest() if contender.tool == "spmd" else ""
    cache = caches / digest(workload, WORKLOADS[workload].shape, device, contender.name, contender.options, source)[:16]
    contender.launch(workload, device, cache)
    figures = contender.ask("start")[0]
    if contender.copies > 1:
        return figures
    if not (cold := cache / "cold.json").exists():
        cold.write_text(json.dumps(figures))
    if not contender.tool.endswith("eager"):
        figures["cold"] = json.loads(cold.read_text())
    if contender.tool != "jax":
        if "cold" in figures:
            figures["warm"] = contender.ask("restart")[0]
        observed = contender.ask("observe")
        figures |= {name: max(rank[name] for rank in observed) for name in observed[0]}
    if contender.tool == "spmd" and contender.ranks > 1 and contender.widen == 1 and not contender.options:
        predicted = contender.ask("predict")
        figures["predicted"] = predicted[0]["peak"]
        figures["sent"] = [(guess["handed_over"], rank["handed_over"]) for guess, rank in zip(predicted, observed)]
    return figures


def verdict(contender: Contender, figures: dict[str, Any], eager: Contender, expected: dict[str, Any]) -> str:
    if not contender.is_comparable:
        return ""
    pairs = list(zip(contender.losses[:COMPARED_STEPS], eager.losses))
    gradient = abs(figures["gradient"] / expected["gradient"] - 1)
    # Adam's first updates follow the gradient's sign, which rounding flips wherever the gradient is near zero.
    agree = all(abs(a - b) <= LOSS_TOLERANCE * abs(b) + TOLERANCE * abs(b - eager.losses[0]) for a, b in pairs)
    if agree and gradient <= TOLERANCE:
        return ""
    losses = max(abs(a / b - 1) for a, b in pairs)
    return f"WRONG: losses differ by {losses:.1e}, the gradient's norm by {gradient:.1e}"


def row(contender: Contender, figures: dict[str, Any], ours: Contender | None) -> list[str]:
    if not contender.seconds:
        return [contender.label]
    low, median, high = (1e3 * each for each in statistics.quantiles(contender.seconds, method="inclusive"))
    cold, warm = figures.get("cold", {}), figures.get("warm", {})
    return [
        contender.label + " (wrong)" * bool(contender.failure),
        f"{median:.0f} ({low:.0f}-{high:.0f})",
        f"{contender.median / ours.median:.2f}" if ours else "",
        f"{figures['peak'] / 2**20:.1f}" if "peak" in figures else "",
        f"{figures['collectives']}, {figures['bytes'] / 2**20:.1f}" if figures.get("collectives") else "",
        f"{cold['seconds']:.0f}" if cold else "",
        f"{cold['planning'] / cold['seconds']:.0%}" if cold.get("planning") else "",
        f"{warm['seconds']:.1f}" if warm else "",
    ]


def print_gains(medians: dict[str, float], ranks: int) -> None:
    for what, slower, faster, factor in (
        ("gain from partitioning", "single", "spmd", 1),
        ("gain over ShardTensor", "shardtensor", "spmd", 1),
        ("gain from sharded weights", "spmd", "weights", 1),
        ("gain from kernels", "stock", "spmd", 1),
        ("share of the limit, kernels=False", "limit", "stock", 1),
        ("share of the limit, with messages stubbed too", "limit", "stubbed", 1),
        ("time of op by op, over eager on slabs", "op-by-op", "slab-eager", 1),
        (f"what {ranks} cores give without any communication", "single", "copies", ranks),
    ):
        if slower in medians and faster in medians:
            print(f"- {what}: {factor * medians[slower] / medians[faster]:.2f}x")


def compare(workload: str, args: argparse.Namespace, caches: Path) -> bool:
    """Print the workload's table, and return whether every form of this backend was right."""
    contenders, figures = contenders_for(workload, args), {}
    with contextlib.ExitStack() as stack:
        for key, contender in contenders.items():
            print(f"{workload}: starting {contender.label}", file=sys.stderr, flush=True)
            stack.callback(contender.stop)
            with contender.allowed_to_fail():
                figures[key] = start(contender, workload, args.device, caches)
        take_turns(list(contenders.values()), args.rounds, args.steps)
    if contenders["eager"].failure:
        sys.exit(f"{workload}: the eager process {contenders['eager'].failure}")
    for key, contender in contenders.items():
        contender.failure = contender.failure or verdict(contender, figures[key], contenders["eager"], figures["eager"])

    ours = contenders["spmd"] if "spmd" in contenders and contenders["spmd"].seconds else None
    columns = "step ms (quartiles)", "time / ours", "peak MiB", "collectives, MiB", "cold s", "our passes", "warm s"
    rows = [row(contender, figures.get(key, {}), ours) for key, contender in contenders.items()]
    title = f"{workload}, {'x'.join(map(str, WORKLOADS[workload].shape))}"
    print(tabulate(rows, (title, *columns), "github", disable_numparse=True), end="\n\n")
    for contender in contenders.values():
        if contender.failure:
            print(f"- {contender.label}: {contender.failure}")
    print_gains({key: contender.median for key, contender in contenders.items() if contender.seconds}, args.ranks)
    if "predicted" in (own := figures.get("spmd", {})):
        sent = ", ".join(f"{guess:,} and {measured:,}" for guess, measured in own["sent"])
        print(f"- predicted peak: {own['predicted'] / 2**20:.1f} MiB ({own['predicted'] / own['peak'] - 1:+.0%})")
        print(f"- bytes that each rank hands over, predicted and measured: {sent}")
    print(flush=True)
    return not any(each.failure for each in contenders.values() if each.tool == "spmd")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", type=lambda text: text.split(","), help="contenders, beside eager: inductor,spmd,...")
    parser.add_argument("--mode", help="for this backend, such as reduce-overhead")
    parser.add_argument("--memory-budget", metavar="SIZE", help="adds the contender `budget`")
    parser.add_argument("--no-optimizer", action="store_true", help="time only the forward and backward")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="in each round")
    parser.add_argument("--cache", type=Path, help="keep compile caches here; `cold s` is then that of their first use")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown: {', '.join(unknown)}")
    if min(args.ranks, args.rounds, args.steps) < 1 or args.rounds * args.steps < 2:
        parser.error("--ranks, --rounds and --steps must be 1 or more, and make at least 2 steps")
    with cache_folder(args.cache) as caches:
        sys.exit(not all([compare(workload, args, caches) for workload in args.workloads or WORKLOADS]))  # noqa: C419


if __name__ == "__main__":
    main()
