"""Runs a case on simulated ranks, and checks its results and its plan."""

import contextlib
import dataclasses
import re
import warnings

import torch

from generator import gathers, plans
from generator.case import MACHINES, RETURN
from generator.oracle import assert_equal
from generator.running import example_arguments, run_step
from generator.simulated_dtensors import DTensorExecutor, full_tensor, viewing_by_alias
from spmd_compiler.errors import GraphBreak, OverBudget, SpmdError
from spmd_compiler.executors.dry_run import GraphRun
from spmd_compiler.executors.simulated import SimulatedExecutor
from spmd_compiler.frontend.capture import through_dynamo
from spmd_compiler.frontend.gathering import GatheringGraph
from spmd_compiler.frontend.inputs import classify_inputs, has_random_ops
from spmd_compiler.frontend.plain_stages import PlainStages
from spmd_compiler.frontend.recording import recorded, recorded_as_one_graph
from spmd_compiler.options.parse import parse_options
from spmd_compiler.plans import weight_layouts
from spmd_compiler.torch_private import dynamo

BREAKS_THE_GRAPH = re.compile(r"hook|retain_grad|autograd|\.data|Parameter|self\.fails|random_\(")


@dataclasses.dataclass
class Findings:
    """What `verify` found out about a case that passed."""

    covered: set  # the rules and exchanges that ran sharded
    ops: int  # the number of ATen ops in the forward and the backward
    is_weak: bool  # whether rounding alone could explain any value of some result
    known_gathers: set  # the names of those `gathers.KNOWN_FAULTS` that the plan has


def keywords_of(case):
    """Translate a case into the options of `spmd_compiler.compile`."""
    keywords = {"mesh": case.mesh, "shard": case.shard, "kernels": case.kernels, "fallback_random": not case.own_random}
    return keywords | {"machine": MACHINES.get(case.machine, case.machine), "halo_depth": case.halo_depth}


def stance_of(case):
    return torch.compiler.set_stance("force_eager") if case.mode == "ops" else contextlib.nullcontext()


def verify(case, allow_known_gathers=False):
    """Run the case on simulated ranks, and raise unless they match one eager process and gather only what they must.

    With `allow_known_gathers`, the faults in `gathers.KNOWN_FAULTS` are listed in the result instead of being raised.
    The values are compared all the same.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got, programs = simulate_case(case)
        expected = simulate_case(case.but(mesh=(1,) * len(case.mesh)))[0] if case.own_random else run_step(case)
        is_weak = assert_equal(case, got, expected)
    known_gathers = gathers.find_known_faults(programs)
    if known_gathers and not allow_known_gathers:
        raise gathers.KnownGather("; ".join(sorted(known_gathers)))
    return Findings(plans.coverage(programs), plans.count_ops(programs), is_weak, known_gathers)


def refusal_of(case, error):
    """Name the error if it is one that we raise by design, or return None.

    A graph's backward may read any of its inputs. In a call of `spmd_compiler.compile`, we see a write to one coming
    and keep a copy. Outside, and between the bare backend's graphs, only autograd notices it, afterwards.
    """
    has_several_graphs = case.calls > 1 or BREAKS_THE_GRAPH.search(case.source)
    is_between_calls = case.calls > 1 and any(re.search(r"\w_\(", line) for line in case.before)
    is_outside = RETURN in case.lines or is_between_calls or (case.mode == "graph" and has_several_graphs)
    if is_outside and "modified by an inplace operation" in str(error):
        return "a write outside a call, to an input of a graph whose backward is still to come"
    if "self.fails" in case.source and isinstance(error, SpmdError) and "index out of bounds" in str(error):
        return "an index error in a kernel that the ranks run between different messages"


def simulate_case(case):
    """Run a step of the case on simulated ranks. Return its results by name, and the programs that were planned."""
    torch.compiler.reset()
    options = dataclasses.replace(
        parse_options(keywords_of(case)), sharded_weights=case.sharded_weights, dynamic=case.dynamic
    )
    if case.mode == "graph" and "self.fails" not in case.source:
        with contextlib.suppress(GraphBreak):
            return _as_bare_backend(case, options, recorded_as_one_graph)
    if case.mode == "graph" and not case.sharded_weights:
        with contextlib.suppress(GraphBreak):
            return _as_bare_backend(case, options, _recorded_with_breaks)
    executor_type = DTensorExecutor if case.looks_outside else SimulatedExecutor
    executor = executor_type(dataclasses.replace(options, sharded_weights=False))
    options = dataclasses.replace(options, sharded_io=case.dtensors)

    def wrap(module):
        if not isinstance(executor, DTensorExecutor):
            return weight_layouts.wrap(executor, module, options)
        if case.sharded_weights:
            executor.shard_weights(module, example_arguments(case), options)
        return recorded(executor, module, case.dtensors)

    def place(x):
        return executor.place(x, case.shard) if isinstance(executor, DTensorExecutor) and case.dtensors else x

    with stance_of(case), viewing_by_alias():
        results = run_step(case, wrap, place=place, full_tensor=full_tensor)
    return results, _programs(executor)


def _recorded_with_breaks(executor, model):
    """Wrap `model` as the bare backend does. The result raises `GraphBreak` where that hands a graph to `compile`."""

    def backend(module, examples):
        if PlainStages(module, examples).must_run_op_by_op:
            raise GraphBreak
        if not (classify_inputs(module, examples).has_start or has_random_ops(module)):
            return module.forward
        return GatheringGraph(module, examples, executor).compile(examples)

    return dynamo.allowing_graph_breaks()(through_dynamo(model, backend=backend))


def _as_bare_backend(case, options, record):
    def run(budget):
        executor = SimulatedExecutor(dataclasses.replace(options, memory_budget=budget))
        results = run_step(case, lambda module: record(executor, module))
        return results, _programs(executor)

    return within_budget(case, run)


def _programs(executor):
    return [run.program if isinstance(run, GraphRun) else run.op.program for run in executor.runs]


def within_budget(case, run):
    """Call `run` with the case's multiple of the least budget that all its graphs need."""
    budget = case.budget and 1
    while True:
        try:
            return run(budget)
        except OverBudget as error:
            if error.least <= budget:
                raise
            budget = int(error.least * case.budget)
