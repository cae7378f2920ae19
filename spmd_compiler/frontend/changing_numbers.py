"""Notices a graph that is compiled anew in every call, because a number from `item()` is a constant in it."""

import re
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

PATIENCE = 3  # calls in which Dynamo traces the same code again
NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*(e[-+]?\d+)?")


@dataclass
class _History:
    calls: int = 0
    last_call: Any = None


_histories: weakref.WeakKeyDictionary[Any, dict[object, _History]] = weakref.WeakKeyDictionary()  # by executor


def keeps_changing(
    module: fx.GraphModule, examples: Sequence[Any], call: Any, line: str, results: object = None
) -> bool:
    """Return whether this graph has come with other numbers in several calls, for tensors of the same sizes."""
    types: Any = tuple((x.shape, x.dtype, x.requires_grad) for x in examples if isinstance(x, torch.Tensor))
    types += (results, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"))
    history = _histories.setdefault(call.executor, {}).setdefault(
        (line, NUMBER.sub("", module.code), types), _History()
    )
    if history.last_call is None or history.last_call() is not call:
        history.calls, history.last_call = history.calls + 1, weakref.ref(call)
    if history.calls < PATIENCE:
        return False
    warnings.warn(
        f"The code from {line} on uses a Python number that changes in every call, so that function now runs op by op. "
        "To have it compiled, keep the number in a 0-d tensor.",
        stacklevel=2,
    )
    return True
