"""The location of this package's own files."""

from __future__ import annotations

import os
from pathlib import Path

ROOT = Path(__file__).parent


def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(ROOT)


def source_files() -> list[Path]:
    """List every Python file, in the same order in a checkout, where `passes` is a link, and in an installed wheel."""
    walk = os.walk(ROOT, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py"))
