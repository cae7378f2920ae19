"""Keeps a rank going whose Inductor cache folder cannot be written. Its peers would wait for it.

Importing Dynamo makes that folder, and so does `torch.compile` before it looks for its backend.
"""

from __future__ import annotations

import atexit
import getpass
import os
import shutil
import tempfile
import warnings
from typing import Any

import torch.distributed as dist

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def _is_a_rank() -> bool:
    return dist.is_initialized() or "RANK" in os.environ


def _cache_folder() -> str:
    """As Inductor's `cache_dir` names it. Importing that would import Dynamo."""
    if VARIABLE in os.environ:
        return os.path.abspath(os.environ[VARIABLE])
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def replace_unwritable_cache() -> None:
    """With a temporary folder. If there is none either, the compiler's own error reaches the peers."""
    if not _is_a_rank():
        return
    try:
        os.makedirs(folder := _cache_folder(), exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        try:
            folder = os.environ[VARIABLE] = tempfile.mkdtemp(prefix="spmd_cache_")
        except OSError:
            return
        owner = os.getpid()  # a forked child inherits the handler
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
        warnings.warn(
            f"Inductor's cache folder cannot be written ({error}), so this rank compiles into {folder} and keeps "
            f"nothing. Point {VARIABLE} at a folder that it can write.",
            stacklevel=2,
        )


def _guard_torch_compile() -> None:
    """The bisector's look at the folder is the first in `torch.compile`."""
    from torch._inductor.compiler_bisector import CompilerBisector

    stock = CompilerBisector.get_dir

    def get_dir(_: Any) -> str:
        try:
            return stock()
        except OSError:
            replace_unwritable_cache()
            return stock()

    CompilerBisector.get_dir = classmethod(get_dir)  # type: ignore[method-assign, assignment]


replace_unwritable_cache()
_guard_torch_compile()
