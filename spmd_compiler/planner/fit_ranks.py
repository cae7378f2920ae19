"""Finds the fewest ranks on which a model's step fits a memory limit."""

import math
from collections.abc import Callable
from typing import NamedTuple

from spmd_compiler.cost import memory
from spmd_compiler.errors import OverBudget, SpmdError
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.options.parse import MAX_RANKS, Options
from spmd_compiler.passes.rematerialize import rematerialize
from spmd_compiler.passes.schedule import prefetch_weights
from spmd_compiler.passes.stream_weights import stream_weights
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.search import factorizations

# Every small count, and then those that clusters are built in.
COUNTS = sorted({*range(1, 9), *(n << power for n in (2, 3) for power in range(14) if n << power <= MAX_RANKS)})
WORTHWHILE = 0.97  # twice the ranks must bring the peak below this share, or the search gives up


class Need(NamedTuple):
    """The bytes that each rank of a mesh needs, with the optimizer's state."""

    mesh: tuple[int, ...]
    peak: int
    is_within_budget: bool = True  # whether recomputation can meet `memory_budget`
    floor: int = 0  # of what is replicated, which more ranks would not reduce


def fit(need_on: Callable[[int], Need], limit: int, options: Options) -> tuple[int, ...]:
    """Return the mesh of the fewest ranks that need at most `limit` bytes each, or raise with advice."""
    peaks: dict[int, int] = {}
    for ranks in COUNTS:
        if peaks and peaks[1] > ranks * limit and ranks < MAX_RANKS:  # even a perfect division would not fit
            continue
        need = need_on(ranks)
        if need.is_within_budget and need.peak <= limit:
            return need.mesh
        peaks[ranks] = need.peak
        has_levelled_off = ranks > 8 and need.peak > WORTHWHILE * peaks.get(ranks // 2, math.inf)
        if has_levelled_off or (ranks > 1 and need.floor > limit):
            break
    raise _no_fit(peaks, limit, options)


def need_of_graph(planner: Planner, optimizer_states: int, ranks: int) -> Need:
    """Plan one graph for `ranks`. The optimizer keeps `optimizer_states` tensors for each weight."""
    options = planner.options
    mesh = planner.choose_mesh(ranks) if options.shard is None else least_surface(ranks, planner.shape, options.shard)
    program = planner.run(planner.choose_split(mesh), "store_in_halos")
    state = optimizer_states * memory.trained_bytes(program)
    try:
        rematerialize(program, options.memory_budget)
        stream_weights(program)
        prefetch_weights(program)
        need = Need(mesh, memory.peak_bytes(program) + state)
    except OverBudget as error:
        need = Need(mesh, error.least + state, is_within_budget=False)
    if options.sharded_io or options.sharded_weights:
        return need
    inputs_and_outputs = {*program.graph.find_nodes(op="placeholder"), *program.graph.output_node().all_input_nodes}
    return need._replace(floor=state + sum(map(memory.stored_bytes, inputs_and_outputs)))


def least_surface(ranks: int, shape: tuple[int, ...], shard: tuple[int, ...]) -> tuple[int, ...]:
    """Return the mesh that cuts the dimensions `shard` into the shards with the smallest halos."""
    return min(factorizations(ranks, len(shard)), key=lambda mesh: sum(n / shape[dim] for n, dim in zip(mesh, shard)))


def _no_fit(peaks: dict[int, int], limit: int, options: Options) -> SpmdError:
    ranks, budget = min(peaks, key=peaks.__getitem__), options.memory_budget
    message = (
        f"No mesh fits {format_size(min(limit, budget or limit))}. On {ranks:,} ranks, each needs "
        f"{format_size(peaks[ranks])}, and more ranks do not help enough."
    )
    if not options.sharded_weights:
        message += " Every rank holds the weights and their gradients. Try --weights sharded."
    if not options.sharded_io:
        message += " Every rank holds the inputs and outputs. Try --dtensors."
    if not budget:
        message += " --memory-budget recomputes."
    return SpmdError(message)
