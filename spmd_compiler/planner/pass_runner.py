"""Run passes in order, and log them.

Times go to the logger `spmd_compiler.planner`: that of planning a graph at INFO, and that of each pass at DEBUG.
`TORCH_LOGS=+spmd_compiler.planner` shows both. With `TORCH_TRACE=folder`, the graph after each pass goes there.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from torch import fx

from spmd_compiler import ir
from spmd_compiler.sharding.placements import describe
from spmd_compiler.torch_private import structured_logs

log = logging.getLogger("spmd_compiler.planner")
Subject = TypeVar("Subject", ir.Program, fx.Graph)


def run_passes(passes: Mapping[str, Callable[[Subject], object]], subject: Subject, logged: bool = True) -> None:
    """Apply each pass to a program, or to a rank's graph. The candidates of a search are too many to be `logged`."""
    for name, run in passes.items():
        start = time.perf_counter()
        run(subject)
        if logged:
            log_pass(name, subject.graph if isinstance(subject, ir.Program) else subject, time.perf_counter() - start)


def log_pass(name: str, graph: fx.Graph, seconds: float) -> None:
    log.debug("%s took %.1f ms, and left %d nodes", name, seconds * 1e3, len(graph.nodes))
    structured_logs.trace_artifact(f"spmd_after_{name}", lambda: format_graph(graph))


@contextlib.contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    log.info("%s took %.2f s", what, time.perf_counter() - start)


def format_graph(graph: fx.Graph) -> str:
    """List the nodes, one a line, with each tensor's type and layout."""
    return "\n".join(map(_format_node, graph.nodes))


def _format_node(node: fx.Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    info, notes = ir.info(node), []
    if ir.is_tensor(node):
        value = ir.value_of(node)
        notes.append(f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}")
    if info.placed:
        notes.append(describe(info.placed.produced))
    if info.origin.backward or info.recomputed:
        notes.append("recomputed" if info.recomputed else "backward")
    arguments = ", ".join([*map(str, node.args), *(f"{key}={value}" for key, value in node.kwargs.items())])
    return f"{node.name} = {ir.op_name(node)}({arguments})  {' '.join(notes)}".rstrip()
