"""Implements `--after`, `--rank` and `--check`: a graph after a pass, and a plan's results on simulated ranks."""

import dataclasses
import math
import os
import sys
import warnings
from collections.abc import Callable

import numpy as np
import torch

from spmd_compiler.cli.deviceless import with_gpu_calls_ignored
from spmd_compiler.cli.model_file import Model
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.errors import FallbackWarning, SpmdError
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.rank_pipeline import RANK_PASSES, rank_program
from spmd_compiler.planner.search import Split
from spmd_compiler.plans.plan import Node
from spmd_compiler.plans.report import Plan
from spmd_compiler.plans.summary import describe_nodes
from spmd_compiler.testing.comparison import simulate
from spmd_compiler.torch_private import pytree

MAX_SIMULATED_RANKS = 64
SIMULATION_FACTOR = 20  # times one device's peak: the simulator keeps every value, in float64


def nodes_after(planner: Planner, split: Split, name: str, rank: int) -> tuple[Node, ...]:
    """Describe a graph after the pass `name`. For a pass that each rank runs, describe that of `rank`."""
    if name not in RANK_PASSES:
        program = planner.run(split, name)
        return describe_nodes(program.graph, program.input_names, reduced=name == "propagate")
    if not 0 <= rank < math.prod(split.mesh):
        raise SpmdError(f"There is no rank {rank}. Choose from 0 to {math.prod(split.mesh) - 1}.")
    program, coordinate = planner.run(split), tuple(map(int, np.unravel_index(rank, split.mesh)))
    graph = rank_program(program, coordinate, name).graph
    names = (node.name for node in graph.find_nodes(op="placeholder"))
    return describe_nodes(graph, dict(zip(names, program.input_names.values())))


def check_model(load: Callable[[], Model], plan: Plan, options: Options) -> dict[str, float]:
    """Simulate the ranks of `plan` on real tensors, and return the relative error of each result."""
    ranks, needed = math.prod(plan.mesh), SIMULATION_FACTOR * plan.peak_bytes_one_device
    if ranks > MAX_SIMULATED_RANKS:
        raise SpmdError(f"--check simulates at most {MAX_SIMULATED_RANKS} ranks, not {ranks:,}. Use a smaller mesh.")
    if needed > physical_memory():
        raise SpmdError(f"--check would need about {format_size(needed)} of memory. Pass a smaller --input.")
    options = dataclasses.replace(options, memory_budget=None, inductor={"fallback_random": True})
    model, inputs = load()
    inputs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_() if x.is_floating_point() else x, inputs
    )

    options = dataclasses.replace(options, mesh=plan.mesh, only_counts_ranks=False)
    has_chosen_moves = not all(move.pinned for move in plan.moves)  # which only the search would find again
    if None not in plan.shard and not has_chosen_moves and any(x.shape == plan.input_shape for x in tensors_in(inputs)):
        options = dataclasses.replace(options, shard=plan.shard)  # type: ignore[arg-type]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # the summary lists them
        try:
            report = with_gpu_calls_ignored(lambda: simulate(model, inputs, options))
        except AssertionError as error:
            raise SpmdError(f"--check failed: {error}") from error
    if report.in_float64:
        print("The model amplifies rounding, so it is checked in float64.", file=sys.stderr)
    return report.errors


def physical_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
