"""A fallback for a rank that cannot write Inductor's cache folder. It would fail alone, and its peers would wait."""

import atexit
import getpass
import os
import shutil
import tempfile
import warnings

import torch.distributed as dist

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def _is_a_rank() -> bool:
    return dist.is_initialized() or "RANK" in os.environ


def _cache_folder() -> str:
    """Return the folder that Inductor's `cache_dir` would. Importing that function would import Dynamo."""
    if VARIABLE in os.environ:
        return os.path.abspath(os.environ[VARIABLE])
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def replace_unwritable_cache() -> None:
    """Point Inductor at a temporary folder if this process is a rank and cannot write the usual one.

    If no temporary folder can be made either, do nothing: the compiler's own error then reaches the peers.
    """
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
