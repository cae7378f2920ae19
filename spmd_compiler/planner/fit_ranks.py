"""The fewest ranks on which a model's step fits a memory limit."""

from __future__ import annotations

import math

from spmd_compiler.cost import memory
from spmd_compiler.errors import OverBudget, SpmdError
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.options.parse import MAX_RANKS, Options
from spmd_compiler.passes.rematerialize import rematerialize
from spmd_compiler.passes.stream_weights import stream_weights
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.search import factorizations

# Every small count, and then those that clusters are built in.
COUNTS = sorted({*range(1, 9), *(n << power for n in (2, 3) for power in range(14) if n << power <= MAX_RANKS)})
WORTHWHILE = 0.97  # twice the ranks must bring the peak below this share, or the search gives up


def fit(planner: Planner, limit: int, optimizer_states: int) -> tuple[int, ...]:
    """The mesh. `optimizer_states` is the number of tensors that the optimizer keeps for each weight."""
    peaks: dict[int, int] = {}
    for ranks in COUNTS:
        if peaks and peaks[1] > ranks * limit and ranks < MAX_RANKS:
            continue
        mesh = _mesh_of(planner, ranks)
        program = planner.run(planner.choose_split(mesh), "store_in_halos")
        state = optimizer_states * memory.trained_bytes(program)
        try:
            rematerialize(program, planner.options.memory_budget)
            stream_weights(program)
            peaks[ranks] = memory.peak_bytes(program) + state
            if peaks[ranks] <= limit:
                return mesh
        except OverBudget as error:
            peaks[ranks] = error.least + state
        edge = [*program.graph.find_nodes(op="placeholder"), *program.graph.output_node().all_input_nodes]
        floor = state + sum(map(memory.stored_bytes, set(edge)))
        is_level = ranks > 8 and peaks[ranks] > WORTHWHILE * peaks.get(ranks // 2, math.inf)
        if is_level or (
            floor > limit and ranks > 1 and not (planner.options.sharded_edges or planner.options.sharded_weights)
        ):
            break
    raise no_fit(peaks, limit, planner.options)


def no_fit(peaks: dict[int, int], limit: int, options: Options) -> SpmdError:
    ranks, budget = min(peaks, key=peaks.__getitem__), options.memory_budget
    remedy = (
        " Every rank holds the weights and their gradients. Try --weights sharded." * (not options.sharded_weights)
        + " Every rank holds the inputs and outputs. Try --dtensors." * (not options.sharded_edges)
        + " --memory-budget recomputes." * (not budget)
    )
    return SpmdError(
        f"No mesh fits {format_size(min(limit, budget or limit))}. On {ranks:,} ranks, each needs "
        f"{format_size(peaks[ranks])}, and more ranks do not help enough.{remedy}"
    )


def _mesh_of(planner: Planner, ranks: int) -> tuple[int, ...]:
    shard = planner.options.shard
    return planner.choose_mesh(ranks) if shard is None else least_surface(ranks, planner.shape, shard)


def least_surface(ranks: int, shape: tuple[int, ...], shard: tuple[int, ...]) -> tuple[int, ...]:
    return min(factorizations(ranks, len(shard)), key=lambda mesh: sum(n / shape[dim] for n, dim in zip(mesh, shard)))
