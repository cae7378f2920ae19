"""The docs match the code."""

import re
import runpy
from pathlib import Path

import spmd_compiler
from spmd_compiler import testing

ROOT = Path(__file__).parents[1]


def test_the_list_of_ops_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "list_ops.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/list_ops.py"
    assert "convolution_backward" in script["kinds"]()["convolution"]


def test_every_public_name_is_listed():
    listed = re.findall(r"\w+", (ROOT / "docs" / "usage.md").read_text().partition("## Public API")[2])
    assert {*spmd_compiler.__all__, *spmd_compiler.comm.__all__, *testing.__all__} <= set(listed)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            text = (page.parent / (path or page.name)).read_text(errors="ignore")
            headings = re.findall("^#+ (.*)", text, re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
