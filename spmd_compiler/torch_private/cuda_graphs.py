"""A patch that lets the ranks agree before Inductor records or replays a CUDA graph."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

Agree = Callable[[str], "int | None"]
_pending = threading.local()  # holds `agree` until the running graph has called it
# For each recording: its manager, and the id under which the ranks agreed to record it.
_captures: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def asking_before_captures(agree: Agree) -> Iterator[None]:
    """Call `agree` exactly once, before the graph in this context communicates, with "run", "record" or "replay <id>".

    If it returns None, the graph runs without a CUDA graph, and a recording that it would have replayed is retired.
    """
    _intercept_captures()
    _pending.agree = agree
    try:
        yield
        announce_plain_run()
    finally:
        _pending.agree = None


def _take_callback() -> Agree | None:
    agree, _pending.agree = getattr(_pending, "agree", None), None
    return agree


def announce_plain_run() -> None:
    """Tell a pending `agree` that the graph runs without a CUDA graph."""
    if agree := _take_callback():
        agree("run")


@functools.cache
def _intercept_captures() -> None:
    """Patch `CUDAGraphTreeManager` to ask `agree` first. Outside `asking_before_captures` it acts as before.

    Each process's manager decides alone whether to record, replay or run. NCCL needs all ranks to decide alike.
    """
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager, ExecutionState

    record, replay = CUDAGraphTreeManager.record_function, CUDAGraphTreeManager.execute_node

    @functools.wraps(record)
    def record_if_agreed(manager: Any, inputs: Any, function: Any) -> Any:
        if not (agree := _take_callback()):
            return record(manager, inputs, function)
        if (capture_id := agree("record")) is None:
            return manager.run_eager(inputs, function)
        outputs = record(manager, inputs, function)
        _captures[manager.current_node] = manager, capture_id
        return outputs

    @functools.wraps(replay)
    def replay_if_agreed(manager: Any, node: Any, inputs: Any) -> Any:
        if not (agree := _take_callback()) or agree(f"replay {_captures[node][1]}") is not None:
            return replay(manager, node, inputs)
        _retire(manager, node)
        if manager.path_state == ExecutionState.EXECUTION:
            manager.apply_checkpoint_execution_state_in_allocator()
        return manager.run_eager(inputs, node.wrapped_function.id)

    CUDAGraphTreeManager.record_function = record_if_agreed  # type: ignore[method-assign, assignment]
    CUDAGraphTreeManager.execute_node = replay_if_agreed  # type: ignore[method-assign, assignment]


def _retire(manager: Any, node: Any) -> None:
    """Hide a recording from the manager's look-ups. The manager still frees it when it shuts down."""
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
