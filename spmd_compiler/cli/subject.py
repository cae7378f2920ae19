"""The model that the command examines: its plan, the ranks that it needs, its graphs, and its check."""

import dataclasses
import functools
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
from spmd_compiler.errors import FallbackWarning, NeedsValues, OverBudget, SpmdError
from spmd_compiler.executors.dry_run import DryRunExecutor, GraphRun
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.options.parse import Options
from spmd_compiler.planner import fit_ranks
from spmd_compiler.planner.fit_ranks import Need
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.rank_pipeline import RANK_PASSES, rank_program
from spmd_compiler.planner.search import Split
from spmd_compiler.plans import explanation, segments
from spmd_compiler.plans.plan import Node
from spmd_compiler.plans.report import Plan
from spmd_compiler.plans.summary import describe_nodes
from spmd_compiler.testing.comparison import simulate
from spmd_compiler.torch_private import pytree

MAX_SIMULATED_RANKS = 64
SIMULATION_FACTOR = 20  # times one device's peak: the simulator keeps every value, in float64
STEP_FACTOR = 100  # a step is taken to need this many times the memory of its inputs


class Subject:
    """Records one call of a model. `load` reads the model, with real tensors if it is passed `real=True`."""

    def __init__(self, load: Callable[..., Model], options: Options, for_fit: bool) -> None:
        self.load, self.options, self.model = load, options, load()
        if for_fit:  # the mesh is only a guess so far, and need not meet the budget
            options = dataclasses.replace(options, memory_budget=None)
        try:
            self.executor = self._record(options)
        except NeedsValues as error:
            self._load_real_tensors(str(error).partition(". ")[0])
            self.executor = self._record(options)

    def _record(self, options: Options) -> DryRunExecutor:
        return with_gpu_calls_ignored(lambda: explanation.record(*self.model, options))

    def _load_real_tensors(self, cause: str) -> None:
        size = sum(x.nbytes for x in tensors_in(self.model[1]))
        if STEP_FACTOR * size > _physical_memory():
            raise SpmdError(
                f"{cause}. Inputs of {format_size(size)} are too large to run here. Pass a smaller --input."
            )
        print(f"{cause}. It runs once on real tensors.", file=sys.stderr)
        self.model = self.load(real=True)

    def plan(self) -> Plan:
        return explanation.plan_of(self.executor)

    def fit(self, limit: int, optimizer_states: int) -> Plan:
        """Return the plan for the fewest ranks that need at most `limit` bytes each."""
        if not (run := self.executor.only_graph):
            fit_ranks.fit(functools.partial(self._need_of_call, optimizer_states), limit, self.options)
            return self.plan()
        # A graph of plain tensors is the same on every mesh, so it is planned again without being traced again.
        planner = Planner(run.planner.joint, run.planner.roles, self.options)
        mesh = fit_ranks.fit(functools.partial(fit_ranks.need_of_graph, planner, optimizer_states), limit, self.options)
        split = planner.choose_split(mesh)
        self.executor.runs = [GraphRun(planner, split, planner.run(split), run.place)]
        return self.plan()

    def _need_of_call(self, optimizer_states: int, ranks: int) -> Need:
        """Record the call again, on `ranks`."""
        shard = self.options.shard
        mesh = fit_ranks.least_surface(ranks, self.executor.input_shape, shard) if shard else (ranks,)
        try:
            self.executor = self._record(dataclasses.replace(self.options, mesh=mesh, only_counts_ranks=not shard))
        except OverBudget as error:
            return Need(
                mesh, error.least + optimizer_states * self.executor.trained_bytes_per_rank, is_within_budget=False
            )
        return Need(mesh, self.plan().peak_bytes_per_rank + optimizer_states * self.executor.trained_bytes_per_rank)

    def check(self, plan: Plan) -> dict[str, float]:
        """Simulate the ranks of `plan` on real tensors, and return the relative error of each result."""
        ranks, needed = math.prod(plan.mesh), SIMULATION_FACTOR * plan.peak_bytes_one_device
        if ranks > MAX_SIMULATED_RANKS:
            raise SpmdError(
                f"--check simulates at most {MAX_SIMULATED_RANKS} ranks, not {ranks:,}. Use a smaller mesh."
            )
        if needed > _physical_memory():
            raise SpmdError(f"--check would need about {format_size(needed)} of memory. Pass a smaller --input.")
        model, inputs = self.load(real=True)
        inputs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.detach().requires_grad_() if x.is_floating_point() else x, inputs
        )

        options = dataclasses.replace(self.options, memory_budget=None, inductor={"fallback_random": True})
        options = dataclasses.replace(options, mesh=plan.mesh, only_counts_ranks=False)
        has_chosen_moves = not all(move.pinned for move in plan.moves)  # which only the search would find again
        has_main_input = any(x.shape == plan.input_shape for x in tensors_in(inputs))
        if None not in plan.shard and not has_chosen_moves and has_main_input:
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

    def nodes_after(self, name: str, rank: int) -> tuple[Node, ...]:
        """Describe the nodes of the call's graphs after the pass `name`."""
        nodes: list[Node] = []
        for number, run in enumerate(segments.segments_of(self.executor), 1):
            if isinstance(run, GraphRun):
                prefix = "" if self.executor.only_graph else f"{number}:"
                nodes += segments.renamed_nodes(_graph_after(run.planner, run.split, name, rank), prefix)
        return tuple(nodes)


def _graph_after(planner: Planner, split: Split, name: str, rank: int) -> tuple[Node, ...]:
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


def _physical_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
