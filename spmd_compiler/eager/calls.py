"""The state of the compiled call that this thread is in."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from spmd_compiler.cost.footprints import Footprint, peak_in_turn
from spmd_compiler.eager.ranks import Team
from spmd_compiler.eager.values import Base
from spmd_compiler.errors import OverBudget
from spmd_compiler.options.byte_sizes import format_size


@dataclass(eq=False)
class Call:
    """One call of a model, with all its graphs and the code between them."""

    team: Team
    has_dtensors: bool = False
    main: Base | None = None  # the main input, if the split is to start from it
    has_split: bool = False  # whether an argument or a graph has started the split
    may_choose_mesh: bool = False
    graphs: int = 0
    is_one_graph: bool = False
    footprints: list[Footprint] = field(default_factory=list)  # of the graphs whose backward is to come

    def spend(self, footprint: Footprint | None, line: str) -> None:
        """Refuses a graph that would take the call past `memory_budget`."""
        if footprint is None or (budget := self.team.options.memory_budget) is None:
            return
        if (peak := peak_in_turn([*self.footprints, footprint])) > budget:
            raise OverBudget(
                f"memory_budget is {format_size(budget)}, but up to the graph at {line} a rank needs "
                f"{format_size(peak)}, since what crosses a graph break is kept. Raise the budget, or use more ranks.",
                peak,
            )
        self.footprints += [footprint] * bool(footprint.kept)


_current = threading.local()


def current_call() -> Call | None:
    return getattr(_current, "call", None)


@contextlib.contextmanager
def in_call(call: Call) -> Iterator[None]:
    outer, _current.call = current_call(), call
    try:
        yield
    finally:
        _current.call = outer
