"""How much of the halos' time is hidden on a slow link. Needs root and iproute2.

    python benchmarks/overlap.py

Two ranks run in two network namespaces, whose link is throttled until the halos, each awaited at once, take a third of
a forward and backward. Loopback cannot show overlap: its messages are work for the same cores.
"""

import argparse
import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from rig import Contender, Link, cache_folder, take_turns
from tabulate import tabulate

WORKLOAD = "tall_stack"
SHARE = 1 / 3
BURST_BYTES = 8192  # that pass at once after a pause, far fewer than a halo has


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def throttle(link: Link, rate: float, burst: int = BURST_BYTES) -> None:
    """`rate` is in bytes a second, each way."""
    for space in link.namespaces:
        run(f"tc -n {space} qdisc replace dev wire root tbf rate {rate:.0f}bps burst {burst} limit 64m")


def calibrate(link: Link, fast: Contender, blocking: Contender) -> float:
    """Set and return the rate at which the halos take their share. Gloo does not reach the rate that the link has."""
    rate = fast.ask("predict")[0]["halo_bytes"] / fast.ask("train", 2)[0][-1][0] / SHARE
    for _ in range(3):
        throttle(link, rate)
        take_turns([fast, blocking], 2, 3)
        rate *= max((blocking.median / fast.median - 1) / (SHARE / (1 - SHARE)), 0.5)
        fast.seconds, blocking.seconds = [], []
    throttle(link, rate)
    return rate


@contextlib.contextmanager
def two_namespaces() -> Iterator[Link]:
    link = Link([f"spmd-{os.getpid()}-{rank}" for rank in range(2)], "wire", "192.0.2.1")
    with contextlib.ExitStack() as stack:
        for space in link.namespaces:
            run(f"ip netns add {space}")
            stack.callback(run, f"ip netns delete {space}")
        run(f"ip -n {link.namespaces[0]} link add wire type veth peer name wire netns {link.namespaces[1]}")
        for rank, space in enumerate(link.namespaces):
            run(f"ip -n {space} address add 192.0.2.{rank + 1}/24 dev wire")
            run(f"ip -n {space} link set wire up")
            run(f"ip -n {space} link set lo up")
        yield link


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache", type=Path, help="keep compile caches here")
    args = parser.parse_args()
    with cache_folder(args.cache) as caches, contextlib.ExitStack() as stack:

        def started(name: str, link: Link | None = None, **options: object) -> Contender:
            contender = Contender(name, "spmd", 2, options=options, updates=False, link=link)
            stack.callback(contender.stop)
            contender.launch(WORKLOAD, "cpu", caches)
            contender.losses.append(contender.ask("start")[0]["loss"])
            return contender

        fast = started("loopback")
        link = stack.enter_context(two_namespaces())
        blocking = started("slow link, each halo awaited at once", link)
        blocking.ask("await_halos_at_once")
        rate = calibrate(link, fast, blocking)
        unaware = started("slow link, planned for a fast one", link)
        aware = started("slow link, with its `link_bandwidth`", link, machine={"preset": "cpu", "link_bandwidth": rate})
        contenders = [fast, blocking, unaware, aware]
        take_turns(contenders, args.rounds, 3)
        predicted = aware.ask("predict")[0]["hidden"]
    if wrong := [each.name for each in contenders if each.failure or abs(each.losses[0] / fast.losses[0] - 1) > 1e-4]:
        raise SystemExit(f"Failed, or computed another loss: {'; '.join(wrong)}")
    exposed = blocking.median - fast.median
    rows = [
        (each.name, f"{1e3 * each.median:.0f}", f"{(blocking.median - each.median) / exposed:.0%}" * bool(each.link))
        for each in contenders
    ]
    print(tabulate(rows, (f"{rate / 1e6:.1f} MB/s", "step ms", "hidden"), "github", disable_numparse=True))
    print(f"\n- the link's share of a step without overlap: {exposed / blocking.median:.0%}")
    print(f"- predicted to be hidden: {predicted:.0%}")


if __name__ == "__main__":
    main()
