"""`spmd-dump-graph`."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import sympy
import torch

from spmd_compiler import explain
from spmd_compiler.cli.command import main
from spmd_compiler.plans.report import render_json

NET = """
import torch
from sibling import KERNEL

print("chatter")


class Net(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, width, KERNEL, padding=1)

    def forward(self, x):
        return self.conv(x.sin())


if __name__ == "__main__":
    raise SystemExit("the main guard ran")
"""
VALUES = "model = Net()\nexample_inputs = (torch.randn(2, 3, 8, 12),)"


@pytest.fixture
def dump(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sibling.py").write_text("KERNEL = 3")

    def run(extra, *arguments):
        (tmp_path / "model.py").write_text(NET + extra)
        return main([str(tmp_path / "model.py"), *arguments]), *capfd.readouterr()

    return run


def test_the_table(dump):
    status, out, _ = dump(VALUES, "--ranks", "3", "--shard=-1")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["conv", "convolution", "aten.convolution", "2x4x8x12", "Shard(3)"] in rows
    assert ["forward", "halo", "halo", "0", f"{2 * 2 * 3 * 8 * 4}"] in rows
    summary = out.partition("\n\n")[0]
    assert len(summary.splitlines()) < 20
    for text in ("3 ranks", "dim 3 in 3", "on one device", "1 halo", "load balance", "hits", "fallbacks: 0"):
        assert text in " ".join(summary.split())


def as_json(dump, *arguments, extra=VALUES):
    status, out, err = dump(extra, *arguments, "--format", "json")
    assert status == 0, err
    return json.loads(out)


def test_explain_returns_the_same_plan(dump):
    plan = as_json(dump, "--ranks", "4")
    model = [module for name, module in sys.modules.items() if name.startswith("_spmd_model_file")][-1].Net()
    assert plan == json.loads(render_json(explain(model, torch.randn(2, 3, 8, 12), mesh=4)))


def test_filter_passes_and_ranks(dump):
    def nodes(*arguments):
        return as_json(dump, "--ranks", "2", "--shard=-1", *arguments)["nodes"]

    assert {node["op"] for node in nodes("--filter", "SIN")} == {"aten.sin"}
    assert not any(node["placements"] for node in nodes("--after", "canonicalize"))
    assert [bool(nodes("--after", name, "--filter", "halo_ex")) for name in ("propagate", "insert_collectives")] == [
        0,
        1,
    ]
    assert [2, 3, 8, 6] in [node["shape"] for node in nodes("--rank", "1", "--filter", "sin")]
    assert nodes("--after", "lower_collectives", "--filter", "all_to_all_single")


def test_halos_in_closed_form(dump):
    extra = "model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Conv2d(3, 4, 7, stride=2, padding=3))"
    arguments = "--input", "1x3x64x96", "--mesh", "2x3", "--shard=2,3"
    plan = as_json(dump, *arguments, extra=extra)
    assert {(halo["reads"], halo["rows"]) for halo in plan["halos"]} == {("[2*a - 3, 2*b + 2)", "3 + 2")}
    across = next(halo for halo in plan["halos"] if halo["dim"] == 3)
    assert across["received"] == [2, 5, 3]
    assert sympy.sympify(across["bytes"]).subs("P0", 2) == 5 * 3 * 32 * 4
    assert "[2*a - 3, 2*b + 2)" in dump(extra, *arguments, "--halos")[1]


def test_the_page_is_self_contained_and_keeps_text_as_text(dump):
    extra = "model = torch.nn.Sequential()\nmodel.add_module('<script>x</script>', Net())"
    arguments = "--input", "1x3x32x32", "--mesh", "2x2", "--model", "model if '<img src=x>' else 0"
    status, page, _ = dump(extra, *arguments, "--format", "html")
    tags = Counter(re.findall(r"<(\w+)", page))
    assert status == 0 and page.startswith("<!doctype html>")
    assert tags["figure"] == 1 and tags["svg"] == 6
    assert not {"script", "img", "link"} & set(tags) and "http" not in page
    assert "&lt;img src=x&gt;" in page


def test_fit_finds_the_fewest_ranks(dump):
    common = "--input", "1x3x4096x4096", "--dtensors", "--machine", "a100"
    peaks = {n: as_json(dump, *common, "--ranks", str(n))["peak_bytes_per_rank"] for n in (5, 6, 7)}
    assert as_json(dump, *common, "--fit", str(peaks[7]), "--optimizer", "none")["fit"]["ranks"] == 7
    assert as_json(dump, *common, "--fit", str(peaks[7]))["fit"]["ranks"] > 7
    assert as_json(dump, *common, "--fit", "40GiB")["mesh"] == [1]
    assert min(peaks[5], peaks[6]) > peaks[7]
    assert as_json(dump, *common, "--fit", "40GiB", "--memory-budget", str(peaks[7] // 4))["fit"]["ranks"] > 16


def test_fit_tries_a_slower_mesh_before_more_ranks(dump):
    extra = "model = torch.nn.Sequential(Net(), torch.nn.Conv2d(4, 4, 3), torch.nn.Conv2d(4, 4, 3))"
    common = "--input", "3x3x64x256", "--dtensors", "--machine", "cpu,latency=1", "--optimizer", "none"
    fastest, lean = (as_json(dump, *common, *each, extra=extra) for each in (["--ranks=2"], ["--shard=3"]))
    assert fastest["shard"] == [0] and lean["peak_bytes_per_rank"] < fastest["peak_bytes_per_rank"]
    plan = as_json(dump, *common, "--fit", str(lean["peak_bytes_per_rank"]), extra=extra)
    assert (plan["mesh"], plan["shard"]) == ([2], [3]) and "shard=(3,)" in plan["fit"]["advice"][0]


WIDE = "model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024, bias=False) for _ in range(6)])"


def test_the_optimizers_update_can_set_the_peak(dump):
    weights = 6 * 4 << 20

    def peak(*flags):
        return as_json(dump, "--input=2x1024", "--ranks=1", *flags, extra=WIDE)["peak_bytes_per_rank"] / weights

    assert peak() == pytest.approx(2, abs=0.01) and peak("--no-grad") == pytest.approx(1, abs=0.01)
    assert peak("--optimizer=momentum", "--machine=h200") == pytest.approx(3, abs=0.01)
    assert peak("--optimizer=adam", "--machine=h200") == pytest.approx(5, abs=0.01)
    assert peak("--optimizer=adam") == pytest.approx(4.5, abs=0.01)


def test_fit_says_when_sharded_weights_would_fit(dump):
    status, _, err = dump(WIDE, "--input=64x1024", "--fit=100MiB")
    assert status == 1 and re.search(r"No mesh fits.* With --weights sharded, 2 ranks fit.*Adam", err)
    assert as_json(dump, "--input=64x1024", "--fit=100MiB", "--weights=sharded", extra=WIDE)["fit"]["ranks"] == 2


PRINTING = """
class Printing(Net):
    def forward(self, x):
        y = super().forward(x)
        print("chatter")
        return y.tanh().square()


model = Printing()
"""


def test_fit_names_what_it_has_assumed(dump):
    plan = as_json(dump, "--fit", "40GiB")
    machine, optimizer = plan["fit"]["assumed"]
    assert "--machine" in machine and "--optimizer" in optimizer
    assert plan["machine"]["name"] == "a100" and plan["optimizer_bytes"] == 2 * plan["trained_bytes"] > 0
    told = "--machine", "h100", "--optimizer", "none", "--weights", "Sharded"
    assert as_json(dump, "--fit", "40GiB", *told)["fit"]["assumed"] == []


@pytest.mark.parametrize(
    "extra",
    [
        "model = Net().requires_grad_(False)",
        "model = Net().eval()",
        PRINTING + "Printing.forward = torch.no_grad()(Printing.forward)",
    ],
)
def test_fit_counts_no_optimizer_without_training(dump, extra):
    assert as_json(dump, "--fit=1GiB", "--input=1x3x8x8", extra=extra)["fit"]["optimizer"] == "none"


def test_fit_keeps_a_budget_across_breaks(dump):
    common = "--input", "1x3x512x512", "--dtensors", "--machine", "cpu"
    budget = as_json(dump, *common, "--ranks", "3", extra=PRINTING)["peak_bytes_per_rank"]
    plan = as_json(dump, *common, "--fit", "40GiB", "--memory-budget", str(budget), extra=PRINTING)
    assert plan["breaks"] and plan["fit"]["ranks"] == 3
    status, _, err = dump(PRINTING, *common, "--ranks", "2", "--memory-budget", str(budget))
    assert status == 1 and "memory_budget is" in err


def test_check_passes_and_fails(dump, monkeypatch):
    assert max(as_json(dump, "--check", "--shard=-1")["check"]["errors"].values()) < 1e-5
    monkeypatch.setattr("spmd_compiler.local.rows.take_shard", lambda x, shard, rank: x.narrow(3, 0, 6))
    status, _, err = dump(VALUES, "--check", "--shard=-1")
    assert status == 1 and "--check failed" in err


def test_check_with_a_first_layer_that_works_in_place(dump):
    extra = "model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), Net())"
    plan = as_json(dump, "--input", "(1, 3, 8, 12):FP32", "--check", "--shard", "-1,", extra=extra)
    assert "input[0].grad" in plan["check"]["errors"]


GPU = """
import os

os.system("echo chatter")
torch.cuda.set_device(0)
with torch.device("cuda"):
    MASK = torch.ones(SIZE, SIZE)
rates = [rate.item() for rate in torch.linspace(0, 1, 3)]


class OnGpu(Net):
    def forward(self, x):
        return self.conv(x.cuda() * MASK) + torch.ones(1, device="cuda") + x.to("cuda:0").sum()


model = torch.compile(OnGpu(WIDTH).cuda().to("cuda"))
example_inputs = torch.randn(1, 3, SIZE, SIZE, device="cuda").cpu().cuda() * torch.linspace(0, 1, SIZE)
"""


def test_a_file_for_a_gpu_needs_neither_one_nor_its_memory(dump):
    plan = as_json(dump, extra="WIDTH, SIZE = 1 << 36, 1 << 9" + GPU)
    assert plan["trained_bytes"] > 1 << 42
    assert as_json(dump, "--check", extra="WIDTH, SIZE = 4, 8" + GPU)["check"]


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
        ("def model(x, y): pass\nexample_inputs = dict(x=1, z=2)", [], r"keywords x, z, but the model takes \(x, y\)"),
        ("", ["--model", "torch.nn.Linear"], r"Linear\(in_features.* needs arguments"),
        (VALUES, ["--machine", "a100-64gb"], "There is no machine 'a100-64gb'.*a100-40gb"),
        ("", ["--input", "2by3"], "Cannot read the input"),
        ("", ["--input", "2x5x8x8"], "The model fails on these inputs: .*channel"),
        (VALUES, ["--model", "Nett()"], "Building the model Nett"),
        (VALUES, ["--ranks", "3", "--mesh", "2x2"], "Give only one"),
        (VALUES, ["--mesh", "1000x1000"], "At most 16,384"),
        ("def model(x, y):\n    return x + y", ["--input", "4"], "The model raises TypeError"),
        ("def model(x):\n    assert len(x) == 3, 'three rows'", ["--input", "4"], "raises .*model.py.*three rows"),
        (VALUES, ["--ranks", "0"], "1 or more"),
        (VALUES, ["--rank", "2"], "There is no rank 2"),
        (VALUES, ["--machine", "cpu,latency=soon"], "latency='soon' must be"),
        (VALUES, ["--fit", "lots"], "such as '40GiB'"),
        (VALUES, ["--fit", "1KiB"], "No mesh fits 1 KiB.*--dtensors"),
        ("", ["--input", "1x3x99999x99999", "--check"], "Pass a smaller --input"),
    ],
)
def test_mistakes_get_one_line(dump, extra, arguments, message):
    status, out, err = dump(extra, *arguments)
    lines = [line for line in err.splitlines() if line != "chatter"]
    assert (status, out, len(lines)) == (1, "", 1)
    assert re.search(message, lines[0])


BLOCKS = "import torch\nSCALE = torch.ones(80, 80)\ndef block():\n    return torch.nn.Conv2d(3, 5, 3)\n"


@pytest.fixture
def project(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(files, source, *flags, folder="."):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.chdir(tmp_path / folder)
        status, (out, err) = main([source, "--input=1x3x80x80", "--format=json", *flags]), capfd.readouterr()
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize(
    ("imports", "others", "source", "folder"),
    [
        ("from .blocks import block", ["a/nets/__init__.py"], "a/nets/unet.py", "."),
        ("from ..nets.blocks import block", [], "unet.py", "a/nets"),
        ("from nets.blocks import block", [], "../a/nets/unet.py", "a"),
        ("from a.nets import blocks\nblock = blocks.block", ["a/__init__.py"], "nets/unet.py", "a"),
        ("from blocks import block", ["a/nets/__init__.py"], "a/nets/unet.py", "."),
        ("from .blocks import block", ["a/nets/nets.py"], "nets.unet", "a"),
    ],
)
def test_a_file_in_a_package(project, imports, others, source, folder):
    files = {"a/nets/blocks.py": BLOCKS, "a/nets/unet.py": f"{imports}\nmodel = block()"} | dict.fromkeys(others, "")
    assert project(files, source, folder=folder)["trained_bytes"] == 4 * (5 * 27 + 5)


@pytest.mark.parametrize("name", ["types", "my-nets.v2"])
def test_a_package_whose_folder_cannot_be_imported_by_its_name(project, name):
    files = {"__init__.py": "from .blocks import block", "blocks.py": BLOCKS, "net.py": "from . import block"}
    assert project({f"a/{name}/{file}": text for file, text in files.items()}, f"a/{name}/net.py:block")[
        "trained_bytes"
    ]


def test_a_script_finds_its_projects_sources_and_check_imports_them_anew(project):
    net = "from lib.blocks import SCALE\ndef scaled(x):\n    return x * SCALE"
    script = "from lib.net import scaled\ndef build(power=2):\n    return lambda x: scaled(x) ** power"
    files = {"p/pyproject.toml": "", "p/src/lib/blocks.py": BLOCKS, "p/src/lib/net.py": net, "p/tools/run.py": script}
    assert project(files, "p/tools/run.py:build", "--check")["check"]["errors"]


@pytest.mark.parametrize(("name", "width"), [("Net", 4), ("Net(3)", 3), (":Net(**{'width': 7})", 7)])
def test_the_model_is_named_after_the_file(project, name, width):
    plan = project({"sibling.py": "KERNEL = 3", "net.py": NET + "model = None"}, f"net.py:{name}")
    assert plan["trained_bytes"] == 4 * 28 * width


@pytest.mark.parametrize(
    ("parameters", "body", "inputs"),
    [
        ("x, y", "x @ y", "dict(y=Y, x=X)"),
        ("x, scale=1, y=None", "x @ y", "(X,), dict(y=Y)"),
        ("x, *, y", "x @ y", "X, dict(y=Y)"),
        ("x, **given", "x @ given['y']", "dict(x=X, y=Y)"),
        ("batch, **unused", "batch['x'] @ batch['y']", "dict(x=X, y=Y)"),
        ("x, more=None, **unused", "x @ more['y']", "X, dict(y=Y)"),
    ],
)
def test_example_inputs_with_keywords(dump, parameters, body, inputs):
    extra = (
        "X, Y, linear = torch.randn(64, 128), torch.randn(128, 4), torch.nn.Linear(4, 2048)\n"
        f"def model({parameters}):\n    return linear({body})\nexample_inputs = {inputs}"
    )
    plan = as_json(dump, *["--check"] * ("*," in parameters), extra=extra)
    assert (plan["input_shape"], plan["trained_bytes"]) == ([64, 128], 4 * 5 * 2048)


def test_the_command_ignores_a_users_own_passes_module(tmp_path):
    (tmp_path / "passes.py").write_text("MINE = 3")
    (tmp_path / "model.py").write_text("import torch\nfrom passes import MINE\nmodel = torch.nn.Conv1d(MINE, 1, 1)")
    command = [Path(sys.executable).with_name("spmd-dump-graph"), "model.py", "--input", "1x3x8"]
    assert (
        "Shard(2)"
        in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True).stdout
    )
