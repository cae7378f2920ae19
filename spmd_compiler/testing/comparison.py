"""Compare simulated ranks with one eager process."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.errors import GraphBreak, SpmdError
from spmd_compiler.executors.simulated import SimulatedTeam, report_unless_drawn
from spmd_compiler.executors.simulator import Simulator
from spmd_compiler.frontend.capture import compile_joint
from spmd_compiler.options.parse import Options, parse_options, wants_sharded
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.joint_graphs import Halves
from spmd_compiler.planner.search import Split
from spmd_compiler.plans import stand_ins, weight_layouts
from spmd_compiler.plans.plan import Plan
from spmd_compiler.plans.segments import summarize_runs
from spmd_compiler.plans.summary import summarize
from spmd_compiler.testing.distances import NOTHING, compare
from spmd_compiler.testing.results import Results
from spmd_compiler.testing.rounding import judge
from spmd_compiler.testing.steps import Outcome, Step
from spmd_compiler.torch_private import subclasses

DOUBLE_TOLERANCE = 1e-6  # for a model that is known to amplify rounding
NO_OPS = "The model ran no tensor op, so there is nothing to check."
OnRanks = Callable[[Step, bool], tuple[Results, Plan]]  # it takes whether to run in float64


@dataclass(frozen=True)
class Report:
    """A check that passed."""

    plan: Plan
    errors: dict[str, float]  # for each output, gradient and buffer, relative to its largest element
    in_float64: bool = False  # whether the errors are those of a second check, as the model amplifies rounding


def check(
    model: Callable[..., Any],
    *inputs: Any,
    mesh: DeviceMesh | Sequence[int] | int = (2,),
    shard: Sequence[int] | int | None = None,
    strict: bool = False,
    tolerance: float | None = None,
    dtensors: bool = False,
    calls: int = 1,
    weights: str = "replicated",
) -> Report:
    """Run `model(*inputs)` forward and backward on simulated ranks, and raise AssertionError unless outputs,
    gradients and buffers equal those of one eager process. Neither the model nor the inputs are changed.

    Without a `tolerance`, an error may be a small multiple of eager's own, against a run in float64.
    Random ops draw eager mode's numbers here, as under Inductor's `fallback_random`, so that they can be compared.
    With `dtensors`, inputs and outputs are split as DTensors are. With several `calls`, each finds the state that the
    last has left, and one backward runs through all. With `weights="sharded"`, they lie as after `shard_weights`.
    """
    if type(calls) is not int or calls < 1:
        raise SpmdError(f"calls={calls!r} must be a number, 1 or more.")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise SpmdError(f"tolerance={tolerance!r} must be a relative error of 0 or more, such as 1e-4.")
    options = parse_options({"mesh": mesh, "shard": shard, "strict": strict, "fallback_random": True})
    options = dataclasses.replace(options, sharded_weights=wants_sharded(weights))
    if not (dtensors or calls > 1 or subclasses.dynamo_is_off()):
        with contextlib.suppress(GraphBreak):
            return simulate_and_compare(model, inputs, options, tolerance, weigh_rounding=True)
    options = dataclasses.replace(options, sharded_edges=dtensors)
    return simulate_calls(model, inputs, options, tolerance, calls, weigh_rounding=True)


def simulate_calls(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    options: Options,
    tolerance: float | None = None,
    calls: int = 1,
    weigh_rounding: bool = False,
) -> Report:
    """As `spmd_compiler.compile` runs a model: in any number of graphs, and op by op between them."""

    def on_ranks(step: Step, wide: bool) -> tuple[Results, Plan]:
        team = SimulatedTeam(dataclasses.replace(options, sharded_edges=False, sharded_weights=False))
        outcome = step.run(lambda function: weight_layouts.wrap(team, function, options), team.end_forward, wide)
        if not team.runs:
            raise SpmdError(NO_OPS)
        return outcome.results, summarize_runs(team)

    if options.sharded_edges:  # the parts of a DTensor are not expanded
        inputs = stand_ins.copied(inputs, lambda x: x.contiguous() if _is_expanded(x) else x)
    return _verify(Step(model, inputs, calls), on_ranks, tolerance, weigh_rounding)


def simulate_and_compare(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    options: Options,
    tolerance: float | None = None,
    tracer: Callable[..., Callable[..., Any]] = compile_joint,
    split: Split | None = None,
    weigh_rounding: bool = False,
) -> Report:
    """As one graph. With `weigh_rounding` and no `tolerance`, a float64 run sets the limits, and else the types do."""

    def on_ranks(step: Step, wide: bool) -> tuple[Results, Plan]:
        plans = []

        def simulate(joint: fx.GraphModule, roles: InputRoles) -> Halves:
            planner = pipeline.Planner(joint, roles, options)
            program = planner.run(split) if split else planner.partition(planner.choose_mesh(2))
            plans.append(summarize(program))
            report_unless_drawn(plans[-1].fallbacks, program, options.strict)
            simulator = Simulator(program)
            return simulator.forward, simulator.backward

        outcome = step.run(lambda function: tracer(function, options, simulate), wide=wide)
        if not plans:
            raise SpmdError(NO_OPS)
        return outcome.results, plans[0]

    return _verify(Step(model, inputs), on_ranks, tolerance, weigh_rounding)


def run_step(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    wrap: Callable[[Any], Callable[..., Any]],
    calls: int = 1,
    before_backward: Callable[[], None] = lambda: None,
) -> Results:
    """The forwards and one backward on copies, with every result by name."""
    return Step(model, inputs, calls).run(wrap, before_backward).results


def _is_expanded(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and 0 in x.stride()


def _verify(step: Step, on_ranks: OnRanks, tolerance: float | None, weigh_rounding: bool) -> Report:
    eager = step.run()
    got, plan = on_ranks(step, False)
    if weigh_rounding and tolerance is None:
        errors, is_doubtful = judge(got, eager, step)
    else:
        errors, is_doubtful = compare(got, eager.results, tolerance), False
    if eager.is_empty:
        raise SpmdError(NOTHING)
    if is_doubtful and (wide := _both_in_float64(step, on_ranks)):
        try:
            errors = judge(*wide, step, DOUBLE_TOLERANCE, wide=True)[0]
        except AssertionError as error:
            raise AssertionError(f"In float64, {error}") from None
        return Report(plan, errors, in_float64=True)
    return Report(plan, errors)


def _both_in_float64(step: Step, on_ranks: OnRanks) -> tuple[Results, Outcome] | None:
    """A fault can hide in much rounding, and float64 has less. None if the model insists on its types."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they have been given once
        try:
            eager = step.run(wide=True)
        except Exception:
            return None
        try:
            return on_ranks(step, True)[0], eager
        except SpmdError:  # such as a fallback that only float64 needs
            return None
