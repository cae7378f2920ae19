"""Where in the user's code a node comes from."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import torch
from torch import fx

from spmd_compiler import package


def source_line(node: fx.Node) -> str:
    """The innermost line of the user's code that made the node."""
    line = _users_line(node.meta.get("stack_trace") or "")
    return line or (f"module {module_path(node)}" if module_path(node) else "an unknown line")


@functools.lru_cache(maxsize=4096)
def _users_line(stack_trace: str) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)', stack_trace)
    theirs = (frame for frame in frames[::-1] if not Path(frame[0]).is_relative_to(Path(torch.__file__).parent))
    return next((":".join(frame) for frame in theirs if not package.is_ours(frame[0])), "")


def module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = re.sub(r"getattr\(|\._modules|\)", "", list(stack.values())[-1][0])
    return ".".join(re.findall(r"\w+", path)[2:])
