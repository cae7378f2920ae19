"""What Inductor's caches must know about us. Their own keys hold no rank."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path

from . import passes, torch_private
from .fallbacks import Fallback
from .registry import REGISTRY


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parent
    folders = (package, package / "rules", Path(passes.__file__).parent)
    return digest([file.read_bytes() for folder in folders for file in sorted(folder.glob("*.py"))])


def compiler_digest() -> str:
    """Changes with this package's source and with the rules that users have registered."""
    return digest(_source_digest(), sorted(REGISTRY.user_rules.items()))


# A cache hit skips our passes, so their warnings are kept beside Inductor's entries.


def _fallback_file(key: str) -> Path:
    return torch_private.inductor_cache_dir() / "spmd" / f"{key}.json"


def store_fallbacks(key: str, fallbacks: list[Fallback]) -> None:
    if fallbacks:
        file = _fallback_file(key)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps([dataclasses.asdict(fallback) for fallback in fallbacks]))
        draft.replace(file)


def load_fallbacks(key: str) -> list[Fallback]:
    file = _fallback_file(key)
    return [Fallback(**fields) for fields in json.loads(file.read_text())] if file.exists() else []
