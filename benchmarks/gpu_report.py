"""Run the CUDA tests and measure the cost of partitioning on this machine's GPUs. `scripts/gpu` starts it.

The tests and all compiles run side by side. Each measurement then has the machine to itself, while the jobs that
still compile are paused. The report is written anew after every result, so a run that is cut short still counts.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
MODELS, RANKS, GOAL = ("convnext", "resnet", "unet3d"), (4, 8), 0.9
TEST_FILES = tuple(f"tests/cuda/test_{name}.py" for name in ("one_gpu", "gpu_ranks", "far_reaching", "drawn_programs"))
TESTS_SHARE = 0.7  # of the time; tests that run longer would leave none for measuring
MEASURING_SECONDS = 60


@dataclass
class Job:
    command: list[str]
    log: Path
    process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self.log.open("w") as sink:
            streams = {"stdin": subprocess.PIPE, "stdout": sink, "stderr": sink}
            self.process = subprocess.Popen(
                [sys.executable, *self.command], cwd=ROOT, start_new_session=True, **streams
            )

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines() if self.process else []

    @property
    def is_ready(self) -> bool:
        return self.is_running and "ready" in self.lines

    @property
    def figures(self) -> dict:
        return next((json.loads(line) for line in self.lines if line.startswith('{"ms"')), {})

    @property
    def state(self) -> str:
        if self.process and (self.process.poll() or 0) > 0:
            return f"failed, see {self.log.name}"
        return "not finished" if self.process else "not started"

    def signal(self, number: int) -> None:
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)


def measure_alone(job: Job, others: list[Job], seconds: float) -> None:
    assert job.process is not None
    for other in others:
        other.signal(signal.SIGSTOP)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.process.communicate(b"\n", seconds)
    job.signal(signal.SIGKILL)
    job.process.wait()
    for other in others:
        other.signal(signal.SIGCONT)


def table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def cells(figures: dict, state: str) -> list[str]:
    peak = f"{figures['peak'] / 2**30:.2f}" if figures.get("peak") else ""
    return [f"{figures['ms']:.1f}" if figures else state, peak]


def test_rows(tests: list[Job]) -> list[list[str]]:
    rows = []
    for name, job in zip(TEST_FILES, tests):
        outcomes = [found.groups() for line in job.lines if (found := re.match(r"\S+::(\S+) ([A-Z]+)\b", line))]
        counts = [str(sum(outcome == wanted for _, outcome in outcomes)) for wanted in ("PASSED", "SKIPPED")]
        failed = ", ".join(test for test, outcome in outcomes if outcome in ("FAILED", "ERROR"))
        ended = "finished" if job.process and job.process.poll() == 0 else job.state
        rows.append([name, *counts, failed or "none", ended])
    return rows


def render(hardware: str, tests: list[Job], jobs: dict[tuple[str, int], Job], seconds: float) -> str:
    costs = []
    for model in MODELS:
        plain = jobs[model, 0].figures
        for ranks in (0, *RANKS):
            own = (job := jobs[model, ranks]).figures
            share = f"{plain['ms'] / own['ms']:.2f}" if ranks and plain and own else ""
            program = f"one rank of {ranks}" if ranks else "plain Inductor"
            costs.append([model, own.get("shape", ""), program, *cells(own, job.state), share])
    full, predicted = jobs["full", 4], jobs["prediction", 4]
    rows = [
        ["forward and backward", "this machine", *cells(full.figures, full.state)],
        ["the same, predicted by the plan", "an A100's data sheet", *cells(predicted.figures, predicted.state)],
        ["with Adam", "this machine", *cells(full.figures.get("with_adam", {}), full.state)],
        ["DTensor as published, 7x3x512x1024, with Adam and its messages", "4 A100s", "585", "14.75"],
    ]
    sections = [
        f"# GPU report\n\n{hardware}. Python {platform.python_version()}, torch {torch.__version__}. {seconds:.0f} s.",
        "## Tests\n\n" + table(["file", "passed", "skipped", "failed", "state"], test_rows(tests)),
        f"## The cost of partitioning\n\nForward and backward in bfloat16, with no messages or meetings. Goal: {GOAL}.",
        table(["model", "slab", "program", "ms", "peak GiB", "speed beside plain Inductor"], costs),
        f"## ConvNeXt, one rank of 4\n\nFloat32, with messages dropped. Slab: {full.figures.get('shape', 'unknown')}.",
        table(["step", "hardware", "ms", "peak GiB"], rows),
    ]
    return "\n\n".join(sections) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for report.md and the logs")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this long")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to rehearse")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    args = parser.parse_args()
    if not (args.cpu or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU. To rehearse without one, pass --cpu --small.")
    return args


def main() -> None:
    args, start = parse_arguments(), time.monotonic()
    out, limit = args.out.resolve(), args.minutes * 60
    out.mkdir(parents=True, exist_ok=True)
    hardware = "A CPU" if args.cpu else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
    hardware += ", at small sizes" * args.small
    pytest = ["-u", "-m", "pytest", "-v", "--noconftest", "-p", "no:cacheprovider", "--tb=short"]
    tests = [Job([*pytest, file], out / f"{Path(file).stem}.log") for file in TEST_FILES if not args.no_tests]
    flags = ["--device", "cpu" if args.cpu else "cuda:0", *["--small"] * args.small]
    # The longest compile comes first.
    names = [("full", 4), *((model, ranks) for model in MODELS for ranks in (0, *RANKS)), ("prediction", 4)]
    jobs = {(m, n): Job(["benchmarks/one_rank.py", m, str(n), *flags], out / f"{m}_{n}.log") for m, n in names}
    everything, slots = [*tests, *jobs.values()], max(len(os.sched_getaffinity(0)), 2)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        while (elapsed := time.monotonic() - start) < limit:
            waiting = [job for job in everything if not job.process]
            busy = [job for job in everything if job.is_running and not job.is_ready]
            for job in waiting[: max(slots - len(busy), 0)]:
                job.start()
            for job in tests if elapsed > TESTS_SHARE * limit else ():
                job.signal(signal.SIGKILL)
            ready = [job for job in jobs.values() if job.is_ready]
            if ready and not any(job.is_running for job in tests):
                others = [job for job in everything if job is not ready[0]]
                measure_alone(ready[0], others, min(MEASURING_SECONDS, limit - elapsed))
            (out / "report.md").write_text(render(hardware, tests, jobs, elapsed))
            if not waiting and not any(job.is_running for job in everything):
                break
            time.sleep(0.5)
    finally:
        for job in everything:
            job.signal(signal.SIGKILL)
        (out / "report.md").write_text(report := render(hardware, tests, jobs, time.monotonic() - start))
        print(report)
    passed = all(job.process and job.process.poll() == 0 for job in tests)
    sys.exit(not (passed and all(job.figures for job in jobs.values())))


if __name__ == "__main__":
    main()
