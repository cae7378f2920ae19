"""What the front end hands to an executor: a Dynamo graph, and the decisions that are needed to compile it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from spmd_compiler.options.parse import Options
from spmd_compiler.planner.decisions import Decisions, OutputDims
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
    needs_dynamo: bool = False  # whether it must be traced in Dynamo's own context, which knows of aliases and floats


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
    recalled: Decisions | None = None  # from another size
    has_random_ops: bool | None = None  # if planning has shown that
    output_dims: OutputDims | None = None  # as in `Decisions`
    # If sizes vary, for a program that serves them all: yields groups of other sizes to plan, the best group first.
    at_other_sizes: Callable[[Decisions], Iterator[Iterator[Callable[[], "GraphPlan"]]]] | None = None
    programs: dict[Any, Any] = field(default_factory=dict)  # what the executor keeps for all plans of the Dynamo graph

    def compiling(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which to trace `module`."""
        return contextlib.nullcontext() if self.place.needs_dynamo else subclasses.tracing_context_of(self.examples)
