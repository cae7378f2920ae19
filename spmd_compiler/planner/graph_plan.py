"""A Dynamo graph together with the decisions that an executor needs to compile it."""

from __future__ import annotations

import contextlib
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
    """Where in the user's code a graph lies."""

    is_whole_call: bool
    line: str  # of its first op


@dataclass
class GraphPlan:
    """A Dynamo graph that takes and returns parts."""

    module: fx.GraphModule
    examples: list[Any]  # fakes of the parts
    roles: InputRoles
    options: Options
    place: Place
    split: Split
    outputs: list[Layout]
    draws: bool

    def compiling(self) -> contextlib.AbstractContextManager[Any]:
        return subclasses.tracing_context_of(self.examples)
