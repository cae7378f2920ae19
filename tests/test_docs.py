"""The docs match the code: examples run, and quoted messages, listed names and links exist."""

import ast
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import spmd_compiler
from spmd_compiler import package, testing
from spmd_compiler.planner.pipeline import PASSES
from spmd_compiler.planner.rank_pipeline import RANK_PASSES

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"


def section(page, heading):
    """Return the text under a heading of the second level, with its subsections."""
    return (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def examples():
    """Yield each block that starts with an import, and so is a complete program. One that compiles needs ranks."""
    for page in PAGES:
        for number, block in enumerate(python_blocks(page.read_text())):
            if block.startswith("import "):
                launcher = TORCHRUN if ".compile(" in block else ()
                marks = [pytest.mark.slow, pytest.mark.ranks] if launcher else []
                yield pytest.param(block, launcher, id=f"{page.stem}-{number}", marks=marks)


def run(script, folder, *launcher):
    (folder / "example.py").write_text(script)
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support")])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, *launcher, "example.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def strings_in(node):
    """Yield the string literals under `node`, without docstrings. An f-string's fields become "..."."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "..." for part in node.values)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


@pytest.mark.parametrize(("example", "launcher"), list(examples()))
def test_an_example_runs(example, launcher, tmp_path):
    run(example, tmp_path, *launcher)


def test_the_walk_through_of_a_new_rule(tmp_path):
    rule, test = python_blocks(section("internals.md", "Adding a rule"))
    source = "from spmd_compiler.rules.builtin.convolution import *\n"
    tests = f"globals().update(__import__('runpy').run_path({str(ROOT / 'tests/rules/test_rules.py')!r}))\n"
    run(source + rule + tests + test + re.search(r"def (\w+)", test)[1] + "()", tmp_path)


def test_the_walk_through_of_a_replicated_tensor(tmp_path):
    text = section("internals.md", "Why is this tensor replicated?")
    (tmp_path / "model.py").write_text(python_blocks(text)[0])
    arguments = re.search(r"`spmd-dump-graph (model.py.*?)`", text)[1].split()
    printed = " ".join(run(f"from spmd_compiler.cli import main\nmain({arguments})", tmp_path).split())
    for row in re.search(r"```text\n(.*?)```", text, re.DOTALL)[1].splitlines():
        assert " ".join(row.split()) in printed


def test_every_quoted_message_is_in_the_source():
    first_cells = re.findall(r"^\| (`.*?`) \|", section("troubleshooting.md", "Messages"), re.MULTILINE)
    quotes = re.findall("`(.*?)`", " ".join(first_cells))
    source = "\n".join(text for file in package.source_files() for text in strings_in(ast.parse(file.read_text())))
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in source] == []


def test_every_listed_op_has_a_rule():
    script = runpy.run_path(str(ROOT / "scripts" / "list_ops.py"))
    listed = set(re.findall(r"`(\w+)`", script["PAGE"].read_text().partition(script["MARKER"])[2]))
    assert "convolution_backward" in listed
    assert listed <= {name for names in script["kinds"]().values() for name in names}, "run scripts/list_ops.py"


def test_every_public_name_is_listed():
    listed = re.findall(r"\w+", section("api.md", "Public names") + section("api.md", "`comm`"))
    assert {*spmd_compiler.__all__, *spmd_compiler.comm.__all__, *testing.__all__} <= set(listed)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in DOCS.glob("*.md"))


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            text = (page.parent / (path or page.name)).read_text(errors="ignore")
            headings = re.findall("^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page, anchor)


def test_files_that_the_docs_name_exist():
    named = {path for page in PAGES for path in re.findall(r"\w+(?:/\w+)+\.py\b", page.read_text())}
    assert named
    assert [path for path in named if not ((ROOT / path).exists() or (package.ROOT / path).exists())] == []


def test_every_pass_is_described_in_order():
    listed = re.findall(r"^\| `(\w+)` \|", section("internals.md", "The pipeline"), re.MULTILINE)
    assert listed == [*PASSES, *RANK_PASSES]


def test_pages_that_the_source_names_exist():
    named = {page for file in package.source_files() for page in re.findall(r"docs/([\w-]+\.md)", file.read_text())}
    assert named and named <= {page.name for page in DOCS.glob("*.md")}
