"""The order of the passes that each rank runs on its own program."""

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
from spmd_compiler.transport.comm_config import CommConfig, Nodes

RANK_PASSES = ("localize", "schedule", "fix_strides", "lower_collectives")


def localize_rank(
    program: ir.Program,
    coordinate: tuple[int, ...],
    comm_config: CommConfig,
    decompositions: Decompositions | None = None,
) -> fx.GraphModule:
    """Run `localize`, the one pass that makes a new graph instead of changing one."""
    start = time.perf_counter()
    module = localize(program, coordinate, comm_config, decompositions)
    log_pass("localize", module.graph, time.perf_counter() - start)
    return module


def finish(graph: fx.Graph, comm_config: CommConfig, until: str = RANK_PASSES[-1]) -> None:
    """Run the passes after `localize`. Inductor calls this once it has split the graph into forward and backward."""
    passes: dict[str, Callable[[fx.Graph], object]] = {
        "schedule": functools.partial(schedule, comm_config=comm_config),
        "fix_strides": fix_strides,
        "lower_collectives": functools.partial(lower_collectives, comm_config=comm_config),
    }
    take_snapshots(graph)
    run_passes({name: passes[name] for name in RANK_PASSES[1 : RANK_PASSES.index(until) + 1]}, graph)


def rank_program(program: ir.Program, coordinate: tuple[int, ...], until: str = RANK_PASSES[-1]) -> fx.GraphModule:
    """Make a rank's forward and backward as one graph, without Inductor or process groups."""
    machine, ranks = program.machine, math.prod(program.mesh)
    comm_config = CommConfig.imagined(program.mesh, machine.has_gpus)
    if machine.spans_nodes(ranks) and not machine.has_gpus:
        comm_config = comm_config.over_network(
            Nodes.imagined(ranks, size) if (size := machine.equal_nodes(ranks)) else None
        )
    module = localize_rank(program, coordinate, comm_config)
    finish(module.graph, comm_config, until)
    return module
