"""The processes of `gpu_report.py`. None outlives it, however it ends.

torchrun gives each rank a session of its own, so a job's processes are found by a variable that they all inherit.
"""

import contextlib
import faulthandler
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
MARK = "SPMD_JOB_LOG"
TURN_SECONDS = 90


def take_the_gpu() -> None:
    """In a job: wait until no other has the GPU, and keep it until this process ends. One that hangs says where."""
    lock = os.open(__file__, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    faulthandler.dump_traceback_later(TURN_SECONDS, exit=True)


def await_measurement() -> None:
    """In a job: return once all others are paused."""
    print("ready", flush=True)
    sys.stdin.readline()


def signal_all(prefix: Path, number: int) -> bool:
    """To the processes of all jobs whose log's path starts so. Whether there was any."""
    found = False
    for file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if os.fsencode(f"{MARK}={prefix}") in file.read_bytes():
                os.kill(int(file.parent.name), number)
                found = True
    return found


def kill_all(prefix: Path) -> None:
    while signal_all(prefix, signal.SIGKILL):  # one may have started another meanwhile
        time.sleep(0.05)


@contextlib.contextmanager
def job_folder() -> Iterator[Path]:
    """For the jobs' logs. A process that sees its input close removes it, and kills what is left of the jobs."""
    folder = Path(tempfile.mkdtemp(prefix="spmd-gpu-"))
    # torch.compile finds the backend by its entry point, which an install would have made.
    (metadata := folder / "spmd_compiler-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: spmd-compiler\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch_dynamo_backends]\nspmd = spmd_compiler.backend:spmd_backend\n")
    with subprocess.Popen([sys.executable, __file__, folder], stdin=subprocess.PIPE, start_new_session=True):
        yield folder


@dataclass
class Job:
    command: list[str]
    log: Path
    cores: int = 1
    process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        paths = [str(ROOT), str(self.log.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": "2", **os.environ, "OMP_NUM_THREADS": "1"}
        environment |= {MARK: str(self.log), "PYTHONPATH": os.pathsep.join(paths), "PYTHONFAULTHANDLER": "1"}
        with self.log.open("w") as sink:
            streams = {"stdin": subprocess.PIPE, "stdout": sink, "stderr": sink}
            self.process = subprocess.Popen([sys.executable, *self.command], cwd=ROOT, env=environment, **streams)

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def has_passed(self) -> bool:
        return self.process is not None and self.process.poll() == 0

    @property
    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines() if self.process else []

    @property
    def is_compiled(self) -> bool:
        return any(line.startswith("compiled after") for line in self.lines)

    @property
    def is_ready(self) -> bool:
        return self.is_running and "ready" in self.lines

    @property
    def figures(self) -> dict:
        return next((json.loads(line) for line in self.lines if line.startswith('{"')), {})

    @property
    def state(self) -> str:
        if self.process and (self.process.poll() or 0) not in (0, -signal.SIGKILL, -signal.SIGABRT):
            return f"failed, see {self.log.name}"
        return "finished" if self.has_passed else "not finished" if self.process else "not started"

    def kill(self) -> None:
        kill_all(self.log)
        if self.process:
            self.process.wait()

    def measure_alone(self, seconds: float) -> None:
        """The other jobs are paused meanwhile."""
        assert self.process is not None
        signal_all(self.log.parent, signal.SIGSTOP)
        signal_all(self.log, signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(b"\n", seconds)
        stop([self])
        signal_all(self.log.parent, signal.SIGCONT)


def stop(jobs: list[Job]) -> None:
    """Kill the jobs. Those that still run first write their processes' stacks to their logs."""
    if [job for job in jobs if job.is_running and signal_all(job.log, signal.SIGABRT)]:
        time.sleep(1)
    for job in jobs:
        job.kill()


if __name__ == "__main__":
    sys.stdin.read()
    kill_all(Path(sys.argv[1]))
    shutil.rmtree(sys.argv[1])
