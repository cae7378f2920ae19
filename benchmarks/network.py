"""Whether a measured `machine` leads the planner to the best mesh of a slow network. Needs root and iproute2.

    python benchmarks/network.py

Two network namespaces stand for two nodes, with two ranks each. They run `spmd_compiler.measure`, and then train one
model on each mesh, in turns. A mesh's exposed time is what its step takes longer than with the link unthrottled.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from overlap import run, throttle, two_namespaces
from rig import Link, cache_folder
from tabulate import tabulate
from workloads import NETWORK

import spmd_compiler

NODES = RANKS_PER_NODE = 2
MTU = 9000  # as in a cluster. With 1,500, headers and acknowledgements add more to the counters.
BURST_BYTES = 10_000  # just over one frame
SPLITS = [*(((4,), (dim,)) for dim in (0, 2, 3)), *(((2, 2), dims) for dims in ((0, 2), (2, 0), (2, 3), (3, 2)))]


def on_both_nodes(link: Link, cache: Path, port: int, *program: str) -> str:
    """What the first node prints."""
    variables = {"GLOO_SOCKET_IFNAME": link.interface, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": str(cache)}
    torchrun = (
        f"-m torch.distributed.run --nnodes {NODES} --nproc-per-node {RANKS_PER_NODE} "
        f"--master-addr {link.first_address} --master-port {port} --node-rank"
    )
    with contextlib.ExitStack() as stack:
        nodes = []
        for number, space in enumerate(link.namespaces):
            command = ["ip", "netns", "exec", space, sys.executable, *torchrun.split(), str(number), *program]
            node = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
            nodes.append(stack.enter_context(node))
            stack.callback(node.terminate)
        printed = [node.communicate(timeout=1800)[0] for node in nodes]
    if any(node.returncode for node in nodes):
        raise SystemExit("A node has failed.")
    return printed[0]


def sent_by_node(link: Link) -> torch.Tensor:
    counters = torch.zeros(NODES, dtype=torch.int64)
    dist.barrier()
    counter = Path("/sys/class/net", link.interface, "statistics/tx_bytes")
    counters[dist.get_rank() // RANKS_PER_NODE] = int(counter.read_text())
    dist.all_reduce(counters, dist.ReduceOp.MAX)
    return counters


def set_rate(link: Link, rate: float | None) -> None:
    if dist.get_rank() == 0 and rate:
        throttle(link, rate, BURST_BYTES)
    elif dist.get_rank() == 0:
        for space in link.namespaces:
            run(f"tc -n {space} qdisc replace dev {link.interface} root pfifo")
    dist.barrier()


def step(model: torch.nn.Module, x: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Its seconds, and the gradients."""
    model.zero_grad()
    before = time.perf_counter()
    model(x).backward()
    dist.barrier()
    return time.perf_counter() - before, torch.cat([each.grad.flatten() for each in model.parameters()])


def train(link: Link, machine: dict, rate: float, rounds: int, steps: int = 3) -> None:
    """One rank's part. The first prints each split's step without and with the throttle, and the bytes sent."""
    dist.init_process_group("gloo", timeout=timedelta(minutes=20))
    model, x = NETWORK.build()
    options = [{"mesh": mesh, "shard": shard, "machine": machine, "strict": True} for mesh, shard in SPLITS]
    models, expected = [torch.compile(model, backend="spmd", options=each) for each in options], step(model, x)[1]
    set_rate(link, None)
    for compiled in models:
        for _ in range(4):  # the first calls compile, and compare all data
            assert (step(compiled, x)[1] - expected).abs().max() < 1e-3 * expected.abs().max()
    if dist.get_rank() == 0:
        print("Compiled; timing.", file=sys.stderr, flush=True)
    samples = [defaultdict(list) for _ in models]
    for _ in range(rounds):
        for compiled, own in zip(models, samples):
            for name, limit in (("fast", None), ("slow", rate)):
                set_rate(link, limit)
                before = sent_by_node(link)
                own[name] += [step(compiled, x)[0] for _ in range(steps)]
            own["bytes"].append((sent_by_node(link) - before).max().item() / steps)
    if dist.get_rank() == 0:
        print(json.dumps([{name: statistics.median(values) for name, values in own.items()} for own in samples]))
    dist.destroy_process_group()


def report(machine: dict, measured: list[dict[str, float]]) -> None:
    model, x = NETWORK.build()
    rows = []
    for (mesh, shard), own in zip(SPLITS, measured):
        plan = spmd_compiler.explain(model, x, mesh=mesh, shard=shard, machine=machine)
        exposed, sent = own["slow"] - own["fast"], max(plan.network_bytes_by_node)
        rows.append(
            [
                f"{'x'.join(map(str, mesh))} on {', '.join(map(str, shard))}",
                *(f"{1e3 * each:.0f}" for each in (own["fast"], own["slow"], exposed)),
                f"{1e3 * plan.exposed_seconds:.0f} ({plan.exposed_seconds / exposed - 1:+.0%})",
                f"{own['bytes'] / 1e3:.0f}",
                f"{sent / 1e3:.0f} ({sent / own['bytes'] - 1:+.0%})",
            ]
        )
    columns = "mesh and dimensions", "unthrottled ms", "step ms", "exposed ms", "predicted", "kB sent", "predicted"
    print(tabulate(rows, columns, "github", disable_numparse=True), end="\n\n")
    seconds = [own["slow"] for own in measured]
    print(
        f"- worst over best: {max(seconds) / min(seconds):.2f}, and the best is {SPLITS[seconds.index(min(seconds))]}"
    )
    for name, figures in (("the measured machine", machine), ("the default", None)):
        plan = spmd_compiler.explain(model, x, mesh=NODES * RANKS_PER_NODE, machine=figures)
        print(f"- chosen for {name}: {plan.mesh, plan.shard}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rate", type=float, default=1e6, help="of the link, in bytes a second each way")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="keep compile caches here")
    parser.add_argument("--as-rank", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return train(Link(**args.as_rank.pop("link")), **args.as_rank)
    with cache_folder(args.cache) as cache, two_namespaces() as link:
        for space in link.namespaces:
            run(f"ip -n {space} link set {link.interface} mtu {MTU}")
        throttle(link, args.rate, BURST_BYTES)
        printed = on_both_nodes(link, cache, 29500, "-m", "spmd_compiler.measure", "--device", "cpu")
        print(printed, flush=True)
        machine = json.loads(printed.partition("machine = ")[2].splitlines()[0])
        settings = {"link": vars(link), "machine": machine, "rate": args.rate, "rounds": args.rounds}
        printed = on_both_nodes(link, cache, 29501, __file__, "--as-rank", json.dumps(settings))
    report(machine, json.loads(printed.splitlines()[-1]))


if __name__ == "__main__":
    main()
