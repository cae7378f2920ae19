"""`scripts/gpu`, rehearsed without a GPU."""

import os
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
from gpu_jobs import signal_all

pytestmark = [pytest.mark.slow, pytest.mark.ranks]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_a_run_that_is_killed_leaves_its_figures_and_no_process(tmp_path):
    out, script = tmp_path / "out", Path(__file__).parents[1] / "scripts" / "gpu"
    jobs, report = tmp_path / "spmd-gpu-", out / "report.md"
    environment = os.environ | {"PYTHON": sys.executable, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([script, "--cpu", "--small", "--out", out], env=environment) as run:
        try:
            wait_until(lambda: report.exists() and "| halo |" in report.read_text())
            assert signal_all(jobs, 0)
        finally:
            run.send_signal(signal.SIGKILL)
    wait_until(lambda: not list(tmp_path.glob("spmd-gpu-*")))
    assert not signal_all(jobs, 0)
    assert {file.name for file in out.glob("[!.]*")} == {"report.md", "logs.tar.gz"}
    with tarfile.open(out / "logs.tar.gz") as archive:
        assert "logs/messages.log" in archive.getnames()
