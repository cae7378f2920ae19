"""The model that the command examines: its plan, the ranks that it needs, and its check."""

import dataclasses
import functools
import sys
from collections.abc import Callable

from spmd_compiler.cli import inspection
from spmd_compiler.cli.deviceless import with_gpu_calls_ignored
from spmd_compiler.cli.model_file import Model
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.errors import NeedsValues, OverBudget, SpmdError
from spmd_compiler.executors.dry_run import DryRunExecutor, GraphRun
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.options.parse import Options
from spmd_compiler.planner import fit_ranks
from spmd_compiler.planner.fit_ranks import Need
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.plans import explanation, segments
from spmd_compiler.plans.plan import Node
from spmd_compiler.plans.report import Plan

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
        if STEP_FACTOR * size > inspection.physical_memory():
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
        """Simulate the ranks of `plan`, and return the relative error of each result."""
        return inspection.check_model(lambda: self.load(real=True), plan, self.options)

    def nodes_after(self, name: str, rank: int) -> tuple[Node, ...]:
        """Describe the nodes of the call's graphs after the pass `name`."""
        nodes: list[Node] = []
        for number, run in enumerate(segments.segments_of(self.executor), 1):
            if isinstance(run, GraphRun):
                prefix = "" if self.executor.only_graph else f"{number}:"
                nodes += segments.renamed_nodes(inspection.nodes_after(run.planner, run.split, name, rank), prefix)
        return tuple(nodes)
