"""Which files are this package's own, and which lines of a stack are the user's."""

import contextlib
import functools
import os
import sys
import threading
import traceback
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent
UNKNOWN_LINE = "an unknown line"
_HANDLERS = "_torch_function", "__torch_function__"


def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(ROOT)


@functools.cache
def is_users_file(file: str) -> bool:
    is_plumbing = file.startswith("<eval_with_key>") or file == contextlib.__file__
    return not (is_plumbing or Path(file).is_relative_to(Path(torch.__file__).parent) or is_ours(file))


def users_line(frames: Iterable[tuple[str, object]]) -> str:
    """Return the innermost of these files and lines, outermost first, that is neither torch's nor ours."""
    return next((f"{file}:{line}" for file, line in reversed(list(frames)) if is_users_file(file)), "")


def current_line(thread: threading.Thread | None = None) -> str:
    """Return the line of the user's that a thread is running, by default this one."""
    # Starting from the caller keeps this frame out of its own variables, where it would delay freeing tensors.
    start = sys._current_frames().get(thread.ident or 0) if thread else sys._getframe(1)
    for frame, line in traceback.walk_stack(start):
        if is_users_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return UNKNOWN_LINE


def caller() -> types.FrameType:
    """Return the frame that has called the torch function whose handler is running."""
    frame: Any = sys._getframe(1)
    while not frame.f_code.co_name.endswith(_HANDLERS):
        frame = frame.f_back
    while frame.f_code.co_name.endswith(_HANDLERS) or frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
        frame = frame.f_back
    return frame


def source_files() -> list[Path]:
    """List every Python file, in the same order in a checkout, where `passes` is a link, and in an installed wheel."""
    walk = os.walk(ROOT, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py"))
