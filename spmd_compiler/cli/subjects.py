"""What the command asks of a model, which may be one graph or several."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable

from spmd_compiler.cli import inspection
from spmd_compiler.cli.deviceless import with_gpu_calls_ignored
from spmd_compiler.cli.model_file import Model
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.errors import NeedsValues, OverBudget, SpmdError
from spmd_compiler.executors.dry_run import GraphRun, RecordingTeam
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.options.parse import Options
from spmd_compiler.planner import fit_ranks
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.plans import explanation, segments
from spmd_compiler.plans.plan import Node, Plan
from spmd_compiler.plans.summary import summarize

Load = Callable[..., Model]  # it takes `real`
STEP_FACTOR = 100  # a step is taken to need this many times its inputs


class OneGraph:
    def __init__(self, load: Load, planner: Planner) -> None:
        self.load, self.planner = load, planner

    def plan(self, mesh: tuple[int, ...] | None = None) -> Plan:
        self.split = self.planner.choose_split(mesh or self.planner.choose_mesh(2))
        return summarize(self.planner.run(self.split))

    def fit(self, limit: int, optimizer_states: int) -> Plan:
        return self.plan(fit_ranks.fit(self.planner, limit, optimizer_states))

    def check(self, plan: Plan) -> dict[str, float]:
        return inspection.check_model(lambda: self.load(real=True), plan, self.split, self.planner.options)

    def nodes_after(self, name: str, rank: int) -> tuple[Node, ...]:
        return inspection.nodes_after(self.planner, self.split, name, rank)


class SeveralGraphs:
    def __init__(self, load: Load, model: Model, options: Options, team: RecordingTeam) -> None:
        self.load, self.model, self.options, self.team = load, model, options, team

    def plan(self) -> Plan:
        return segments.summarize_runs(self.team)

    def fit(self, limit: int, optimizer_states: int) -> Plan:
        peaks: dict[int, int] = {}
        for ranks in fit_ranks.COUNTS:
            if peaks and peaks[1] > ranks * limit and ranks < fit_ranks.COUNTS[-1]:
                continue
            shard = self.options.shard
            mesh = fit_ranks.least_surface(ranks, self.team.input_shape, shard) if shard else (ranks,)
            self.options = dataclasses.replace(self.options, mesh=mesh, only_counts_ranks=not shard)
            try:
                self.team = with_gpu_calls_ignored(lambda: explanation.record(*self.model, self.options))
                plan = self.plan()
                peaks[ranks] = plan.peak_bytes_per_rank + optimizer_states * plan.trained_bytes_per_rank
                if peaks[ranks] <= limit:
                    return plan
            except OverBudget as error:
                peaks[ranks] = error.least + optimizer_states * self.team.trained_bytes_per_rank
            if ranks > 8 and peaks[ranks] > fit_ranks.WORTHWHILE * peaks.get(ranks // 2, math.inf):
                break
        raise fit_ranks.no_fit(peaks, limit, self.options)

    def check(self, plan: Plan) -> dict[str, float]:
        return inspection.check_model(lambda: self.load(real=True), plan, None, self.options)

    def nodes_after(self, name: str, rank: int) -> tuple[Node, ...]:
        """Those of the graphs."""
        return tuple(
            node
            for number, run in enumerate(segments.segments_of(self.team), 1)
            if isinstance(run, GraphRun)
            for node in segments.renamed_nodes(inspection.nodes_after(run.planner, run.split, name, rank), f"{number}:")
        )


def examine(load: Load, options: Options, for_fit: bool) -> OneGraph | SeveralGraphs:
    try:
        model, planned = _planned(load, options)
    except OverBudget:  # several graphs cannot be traced without a mesh, and this one was only a guess
        if not for_fit:
            raise
        model, planned = _planned(load, dataclasses.replace(options, memory_budget=None))
    return OneGraph(load, planned) if isinstance(planned, Planner) else SeveralGraphs(load, model, options, planned)


def _planned(load: Load, options: Options) -> tuple[Model, Planner | RecordingTeam]:
    model = load()
    try:
        return model, with_gpu_calls_ignored(lambda: explanation.trace(*model, options))
    except NeedsValues as error:
        cause, size = str(error).partition(". ")[0], sum(x.nbytes for x in tensors_in(model[1]))
        if STEP_FACTOR * size > inspection.physical_memory():
            raise SpmdError(
                f"{cause}. Inputs of {format_size(size)} are too large to run here. Pass a smaller --input."
            ) from error
        print(f"{cause}. It runs once on real tensors.", file=sys.stderr)
        model = load(real=True)
        return model, with_gpu_calls_ignored(lambda: explanation.record(*model, options))
