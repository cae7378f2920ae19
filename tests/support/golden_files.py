"""Compare lines of text with a file in `tests/passes/golden/`. SPMD_UPDATE_GOLDEN=1 rewrites the file."""

import os
from pathlib import Path


def assert_golden(name, lines):
    file, text = Path(__file__).parents[1] / "passes" / "golden" / f"{name}.txt", "\n".join(lines) + "\n"
    if os.environ.get("SPMD_UPDATE_GOLDEN"):
        file.write_text(text)
    assert text == file.read_text()
