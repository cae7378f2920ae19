"""Lets Dynamo compile what lies before and after a graph break in an `nn.Sequential`.

It cannot resume inside a loop, and it starts no graph in torch's own code. So for a call, the loop is written out.
"""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_STOCK = torch.nn.Sequential.forward
_by_length: dict[int, Callable[..., Any]] = {}
_lock, _calls = threading.Lock(), 0


def _forward(self: torch.nn.Sequential, input: Any) -> Any:
    return _by_length.get(len(self), _STOCK)(self, input)


def _written_out(length: int) -> Callable[..., Any]:
    steps = "    layers = list(self)\n" + "".join(f"    x = layers[{at}](x)\n" for at in range(length))
    names: dict[str, Any] = {}
    exec(compile(f"def forward(self, x):\n{steps}    return x", __file__, "exec"), globals(), names)
    return names["forward"]


def resumable(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a `forward` that was looked up outside `written_out`."""
    is_stock = isinstance(function, types.MethodType) and function.__func__ is _STOCK
    return types.MethodType(_forward, function.__self__) if is_stock else function  # type: ignore[attr-defined]


@contextlib.contextmanager
def written_out(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    global _calls
    with _lock:
        for module in modules:
            if isinstance(module, torch.nn.Sequential) and len(module) not in _by_length:
                _by_length[len(module)] = _written_out(len(module))
        _calls += 1
        torch.nn.Sequential.forward = _forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                torch.nn.Sequential.forward = _STOCK  # type: ignore[method-assign]
