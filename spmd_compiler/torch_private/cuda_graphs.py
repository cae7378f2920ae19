"""A say in when Inductor records and replays CUDA graphs."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

Agree = Callable[[str], "int | None"]


_question = threading.local()  # `agree`, until the running graph has asked it


_captures: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()  # each with its manager


@contextlib.contextmanager
def asking_before_captures(agree: Agree) -> Iterator[None]:
    """Call `agree` exactly once, before the graph in this context sends anything, with how it is about to run.

    If that answers None, the graph runs plainly, and a recording that it would have replayed is never used again.
    """
    _intercept_captures()
    _question.agree = agree
    try:
        yield
        announce_plain_run()
    finally:
        _question.agree = None


def _take_question() -> Agree | None:
    agree, _question.agree = getattr(_question, "agree", None), None
    return agree


def announce_plain_run() -> None:
    if agree := _take_question():
        agree("run")


@functools.cache
def _intercept_captures() -> None:
    """Outside `asking_before_captures`, Inductor's manager of CUDA graphs acts as it did."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager, ExecutionState

    record, replay = CUDAGraphTreeManager.record_function, CUDAGraphTreeManager.execute_node

    def record_if_agreed(manager: Any, inputs: Any, function: Any) -> Any:
        if not (agree := _take_question()):
            return record(manager, inputs, function)
        if (occasion := agree("record")) is None:
            return manager.run_eager(inputs, function)
        outputs = record(manager, inputs, function)
        _captures[manager.current_node] = manager, occasion
        return outputs

    def replay_if_agreed(manager: Any, node: Any, inputs: Any) -> Any:
        if not (agree := _take_question()) or agree(f"replay {_captures[node][1]}") is not None:
            return replay(manager, node, inputs)
        _retire(manager, node)
        if manager.path_state == ExecutionState.EXECUTION:
            manager.apply_checkpoint_execution_state_in_allocator()
        return manager.run_eager(inputs, node.wrapped_function.id)

    CUDAGraphTreeManager.record_function = record_if_agreed  # type: ignore[method-assign, assignment]
    CUDAGraphTreeManager.execute_node = replay_if_agreed  # type: ignore[method-assign, assignment]


def _retire(manager: Any, node: Any) -> None:
    """The manager no longer finds the recording, but still frees it when it shuts down."""
    siblings = manager.roots if node.parent is None else node.parent.children
    if siblings is not None and node in (recordings := siblings[node.wrapped_function.id]):
        recordings.remove(node)
        siblings[None].append(node)


def release_captures() -> None:
    """Destroy the CUDA graphs that may hold our collectives. The user's other graphs stay."""
    while _captures:
        node, (manager, _) = _captures.popitem()
        _retire(manager, node)
        if node.graph is not None:
            node.graph.reset()
