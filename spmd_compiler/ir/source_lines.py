"""Where in the user's code a node comes from."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import torch
from torch import fx

from spmd_compiler import package, torch_private


def source_line(node: fx.Node) -> str:
    """The innermost line of the user's code that made the node."""
    line = _users_line(torch_private.stack_trace(node))
    return line or (f"module {module_path(node)}" if module_path(node) else "an unknown line")


@functools.lru_cache(maxsize=4096)
def _users_line(stack_trace: str) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)', stack_trace)
    theirs = (frame for frame in frames[::-1] if not Path(frame[0]).is_relative_to(Path(torch.__file__).parent))
    return next((":".join(frame) for frame in theirs if not package.is_ours(frame[0])), "")


def module_path(node: fx.Node) -> str:
    path = re.sub(r"getattr\(|\._modules|\)", "", torch_private.innermost_module(node))
    return ".".join(re.findall(r"\w+", path)[2:])
