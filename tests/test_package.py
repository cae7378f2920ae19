"""The package as users install it."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import spmd_compiler
from spmd_compiler import package

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_version_is_that_of_the_installed_package_or_unknown():
    assert spmd_compiler.__version__ == metadata.version("spmd-compiler")
    script = (
        "import torch, importlib.metadata as m\n"
        "version = m.version\n"
        "m.version = lambda name: version('not-installed' if name == 'spmd-compiler' else name)\n"
        "import spmd_compiler\n"
        "print(spmd_compiler.__version__)"
    )
    assert run("-c", script).split() == ["0+unknown"]


def test_the_cache_key_reads_every_source_file():
    files = {*(ROOT / "spmd_compiler").rglob("*.py"), *(ROOT / "passes").rglob("*.py")}
    assert {file.resolve() for file in package.source_files()} == {file.resolve() for file in files}


@pytest.mark.slow
@pytest.mark.ranks
def test_a_wheel_trains_convnext_with_its_kernels(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run("-m", "pip", "install", "--no-deps", "--target", str(site), str(source))
    shutil.move(source / "examples", tmp_path)
    shutil.rmtree(source)
    installed = sorted(file.relative_to(site / "spmd_compiler") for file in (site / "spmd_compiler").rglob("*.py"))
    assert installed == [file.relative_to(package.ROOT) for file in package.source_files()]
    assert (site / "spmd_compiler" / "py.typed").exists() and not (site / "passes").exists()

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}}
    probe = "from spmd_compiler.kernels.cpu import library as l; print(l.__file__, bool(l.load()) == l.is_supported())"
    file, has_kernels = run("-c", probe, **options).split()
    assert Path(file).is_relative_to(site) and has_kernels == "True"
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    lines = run(*torchrun, "examples/train_convnext.py", "--steps", "20", **options).splitlines()
    losses = [float(line.split("loss")[1].split()[0]) for line in lines if " loss " in line]
    assert losses[-1] < 0.9 * losses[0]
