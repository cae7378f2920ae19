"""`spmd-dump-graph`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from spmd_compiler.cli import main

NET = """
import torch
from sibling import KERNEL

print("chatter")


class Net(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, width, KERNEL, padding=1)

    def forward(self, x):
        print("chatter")
        return self.conv(x.sin())


if __name__ == "__main__":
    raise SystemExit("the main guard ran")
"""
VALUES = "model = Net()\nexample_inputs = (torch.randn(2, 3, 8, 12),)"


@pytest.fixture
def dump(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sibling.py").write_text("KERNEL = 3")

    def run(extra, *arguments):
        (tmp_path / "model.py").write_text(NET + extra)
        return main([str(tmp_path / "model.py"), *arguments]), *capsys.readouterr()

    return run


def test_the_table(dump):
    status, out, _ = dump(VALUES, "--ranks", "3")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["forward", "convolution", "aten.convolution", "2x4x8x12", "Shard(3)", "conv"] in rows
    assert ["forward", "halo", "halo", "0", f"{2 * 2 * 3 * 8 * 4}"] in rows
    assert "fallbacks: 0" in out and "hits" in out


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("def model():\n    return Net(5)\n\ndef example_inputs():\n    return torch.randn(2, 3, 8, 12)", []),
        ("", ["--model", "Net(width=5)", "--input", "2x3x8x12"]),
        ("model = Net(int(torch.tensor(5))).double()", ["--input", "2,3,8,12:float64"]),
    ],
)
def test_json(dump, extra, arguments):
    status, out, _ = dump(extra, *arguments, "--mesh", "2x2", "--shard=-2,-1", "--format", "json")
    plan = json.loads(out)
    (convolution,) = [node for node in plan["nodes"] if node["op"] == "aten.convolution"]
    assert (status, plan["version"], plan["fallbacks"]) == (0, 1, [])
    assert (convolution["shape"], convolution["placements"]) == ([2, 5, 8, 12], ["Shard(2)", "Shard(3)"])
    assert sorted(each["axes"] for each in plan["collectives"] if each["kind"] == "halo") == [[0], [1]]
    assert plan["cache"]["misses"] > 0 and plan["peak_bytes_per_rank"] > 0


def test_fallbacks_are_listed_and_fail_strict(dump):
    extra = "def model(x):\n    return x.median()"
    status, out, _ = dump(extra, "--input", "4x4")
    assert status == 0 and "aten.median at" in out
    assert dump(extra, "--input", "4x4", "--strict")[0] == 1


@pytest.mark.parametrize(
    ("extra", "arguments", "message"),
    [
        ("import missing_package", [], "No module named 'missing_package'"),
        ("class Other(Net): pass", [], "defines no `model`"),
        ("", [], "defines no `example_inputs`"),
        ("", ["--input", "2by3"], "Cannot read the input"),
        ("", ["--input", "2x5x8x8"], "The model fails on these inputs: .*channel"),
        (VALUES, ["--model", "Nett()"], "Building the model Nett"),
        (VALUES, ["--ranks", "3", "--mesh", "2x2"], "Give only one"),
    ],
)
def test_mistakes_get_one_line(dump, extra, arguments, message):
    status, out, err = dump(extra, *arguments)
    lines = [line for line in err.splitlines() if line != "chatter"]
    assert (status, out, len(lines)) == (1, "", 1)
    assert re.search(message, lines[0])


def test_the_command_ignores_a_users_own_passes_module(tmp_path):
    (tmp_path / "passes.py").write_text("MINE = 3")
    (tmp_path / "model.py").write_text("import torch\nfrom passes import MINE\nmodel = torch.nn.Conv1d(MINE, 1, 1)")
    command = [Path(sys.executable).with_name("spmd-dump-graph"), "model.py", "--input", "1x3x8"]
    assert (
        "Shard(2)"
        in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True).stdout
    )
