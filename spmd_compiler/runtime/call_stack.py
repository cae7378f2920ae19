"""Keeps CPython from mapping and unmapping its frame stack while we compile.

From 3.11 on, frames lie in chunks of 16 KiB, and a chunk is unmapped as soon as its first frame returns. A compiler's
calls cross such an edge about a million times for a ResNet-18. A frame that does not fit gets a chunk of the next
power of two (`push_chunk` in CPython's `pystate.c`), and the frames below it use the rest.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
SLOTS = 2**16  # of 8 bytes. As many again are left for the callees, and only the pages that they touch are resident.


def in_one_chunk(function: Callable[P, R]) -> Callable[P, R]:
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    run.__code__ = run.__code__.replace(co_stacksize=SLOTS)
    return functools.wraps(function)(run)
