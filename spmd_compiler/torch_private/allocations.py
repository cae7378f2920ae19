"""Watches the ops that make tensors, and tells which autograd node runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
FACTORIES = (aten.zeros, aten.ones, aten.empty, aten.full, aten.rand, aten.randn)  # whose first argument is a shape
MAX_REAL = 1 << 24  # elements

next_sequence_number = torch.autograd._get_sequence_nr  # autograd numbers a thread's nodes as it makes them


def running_sequence_number() -> int:
    """Return the number of the autograd node whose backward is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def fake_if_huge(op: Any, args: Sequence[Any], like: torch.Tensor | None) -> contextlib.AbstractContextManager[Any]:
    """Return the context in which to run an op: the mode of `like`, if that is a fake and the op fills much memory."""
    is_huge = getattr(op, "overloadpacket", None) in FACTORIES and torch.Size(args[0]).numel() > MAX_REAL
    return (is_huge and getattr(like, "fake_mode", None)) or contextlib.nullcontext()


class Watcher(dispatch.TorchDispatchMode):
    """Calls `note(operands, results)` after each op. Beside a fake `like`, huge new tensors are fakes too."""

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[Sequence[Any], Sequence[Any]], None], like: torch.Tensor | None) -> None:
        super().__init__()
        self.note, self.like = note, like

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would compile nothing

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with fake_if_huge(op, args, self.like):
            result = op(*args, **kwargs or {})
        self.note(tree_leaves((args, kwargs)), tree_leaves(result))
        return result


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    is_watched = isinstance(dispatch._get_current_dispatch_mode(), Watcher)
    with dispatch._pop_mode_temporarily() if is_watched else contextlib.nullcontext():
        yield
