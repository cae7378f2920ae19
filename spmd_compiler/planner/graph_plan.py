"""What the front end hands to an executor: a Dynamo graph, and the decisions that are needed to compile it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from spmd_compiler.options.parse import Options
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.search import Split
from spmd_compiler.sharding.placements import Layout
from spmd_compiler.torch_private import subclasses


@dataclass(frozen=True)
class Place:
    """Where a graph is in the user's call."""

    is_whole_call: bool  # whether no graph break comes before or after it
    line: str  # of its first op
    gathers: bool = False  # whether it takes and returns plain tensors, as under `torch.compile(backend="spmd")`


@dataclass
class GraphPlan:
    """A Dynamo graph that takes and returns local tensors. Markers in it give the layouts of those that are shards."""

    module: fx.GraphModule
    examples: Sequence[Any]  # of the local inputs
    roles: InputRoles
    options: Options
    place: Place
    mesh: tuple[int, ...]
    outputs: list[Layout]
    split: Split | None = None  # None leaves the search to the executor, which skips it if Inductor's cache hits
    has_random_ops: bool = False  # known only with a `split`

    def compiling(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which to trace `module`. A graph that gathers is compiled within Dynamo's own."""
        return contextlib.nullcontext() if self.place.gathers else subclasses.tracing_context_of(self.examples)
