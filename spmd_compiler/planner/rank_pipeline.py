"""The order of the passes that each rank runs on its own program."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

from torch import fx

from spmd_compiler import ir
from spmd_compiler.passes.fix_strides import fix_strides
from spmd_compiler.passes.localize import localize
from spmd_compiler.passes.lower_collectives import lower_collectives
from spmd_compiler.passes.schedule import schedule
from spmd_compiler.passes.snapshot_inputs import take_snapshots
from spmd_compiler.planner.pass_runner import log_pass, run_passes
from spmd_compiler.torch_private.schemas import Decompositions
from spmd_compiler.transport.wiring import Nodes, Wiring

RANK_PASSES = ("localize", "schedule", "fix_strides", "lower_collectives")


def localize_rank(
    program: ir.Program, coordinate: tuple[int, ...], wiring: Wiring, decompositions: Decompositions | None = None
) -> fx.GraphModule:
    """Run `localize`, the one pass that makes a new graph instead of changing one."""
    start = time.perf_counter()
    module = localize(program, coordinate, wiring, decompositions)
    log_pass("localize", module.graph, time.perf_counter() - start)
    return module


def finish(graph: fx.Graph, wiring: Wiring, until: str = RANK_PASSES[-1]) -> None:
    """Run the passes after `localize`. Inductor calls this once it has split the graph into forward and backward."""
    passes: dict[str, Callable[[fx.Graph], object]] = {
        "schedule": functools.partial(schedule, wiring=wiring),
        "fix_strides": fix_strides,
        "lower_collectives": functools.partial(lower_collectives, wiring=wiring),
    }
    take_snapshots(graph)
    run_passes({name: passes[name] for name in RANK_PASSES[1 : RANK_PASSES.index(until) + 1]}, graph)


def rank_program(program: ir.Program, coordinate: tuple[int, ...], until: str = RANK_PASSES[-1]) -> fx.GraphModule:
    """Make a rank's forward and backward as one graph, without Inductor or process groups."""
    machine, ranks = program.machine, math.prod(program.mesh)
    wiring = Wiring.imagined(program.mesh, machine.has_gpus)
    if machine.spans_nodes(ranks) and not machine.has_gpus:
        wiring = wiring.over_network(Nodes.imagined(ranks, size) if (size := machine.equal_nodes(ranks)) else None)
    module = localize_rank(program, coordinate, wiring)
    finish(module.graph, wiring, until)
    return module
