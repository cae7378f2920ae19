"""The command's closer looks at a plan: its graph after a pass, and its results on simulated ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable

import numpy as np
import torch

from .deviceless import WithoutGpu
from .errors import FallbackWarning, SpmdError
from .model_file import Model
from .options import Options
from .passes.localize import localize
from .passes.lower_collectives import lower_collectives
from .pipeline import Planner
from .plan import Node, Plan, describe_nodes
from .sizes import format_size
from .splits import Split
from .testing.comparison import simulate_and_compare
from .testing.simulator import group_names
from .torch_private import pytree

LOCAL_PASSES = ("localize", "lower_collectives")
MAX_SIMULATED_RANKS = 64
SIMULATION_FACTOR = 20  # times one device's peak: the simulator keeps every value, in float64
DOUBLE_TOLERANCE = 1e-6  # deep networks amplify rounding


def nodes_after(planner: Planner, split: Split, name: str, rank: int) -> tuple[Node, ...]:
    if name not in LOCAL_PASSES:
        program = planner.run(split, name)
        return describe_nodes(program.graph, program.input_names)
    if not 0 <= rank < math.prod(split.mesh):
        raise SpmdError(f"There is no rank {rank}. Choose from 0 to {math.prod(split.mesh) - 1}.")
    program, coordinate = planner.run(split), tuple(map(int, np.unravel_index(rank, split.mesh)))
    graph = localize(program, coordinate, group_names(split.mesh)).graph
    if name == "lower_collectives":
        lower_collectives(graph)
    names = (node.name for node in graph.find_nodes(op="placeholder"))
    return describe_nodes(graph, dict(zip(names, program.input_names.values())))


def check_model(load: Callable[[], Model], plan: Plan, options: Options) -> dict[str, float]:
    """The relative error of each result. In float64 where the model allows, since that leaves no doubt."""
    ranks, needed = math.prod(plan.mesh), SIMULATION_FACTOR * plan.peak_bytes_one_device
    if ranks > MAX_SIMULATED_RANKS:
        raise SpmdError(f"--check simulates at most {MAX_SIMULATED_RANKS} ranks, not {ranks:,}. Use a smaller mesh.")
    if needed > _physical_memory():
        raise SpmdError(f"--check would need about {format_size(needed)} of memory. Pass a smaller --input.")
    options = dataclasses.replace(options, mesh=plan.mesh, only_counts_ranks=False, sharded_edges=False)
    options = dataclasses.replace(options, memory_budget=None, inductor={"fallback_random": True})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # the summary lists them
        try:
            with contextlib.suppress(RuntimeError):  # a model that insists on its own types
                return _simulate(_in_float64(load()), options, DOUBLE_TOLERANCE)
            return _simulate(load(), options, None)
        except AssertionError as error:
            raise SpmdError(f"--check failed: {error}") from error


def _simulate(loaded: Model, options: Options, tolerance: float | None) -> dict[str, float]:
    try:
        return simulate_and_compare(*loaded, options, tolerance).errors
    except (AssertionError, RuntimeError) as error:
        if "cuda" not in str(error).lower() and "nvidia" not in str(error).lower():
            raise
    with WithoutGpu():
        return simulate_and_compare(*loaded, options, tolerance).errors


def _in_float64(loaded: Model) -> Model:
    model, inputs = loaded
    inputs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().double().requires_grad_() if x.is_floating_point() else x, inputs
    )
    return model.double() if isinstance(model, torch.nn.Module) else model, inputs


def _physical_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
