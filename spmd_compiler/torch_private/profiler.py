"""Events of our own in a profile, and switches that keep out the second op around each, at the global shape."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_thread = threading.local()
_NOTHING = contextlib.nullcontext()
_set_recording = torch._C._autograd._enable_record_function  # type: ignore[attr-defined]


def profiled(is_shown: bool) -> contextlib.AbstractContextManager[None]:
    """Show or hide the ops in this context, if the profiler is on."""
    return _switched(is_shown) if torch.autograd.profiler._is_profiler_enabled else _NOTHING


@contextlib.contextmanager
def _switched(is_shown: bool) -> Iterator[None]:
    outer, _thread.is_shown = getattr(_thread, "is_shown", None), is_shown  # torch has no getter for it
    _set_recording(is_shown)
    try:
        yield
    finally:
        node: Any = torch._C._current_autograd_node()
        _thread.is_shown = outer
        _set_recording(not (node and node.metadata.get("unprofiled")) if outer is None else outer)


def unprofile_nodes(nodes: Iterable[Any], end: type) -> None:
    """Hide from the profiler what torch's own autograd nodes call, from `nodes` up to the subclasses of `end`."""
    pending = list(nodes) if torch.autograd.profiler._is_profiler_enabled else []
    while pending:
        node = pending.pop()
        if node is None or issubclass(getattr(node, "_forward_cls", object), end) or "unprofiled" in node.metadata:
            continue
        node.metadata["unprofiled"] = is_builtin = not hasattr(node, "_forward_cls")
        if is_builtin:
            node.register_prehook(lambda _: _set_recording(False))  # the engine undoes it after the node
        pending += [source for source, _ in node.next_functions]


def is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


@contextlib.contextmanager
def event(name: str) -> Iterator[None]:
    """Record this context under `name`, even among hidden ops.

    It counts as an op. `record_function` would add a range on the GPU, which sums over kernels would count twice.
    """
    record = torch._C._profiler._RecordFunctionFast(name)
    with _switched(True):
        record.__enter__()
    try:
        yield
    finally:
        record.__exit__(None, None, None)
