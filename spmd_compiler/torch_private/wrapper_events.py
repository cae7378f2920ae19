"""Profiler events around the collectives and waits in Inductor's generated Python.

That code is cached, so it holds only each message's number. Whoever runs it says what the numbers are called.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from spmd_compiler.torch_private import profiler

_IF_PROFILING = "if torch.autograd.profiler._is_profiler_enabled:"
_thread = threading.local()


def add_events(number_of: Callable[[fx.Node], int | None], nodes: Any) -> Any:
    """Make each of the scheduler's collectives and waits that has a number write an event around its call."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return nodes
    for kernel in (each.node for each in nodes):
        if isinstance(kernel, ir._CollectiveKernel) and (number := number_of(kernel.fx_node)) is not None:
            codegen = functools.partial(_write_event, kernel.codegen, number, isinstance(kernel, ir._WaitKernel))
            object.__setattr__(kernel, "codegen", codegen)
    return nodes


def _write_event(write_call: Callable[[Any], None], number: int, is_wait: bool, wrapper: Any) -> None:
    wrapper.add_import_once(f"import {__name__} as spmd_events")
    wrapper.writeline(f"{_IF_PROFILING} spmd_events.begin({number}, is_wait={is_wait})")
    write_call(wrapper)
    wrapper.writeline(f"{_IF_PROFILING} spmd_events.end()")


@contextlib.contextmanager
def naming(name_of: Callable[[int, bool], str]) -> Iterator[None]:
    """Name the events of the graph that runs in this context, by a message's number and whether it is the wait."""
    outer = getattr(_thread, "running", None)
    with contextlib.ExitStack() as open_event:  # a message that raises never reaches its `end`
        _thread.running = name_of, open_event
        try:
            yield
        finally:
            _thread.running = outer


def begin(number: int, is_wait: bool) -> None:
    if running := getattr(_thread, "running", None):
        name_of, open_event = running
        open_event.enter_context(profiler.event(name_of(number, is_wait)))


def end() -> None:
    if running := getattr(_thread, "running", None):
        running[1].close()
