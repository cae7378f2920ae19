"""The state of the compiled call that this thread is in."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from spmd_compiler.cost.footprints import Footprint, peak_in_turn
from spmd_compiler.eager.executor import Executor
from spmd_compiler.eager.values import Base
from spmd_compiler.errors import OverBudget
from spmd_compiler.options.byte_sizes import format_size


@dataclass(eq=False)
class Call:
    """One call of a model, with all its graphs and the code between them."""

    executor: Executor
    has_dtensors: bool = False  # whether any input is a DTensor, so that the outputs must be too
    main: Base | None = None  # the main input, if it arrived plain and is to be sharded
    has_split: bool = False  # whether any tensor of the call has been given a sharded layout yet
    may_choose_mesh: bool = False  # whether the first graph may still choose the mesh's shape
    graphs: int = 0  # that have run so far
    is_one_graph: bool = False  # whether the latest graph was the whole call
    footprints: list[Footprint] = field(default_factory=list)  # of the graphs whose backward is to come

    def spend(self, footprint: Footprint | None, line: str) -> None:
        """Add a graph's memory to the call's, and raise if that takes the call past `memory_budget`."""
        if footprint is None or (budget := self.executor.options.memory_budget) is None:
            return
        if (peak := peak_in_turn([*self.footprints, footprint])) > budget:
            raise OverBudget(
                f"memory_budget is {format_size(budget)}, but up to the graph at {line} a rank needs "
                f"{format_size(peak)}, since what crosses a graph break is kept. Raise the budget, or use more ranks.",
                peak,
            )
        if footprint.kept:
            self.footprints.append(footprint)


_current = threading.local()


def current_call() -> Call | None:
    return getattr(_current, "call", None)


@contextlib.contextmanager
def in_call(call: Call) -> Iterator[None]:
    """Make `call` the current call of this thread."""
    outer, _current.call = current_call(), call
    try:
        yield
    finally:
        _current.call = outer
