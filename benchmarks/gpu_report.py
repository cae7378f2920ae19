"""Run the CUDA tests and measure the cost of partitioning on this machine's GPUs. `scripts/gpu` starts it.

The measurements come first. They compile side by side, and each then has the machine to itself. Those that are not
ready in their share of the time go on compiling beside the tests, and follow them. The report and the archive of logs
are written anew after every result, so a run that is cut short still counts.
"""

import argparse
import fcntl
import os
import platform
import signal
import sys
import tarfile
import time
from pathlib import Path

import torch
from gpu_jobs import ROOT, Job, job_folder
from gpu_tables import MODELS, PROGRAMS, job_name, render

TESTS_START, TESTS_END = 0.35, 0.9  # at the latest, as shares of the time
MEASURING_SECONDS = 60
# A name, a file, pytest's -k, and the processes. The longest come first.
TESTS = [
    ("far reaching", "far_reaching", "", 3),
    ("NCCL alone", "gpu_ranks", "with_nccl_alone", 3),
    ("other groups", "gpu_ranks", "not with_nccl_alone and not on_four_ranks", 3),
    ("drawn programs", "drawn_programs", "", 2),
    ("example on 4 ranks", "example", "4-", 4),
    ("example on 2 ranks", "example", "not 4-", 2),
    ("one process", "one_gpu", "", 1),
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
    pytest = ["-u", "-m", "pytest", "-v", "--noconftest", "-p", "no:cacheprovider", "--tb=short"]
    return {
        name: Job(
            [*pytest, f"tests/cuda/test_{file}.py", "-k", chosen], folder / f"{name.replace(' ', '_')}.log", cores
        )
        for name, file, chosen, cores in TESTS
    }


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


def start_some(jobs: list[Job], everything: list[Job]) -> None:
    """As many as there are idle cores for."""
    cores = max(len(os.sched_getaffinity(0)), 2)
    for job in [job for job in jobs if not job.process]:
        if sum(each.cores for each in everything if each.is_running and not each.is_ready) < cores:
            job.start()


def measure_one(jobs: list[Job], seconds: float) -> None:
    """Only while no job is warming up, since pausing one does not stop the kernels that it has launched."""
    if ready := next((job for job in jobs if job.is_ready), None):
        with (ROOT / "benchmarks" / "one_rank.py").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            ready.measure_alone(seconds)


def is_open(job: Job) -> bool:
    return not job.process or job.is_running


def save(out: Path, report: str, folder: Path) -> None:
    """Each file is whole at any moment."""
    draft = out / ".draft"
    with tarfile.open(draft, "w:gz") as archive:
        for log in sorted(folder.glob("*.log")):
            archive.add(log, f"logs/{log.name}")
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
        limit, saved = args.minutes * 60, None

        def report() -> str:
            return render(f"{hardware}. {time.time() - args.started:.0f} s.", named_tests, named_jobs)

        try:
            while (elapsed := time.time() - args.started) < limit and any(map(is_open, tests + jobs)):
                is_late = any(map(is_open, jobs)) and elapsed > TESTS_END * limit
                awaited = [job for job in jobs if job is not named_jobs[job_name("full", 4)]]  # it compiles longest
                is_testing = not is_late and (elapsed > TESTS_START * limit or not any(map(is_open, awaited)))
                start_some(tests + jobs if is_testing else jobs, tests + jobs)
                for job in [job for job in tests if is_late and job.is_running]:
                    job.kill()
                if not any(job.is_running for job in tests):
                    measure_one(jobs, min(MEASURING_SECONDS, limit - elapsed))
                if saved != (saved := render("", named_tests, named_jobs)):
                    save(args.out, report(), folder)
                time.sleep(0.2)
        finally:
            for job in tests + jobs:
                job.kill()
            save(args.out, report(), folder)
            print(report())
        sys.exit(not (all(job.has_passed for job in tests) and all(job.figures for job in jobs)))


if __name__ == "__main__":
    main()
