"""Starts contenders in processes of their own, and has them take turns, so that a slow minute reaches them all."""

import contextlib
import json
import os
import re
import select
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TIMEOUT = 1800  # seconds for one call
EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?(\w*Error\b.*|\w+(?:\.\w+)+: .*)", re.MULTILINE)


class Failure(Exception):
    """A contender crashed, hung or computed something else."""


@dataclass(frozen=True)
class Link:
    """Between ranks that each have a network namespace."""

    namespaces: list[str]
    interface: str
    first_address: str


@dataclass
class Contender:
    name: str
    tool: str
    ranks: int = 1
    threads: int = 1
    widen: int = 1
    copies: int = 1  # jobs that run at once, and share nothing but the machine
    options: dict[str, Any] = field(default_factory=dict)
    stubbed: bool = False  # whether its messages go to torch's fake process group, which drops them
    updates: bool = True  # whether a step ends with the optimizer
    link: Link | None = None
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    failure: str = ""
    processes: list[subprocess.Popen] = field(default_factory=list)
    logs: list[Path] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.name + f", {self.copies} copies at once" * (self.copies > 1)

    @property
    def is_comparable(self) -> bool:
        """Whether it computes what one eager process does."""
        return self.widen == 1 and not self.tool.startswith("slab") and not self.stubbed

    def launch(self, workload: str, device: str, cache: Path) -> None:
        cache.mkdir(parents=True, exist_ok=True)
        for _ in range(self.copies):
            self._launch_job(workload, device, cache)

    def _launch_job(self, workload: str, device: str, cache: Path) -> None:
        settings = {"workload": workload, "device": device} | {
            name: getattr(self, name) for name in ("tool", "widen", "options", "stubbed", "updates")
        }
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "WORLD_SIZE": self.ranks,
            "LOCAL_WORLD_SIZE": self.ranks,
            "OMP_NUM_THREADS": self.threads,
            "TORCHINDUCTOR_CACHE_DIR": cache,
            # ShardTensor does not survive a hit in this cache.
            "TORCHINDUCTOR_AUTOGRAD_CACHE": int(self.tool != "shardtensor"),
        }
        if self.link:
            environment |= {"MASTER_ADDR": self.link.first_address, "GLOO_SOCKET_IFNAME": self.link.interface}
        command = [sys.executable, str(Path(__file__).with_name("contenders.py")), json.dumps(settings)]
        for rank in range(self.ranks):
            self.logs.append(log := cache / f"process{len(self.logs)}.log")
            own = {name: str(value) for name, value in (environment | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            with log.open("w") as sink:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": sink}
                entry = ["ip", "netns", "exec", self.link.namespaces[rank]] if self.link else []
                self.processes.append(subprocess.Popen(entry + command, env=os.environ | own, bufsize=0, **pipes))

    def ask(self, *request: Any) -> list[Any]:
        """Every rank's reply."""
        for process in self.processes:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request).encode() + b"\n")
        waiting = {process.stdout: rank for rank, process in enumerate(self.processes)}
        replies, deadline = {}, time.monotonic() + TIMEOUT
        while waiting:
            ready = select.select(list(waiting), [], [], max(deadline - time.monotonic(), 0))[0]
            if not ready:
                raise Failure(f"hangs: no answer in {TIMEOUT} s")
            for stream in ready:
                rank = waiting.pop(stream)
                if not (line := stream.readline()):
                    errors = EXCEPTION.findall(self.logs[rank].read_text())
                    raise Failure("fails: " + " ".join((errors or ["killed"])[-1].split())[:300])
                replies[rank] = json.loads(line)
        return [replies[rank] for rank in range(len(self.processes))]

    @contextlib.contextmanager
    def allowed_to_fail(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.failure = str(failure)
            self.stop()

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def take_turns(contenders: list[Contender], rounds: int, steps: int) -> None:
    """A first round warms up, and is not timed."""
    for number in range(rounds + 1):
        for contender in [each for each in contenders if not each.failure]:
            with contender.allowed_to_fail():
                seconds, losses = zip(*contender.ask("train", steps)[0])
                contender.seconds += seconds if number else ()
                contender.losses += losses


@contextlib.contextmanager
def cache_folder(given: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        yield given.resolve() if given else Path(temporary)
