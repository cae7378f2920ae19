"""Where in the user's code a node comes from."""

import functools
import re

from torch import fx

from spmd_compiler import package
from spmd_compiler.torch_private import node_meta


def source_line(node: fx.Node) -> str:
    """Return the innermost line of the user's code that made the node."""
    line = _users_line(node_meta.stack_trace(node))
    return line or (f"module {module_path(node)}" if module_path(node) else "an unknown line")


@functools.lru_cache(maxsize=4096)
def _users_line(stack_trace: str) -> str:
    return package.users_line(re.findall(r'File "(.+?)", line (\d+)', stack_trace))


def module_path(node: fx.Node) -> str:
    path = re.sub(r"getattr\(|\._modules|\)", "", node_meta.innermost_module(node))
    return ".".join(re.findall(r"\w+", path)[2:])
