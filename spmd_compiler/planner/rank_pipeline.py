"""The order of the passes that each rank runs on its own program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from torch import fx

from spmd_compiler import ir
from spmd_compiler.passes.finish_late import finish_late
from spmd_compiler.passes.fix_strides import fix_strides
from spmd_compiler.passes.localize import localize
from spmd_compiler.passes.lower_collectives import lower_collectives
from spmd_compiler.passes.snapshot_inputs import take_snapshots
from spmd_compiler.passes.start_early import start_early
from spmd_compiler.transport.wiring import Nodes, Wiring

RANK_PASSES = ("localize", "start_early", "finish_late", "fix_strides", "lower_collectives")


def finish(graph: fx.Graph, wiring: Wiring, until: str = RANK_PASSES[-1]) -> None:
    """The passes after `localize`. Inductor runs them once it has split the graph into forward and backward."""
    passes: dict[str, Callable[[fx.Graph], None]] = {
        "start_early": start_early,
        "finish_late": finish_late,
        "fix_strides": fix_strides,
        "lower_collectives": functools.partial(lower_collectives, wiring=wiring),
    }
    take_snapshots(graph)
    for name in RANK_PASSES[1 : RANK_PASSES.index(until) + 1]:
        passes[name](graph)


def rank_program(program: ir.Program, coordinate: tuple[int, ...], until: str = RANK_PASSES[-1]) -> fx.GraphModule:
    """A rank's forward and backward as one graph, without Inductor or process groups."""
    machine, ranks = program.machine, math.prod(program.mesh)
    wiring = Wiring.imagined(program.mesh, machine.has_gpus)
    if machine.spans_nodes(ranks) and not machine.has_gpus:
        wiring = wiring.over_network(Nodes.imagined(ranks, size) if (size := machine.equal_nodes(ranks)) else None)
    module = localize(program, coordinate, wiring)
    finish(module.graph, wiring, until)
    return module
