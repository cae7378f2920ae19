"""A profile should show the ops that a rank runs, and not a second one around each at the shape of the whole tensor."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_thread = threading.local()
_NOTHING = contextlib.nullcontext()
_set_recording = torch._C._autograd._enable_record_function  # type: ignore[attr-defined]


def profiled(is_shown: bool) -> contextlib.AbstractContextManager[None]:
    return _switched(is_shown) if torch.autograd.profiler._is_profiler_enabled else _NOTHING


@contextlib.contextmanager
def _switched(is_shown: bool) -> Iterator[None]:
    outer, _thread.is_shown = getattr(_thread, "is_shown", None), is_shown  # torch cannot be asked
    _set_recording(is_shown)
    try:
        yield
    finally:
        node: Any = torch._C._current_autograd_node()
        _thread.is_shown = outer
        _set_recording(not (node and node.metadata.get("unprofiled")) if outer is None else outer)


def unprofile_nodes(nodes: Iterable[Any], end: type) -> None:
    """Hide what torch's own autograd nodes call, from `nodes` up to the subclasses of `end`."""
    pending = list(nodes) if torch.autograd.profiler._is_profiler_enabled else []
    while pending:
        node = pending.pop()
        if node is None or issubclass(getattr(node, "_forward_cls", object), end) or "unprofiled" in node.metadata:
            continue
        node.metadata["unprofiled"] = is_torchs = not hasattr(node, "_forward_cls")
        if is_torchs:
            node.register_prehook(lambda _: _set_recording(False))  # the engine undoes it after the node
        pending += [source for source, _ in node.next_functions]
