"""The model that the command examines: its plan, the ranks that it needs, its graphs, and its check."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from spmd_compiler.cli.deviceless import with_gpu_calls_ignored
from spmd_compiler.cli.model_file import Model
from spmd_compiler.cost import memory
from spmd_compiler.cost.optimizers import StepMemory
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
from spmd_compiler.plans.stand_ins import Holdings
from spmd_compiler.plans.summary import describe_nodes
from spmd_compiler.testing.comparison import simulate
from spmd_compiler.torch_private import pytree

MAX_SIMULATED_RANKS = 64
SIMULATION_FACTOR = 20  # times one device's peak: the simulator keeps every value, in float64
RECORDED_SPLITS = 2  # of each size, for a call that must be recorded anew for each
STEP_FACTOR = 100  # a step is taken to need this many times the memory of its inputs


class Subject:
    """Records one call of a model. `load` reads the model, with real tensors if it is passed `real=True`."""

    def __init__(self, load: Callable[..., Model], options: Options, for_fit: bool) -> None:
        self.load, self.options, self.model = load, options, load()
        self._recorded: DryRunExecutor  # the last call that `fit` has tried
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

    def plan(self, optimizer: str) -> Plan:
        return explanation.plan_of(self.executor, optimizer)

    @property
    def is_trained(self) -> bool:
        """Whether any weight gets a gradient."""
        run = self.executor.only_graph
        return bool(memory.trained_bytes(run.program) if run else self.executor.trained)

    @property
    def is_in_eval_mode(self) -> bool:
        """Whether it has weights, and every module that holds some is in eval mode."""
        holders = [each for each in Holdings(*self.model).modules if list(each.parameters(recurse=False))]
        return bool(holders) and not any(each.training for each in holders)

    def fit(self, limit: int, optimizer: str) -> Need:
        """Return the need on the fewest ranks that fit `limit` bytes each, or else the least need that was found."""
        return fit_ranks.fit(self._needs(self.options, optimizer), limit)

    def fit_with(self, changes: Mapping[str, Any], limit: int, optimizer: str, most: int) -> Need | None:
        """Return a need that fits with these changes to the options, on up to `most` ranks, if there is one."""
        needs_on = self._needs(dataclasses.replace(self.options, **changes), optimizer)
        with contextlib.suppress(SpmdError):
            need = fit_ranks.fit(lambda ranks: itertools.islice(needs_on(ranks), 1), limit, most)
            return need if need.fits(limit) else None
        return None

    def adopt(self, need: Need) -> None:
        """Make the split of a need, which `fit` has found, that of the plan."""
        if run := self.executor.only_graph:
            planner = Planner(run.planner.joint, run.planner.roles, self.options)
            self.executor.runs = [GraphRun(planner, need.split, planner.run(need.split), run.place)]
        else:
            self.executor = self._recorded

    def _needs(self, options: Options, optimizer: str) -> Callable[[int], Iterator[Need]]:
        machine = options.machine_on(torch.device("cpu"))

        def need(split: Split, step: StepMemory, is_within_budget: bool) -> Need:
            weights = 0 if options.sharded_weights else step.at_update(optimizer, machine) - step.others
            edges = 0 if options.sharded_io else step.others
            return Need(split, step.peak_with(optimizer, machine), is_within_budget, weights, edges)

        if not (run := self.executor.only_graph):
            return lambda ranks: (need(each, *self._memory_of_call(each, options)) for each in self._splits(ranks))
        # A graph of plain tensors is the same on every mesh, so it is planned again without being traced again.
        planner = Planner(run.planner.joint, run.planner.roles, options)
        measure = functools.partial(explanation.step_memory_of_graph, self.executor, options=options)
        return lambda ranks: (
            need(each, *fit_ranks.memory_of_graph(planner, each, measure))
            for each in fit_ranks.splits_of_graph(planner, ranks)
        )

    def _splits(self, ranks: int) -> list[Split]:
        """List the splits to try for a call that is not one graph. One without `dims` leaves the choice to the call."""
        splits = fit_ranks.splits_by_shape(ranks, self.executor.input_shape, self.options.shard)
        return ([] if self.options.shard else [Split((ranks,))]) + splits[:RECORDED_SPLITS]

    def _memory_of_call(self, split: Split, options: Options) -> tuple[StepMemory, bool]:
        """Record the call again. Return its memory, and whether that is within `memory_budget`."""
        try:
            executor = self._record(_on(split, options))
        except OverBudget as error:
            return StepMemory(error.least, 0, (), 0), False
        step = segments.step_memory_of_runs(executor)
        if options is self.options:
            self._recorded = executor
        return step, step.peak <= (options.memory_budget or math.inf)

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


def _on(split: Split, options: Options) -> Options:
    return dataclasses.replace(options, mesh=split.mesh, shard=split.dims, only_counts_ranks=split.dims is None)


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
