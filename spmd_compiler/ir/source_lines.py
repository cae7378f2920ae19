"""Where in the user's code a node comes from."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx

from spmd_compiler import package
from spmd_compiler.torch_private import node_meta


def source_line(node: fx.Node) -> str:
    """Return the innermost line of the user's code that made the node."""
    line = _users_line(node_meta.stack_trace(node))
    return line or (f"module {module_path(node)}" if module_path(node) else "an unknown line")


@functools.lru_cache(maxsize=4096)
def _users_line(stack_trace: str) -> str:
    return users_line(re.findall(r'File "(.+?)", line (\d+)', stack_trace))


def users_line(frames: Iterable[tuple[str, object]]) -> str:
    """Return the innermost of these files and lines, outermost first, that is neither torch's nor ours."""
    return next((f"{file}:{line}" for file, line in reversed(list(frames)) if is_users_file(file)), "")


def current_line() -> str:
    """Return the line of the user's code that is running now."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
    return users_line(reversed(frames)) or "an unknown line"


@functools.cache
def is_users_file(file: str) -> bool:
    is_plumbing = file.startswith("<eval_with_key>") or file == contextlib.__file__
    return not (is_plumbing or Path(file).is_relative_to(Path(torch.__file__).parent) or package.is_ours(file))


def module_path(node: fx.Node) -> str:
    path = re.sub(r"getattr\(|\._modules|\)", "", node_meta.innermost_module(node))
    return ".".join(re.findall(r"\w+", path)[2:])
