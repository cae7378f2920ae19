"""Run the CUDA tests and measure the cost of partitioning on this machine's GPUs. `scripts/gpu` starts it.

The measurements come first. They compile side by side, and each then has the machine to itself. The report and the
archive of logs are written anew after every result, so a run that is cut short still counts.
"""

import argparse
import os
import platform
import signal
import sys
import tarfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from gpu_jobs import Job, job_folder, stop
from gpu_tables import MODELS, PROGRAMS, job_name, render

FIGURES_SHARE = 0.55  # of the time, at most
MEASURING_SECONDS = 25
# A name, a file, pytest's -k, and the processes. The longest come first.
TESTS = [
    ("far reaching", "far_reaching", "", 3),
    ("NCCL alone", "gpu_ranks", "with_nccl_alone", 3),
    ("other groups", "gpu_ranks", "not with_nccl_alone and not on_four_ranks", 3),
    ("drawn programs", "drawn_programs", "", 2),
    ("example on 4 ranks", "example", "4-", 4),
    ("example on 2 ranks", "example", "not 4-", 2),
    ("one process", "one_gpu", "", 1),
    ("half-precision sums", "half_sums", "", 1),
    ("NaN and inf", "non_finite", "", 1),
    ("exits", "exit", "", 1),
    ("four ranks", "gpu_ranks", "on_four_ranks", 4),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for report.md and logs.tar.gz")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this long")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to rehearse")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    parser.add_argument("--no-figures", action="store_true", help="only test")
    parser.add_argument("--started", type=float, default=time.time(), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (args.cpu or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU. To rehearse without one, pass --cpu --small.")
    return args


def test_jobs(folder: Path) -> dict[str, Job]:
    pytest = ["-u", "-m", "pytest", "-v", "--noconftest", "-p", "no:cacheprovider", "--tb=short", "--durations=5"]
    jobs = {}
    for name, file, chosen, cores in TESTS:
        stem = folder / name.replace(" ", "_")
        command = [*pytest, f"--basetemp={stem}", f"tests/cuda/test_{file}.py", "-k", chosen]
        jobs[name] = Job(command, stem.with_suffix(".log"), cores)
    return jobs


def measuring_jobs(folder: Path, args: argparse.Namespace) -> dict[str, Job]:
    """The longest compile comes first, and then the figures that count most."""
    device = ["--device", "cpu" if args.cpu else "cuda:0"]
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "4", "benchmarks/messages.py", *device]
    steps = [
        ("full", 4, "default"),
        *((model, *each) for each in PROGRAMS for model in MODELS),
        ("prediction", 4, "default"),
    ]
    flags = [*device, *["--small"] * args.small]
    commands = {job_name(*each): ["benchmarks/one_rank.py", *map(str, each), *flags] for each in steps}
    return {name: Job(command, folder / f"{name}.log") for name, command in ({"messages": ranks} | commands).items()}


def run_side_by_side(jobs: list[Job], deadline: float, save_report: Callable[[], None]) -> None:
    """Run as many at a time as there are cores for, and measure each that is ready for it."""
    cores = max(len(os.sched_getaffinity(0)), 2)
    try:
        while time.time() < deadline and any(not job.process or job.is_running for job in jobs):
            for job in [job for job in jobs if not job.process]:
                if sum(each.cores for each in jobs if each.is_running and not each.is_compiled) < cores:
                    job.start()
            if ready := next((job for job in jobs if job.is_ready), None):
                ready.measure_alone(min(MEASURING_SECONDS, deadline - time.time()))
            save_report()
            time.sleep(0.2)
    finally:
        stop(jobs)


def save(out: Path, report: str, folder: Path) -> None:
    """Each file is whole at any moment."""
    draft = out / ".draft"
    with tarfile.open(draft, "w:gz") as archive:
        for pattern in ("*.log", "*/*[0-9]/*.log", "*/*[0-9]/*.json"):  # of the jobs, and of the tests' ranks
            for log in sorted(folder.glob(pattern)):
                archive.add(log, f"logs/{log.relative_to(folder)}")
    draft.replace(out / "logs.tar.gz")
    draft.write_text(report)
    draft.replace(out / "report.md")


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    hardware = "A CPU" if args.cpu else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
    hardware += f"{', at small sizes' * args.small}. Python {platform.python_version()}, torch {torch.__version__}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with job_folder() as folder:
        named_tests, named_jobs = {} if args.no_tests else test_jobs(folder), measuring_jobs(folder, args)
        tests, jobs = list(named_tests.values()), [] if args.no_figures else list(named_jobs.values())
        saved = None

        def report() -> str:
            return render(f"{hardware}. {time.time() - args.started:.0f} s.", named_tests, named_jobs)

        def save_changes() -> None:
            nonlocal saved
            if saved != (saved := render("", named_tests, named_jobs)):
                save(args.out, report(), folder)

        try:
            run_side_by_side(jobs, args.started + args.minutes * 60 * (FIGURES_SHARE if tests else 1), save_changes)
            run_side_by_side(tests, args.started + args.minutes * 60, save_changes)
        finally:
            save(args.out, report(), folder)
            print(report())
        sys.exit(not (all(job.has_passed for job in tests) and all(job.figures for job in jobs)))


if __name__ == "__main__":
    main()
