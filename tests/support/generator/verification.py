"""Runs a case on simulated ranks, and checks its results and its plan."""

import contextlib
import dataclasses
import warnings

import torch

from generator import gathers, plans
from generator.case import MACHINES, RETURN, example_arguments, run_step
from generator.oracle import assert_equal
from generator.shrinking import kind_of
from generator.simulated_dtensors import DTensorExecutor, full_tensor
from spmd_compiler.errors import GraphBreak, OverBudget, SpmdError
from spmd_compiler.executors.dry_run import GraphRun
from spmd_compiler.executors.simulated import SimulatedExecutor
from spmd_compiler.frontend.recording import recorded, recorded_as_one_graph
from spmd_compiler.options.parse import parse_options
from spmd_compiler.plans import weight_layouts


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
    return keywords | {"machine": MACHINES.get(case.machine, case.machine)}


def stance_of(case):
    return torch.compiler.set_stance("force_eager") if case.mode == "ops" else contextlib.nullcontext()


def verify(case, allow_excuses=False, allow_known_gathers=False):
    """Run the case on simulated ranks, and raise unless they match one eager process and gather only what they must.

    With `allow_excuses`, return None instead of raising an error that `is_excused` accepts. Nothing has been compared
    then, so the caller must limit how often that happens. With `allow_known_gathers`, the faults in
    `gathers.KNOWN_FAULTS` are listed in the result instead of being raised. The values are compared all the same.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            got, programs = simulate_case(case)
        except Exception as error:
            if allow_excuses and is_excused(case, error):
                return None
            raise
        expected = simulate_case(case.but(mesh=(1,) * len(case.mesh)))[0] if case.own_random else run_step(case)
        is_weak = assert_equal(case, got, expected)
    known_gathers = gathers.find_known_faults(programs)
    if known_gathers and not allow_known_gathers:
        raise gathers.KnownGather("; ".join(sorted(known_gathers)))
    return Findings(plans.coverage(programs), plans.count_ops(programs), is_weak, known_gathers)


def is_excused(case, error, backend="aot_eager", device="cpu"):
    """Say whether plain `torch.compile` fails in the same way, or fails where we refuse.

    The error for a write to an earlier graph's input, a known departure, is excused too.
    """
    is_written_later = case.mode == "compile" or (case.mode == "graph" and case.calls > 1)
    if is_written_later and "modified by an inplace operation" in str(error):
        return True  # a graph's backward may read any of its inputs, where eager mode has kept a result
    torch.compiler.reset()
    case = case.but(order=min(case.order, 1))  # it has no second derivatives at all
    options = {"fallback_random": True} if backend == "inductor" else None
    try:
        got = run_step(case, lambda module: torch.compile(module, backend=backend, options=options), device)
        assert_equal(case, got, run_step(case, device=device), device)
    except Exception as theirs:
        if " differs by " in str(error):
            return str(theirs).split()[:3] == str(error).split()[:3]  # in the same result
        if str(error) and str(error) in str(theirs):  # Dynamo wraps the errors of shape functions
            return True
        both_refuse = type(error) is SpmdError and not isinstance(theirs, AssertionError)
        return both_refuse or kind_of(theirs) == kind_of(error)
    return False


def simulate_case(case):
    """Run a step of the case on simulated ranks. Return its results by name, and the programs that were planned."""
    torch.compiler.reset()
    options = dataclasses.replace(parse_options(keywords_of(case)), sharded_weights=case.sharded_weights)
    if case.mode == "graph":
        with contextlib.suppress(GraphBreak):
            return _as_bare_backend(case, options)
    executor_type = DTensorExecutor if RETURN in case.lines else SimulatedExecutor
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

    with stance_of(case):
        results = run_step(case, wrap, place=place, full_tensor=full_tensor)
    return results, [run.program if isinstance(run, GraphRun) else run.op.program for run in executor.runs]


def _as_bare_backend(case, options):
    def run(budget):
        executor = SimulatedExecutor(dataclasses.replace(options, memory_budget=budget))
        results = run_step(case, lambda module: recorded_as_one_graph(executor, module))
        return results, [run.program for run in dict.fromkeys(executor.runs)]

    try:
        return run(case.budget and 1)
    except OverBudget as error:
        return run(int(error.least * case.budget))
