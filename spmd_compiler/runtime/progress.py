"""Says what a long compile is doing, so that nobody takes it for a hang."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("spmd_compiler.progress")
FIRST_AFTER, THEN_EVERY = 5.0, 30.0  # seconds
_stages: list[str] = []  # only one thread at a time compiles


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    _stages.append(name)
    try:
        yield
    finally:
        _stages.pop()


@contextlib.contextmanager
def reporting(line: str) -> Iterator[None]:
    """Report the stage of the graph at this line from another thread, once it has taken a while."""
    start, is_over, has_spoken = time.monotonic(), threading.Event(), threading.Event()

    def say(what: str) -> None:
        log.warning("spmd-compiler, the graph at %s, after %.0f s: %s", line, time.monotonic() - start, what)

    def watch() -> None:
        while not is_over.wait(THEN_EVERY if has_spoken.is_set() else FIRST_AFTER):
            has_spoken.set()
            say("".join(_stages[-1:]) or "tracing and planning")

    thread = threading.Thread(target=watch, name="spmd progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
    if has_spoken.is_set():
        say("compiled")
