"""The docs match the code."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import spmd_compiler
from spmd_compiler import testing

ROOT = Path(__file__).parents[1]


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


# A block that starts with an import is a whole program. One that compiles runs on two ranks.
EXAMPLES = [
    pytest.param(
        block, id=f"{page.stem}-{number}", marks=[pytest.mark.slow, pytest.mark.ranks] * (".compile(" in block)
    )
    for page in PAGES
    for number, block in enumerate(blocks(page))
    if block.startswith("import ")
]


def run(script, folder, *launcher):
    (folder / "example.py").write_text(script)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT / "tests" / "support")}
    command = [sys.executable, *launcher, "example.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
    run(example, tmp_path, *torchrun * (".compile(" in example))


def test_the_walk_through_of_a_new_rule(tmp_path):
    rule, test = blocks(ROOT / "CONTRIBUTING.md")[:2]
    source = "from spmd_compiler.rules.builtin.convolution import *\n"
    tests = f"globals().update(__import__('runpy').run_path({str(ROOT / 'tests/rules/test_rules.py')!r}))\n"
    run(source + rule + tests + test + re.search(r"def (\w+)", test)[1] + "()", tmp_path)


def test_every_listed_op_has_a_rule():
    script = runpy.run_path(str(ROOT / "scripts" / "list_ops.py"))
    listed = set(re.findall(r"`(\w+)`", script["PAGE"].read_text().partition(script["MARKER"])[2]))
    assert "convolution_backward" in listed
    assert listed <= {name for names in script["kinds"]().values() for name in names}, "run scripts/list_ops.py"


def test_every_public_name_is_listed():
    listed = re.findall(r"\w+", (ROOT / "docs" / "usage.md").read_text().partition("## Public API")[2])
    assert {*spmd_compiler.__all__, *spmd_compiler.comm.__all__, *testing.__all__} <= set(listed)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            text = (page.parent / (path or page.name)).read_text(errors="ignore")
            headings = re.findall("^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page, anchor)
