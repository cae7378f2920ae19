"""Patches `nn.Sequential.forward`, so that Dynamo compiles the layers before and after a graph break in it.

Dynamo cannot resume inside a loop, and it starts no graph in torch's own code. So one break would leave all layers
uncompiled. During a call, the loop is therefore replaced by straight-line code, generated once for each length.
"""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_ORIGINAL = torch.nn.Sequential.forward
_by_length: dict[int, Callable[..., Any]] = {}
_lock, _calls = threading.Lock(), 0


def _forward(self: torch.nn.Sequential, input: Any) -> Any:
    return _by_length.get(len(self), _ORIGINAL)(self, input)


def _unrolled(length: int) -> Callable[..., Any]:
    steps = "    layers = list(self)\n" + "".join(f"    x = layers[{at}](x)\n" for at in range(length))
    names: dict[str, Any] = {}
    exec(compile(f"def forward(self, x):\n{steps}    return x", __file__, "exec"), globals(), names)
    return names["forward"]


def resumable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the patched form of a bound `Sequential.forward` that was looked up before `unrolling` began."""
    if isinstance(function, types.MethodType) and function.__func__ is _ORIGINAL:
        return types.MethodType(_forward, function.__self__)
    return function


@contextlib.contextmanager
def unrolling(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Unroll the loop of each `Sequential` among `modules`. The patch lasts until the last such context ends."""
    global _calls
    with _lock:
        for module in modules:
            if isinstance(module, torch.nn.Sequential) and len(module) not in _by_length:
                _by_length[len(module)] = _unrolled(len(module))
        _calls += 1
        torch.nn.Sequential.forward = _forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                torch.nn.Sequential.forward = _ORIGINAL  # type: ignore[method-assign]
