"""`check`: compares simulated ranks with one eager process."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.simulated import SimulatedExecutor
from spmd_compiler.options.parse import Options, parse_options, wants_sharded
from spmd_compiler.plans import stand_ins, weight_layouts
from spmd_compiler.plans.report import Plan
from spmd_compiler.plans.segments import summarize_runs
from spmd_compiler.testing.distances import NOTHING, compare
from spmd_compiler.testing.results import Results
from spmd_compiler.testing.rounding import judge
from spmd_compiler.testing.steps import Outcome, Step

DOUBLE_TOLERANCE = 1e-6  # for a model that is known to amplify rounding
NO_OPS = "The model ran no tensor op, so there is nothing to check."


@dataclass(frozen=True)
class Report:
    """The result of a check that passed."""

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
    halo_depth: int | None = None,
) -> Report:
    """Run `model(*inputs)` forward and backward on simulated ranks, and compare the results with one eager process.

    The model runs as under `spmd_compiler.compile`, but without Inductor. Random ops draw eager mode's numbers, as
    under `fallback_random`, so that they can be compared. Neither the model nor the inputs are changed.

    Args:
        model: A module or a function.
        *inputs: Its arguments, with real tensors.
        mesh: The shape of the simulated mesh, or a number of ranks.
        shard: For each mesh axis, the dimension of the main input that it splits. By default, the cheapest.
        strict: Raise, instead of warning, where an op without a sharding rule gathers a sharded tensor.
        tolerance: The largest relative error. By default, a small multiple of eager mode's own against float64.
        dtensors: Keep the inputs and outputs sharded, as DTensors are.
        calls: The number of forwards. Each finds the state that the last has left, and one backward runs through all.
        weights: "replicated", or "sharded" to divide them as `shard_weights` does.
        halo_depth: The most layers that one halo exchange serves, as for the backend.

    Returns:
        A `Report`, with the plan that ran and the error of each result.

    Raises:
        AssertionError: An output, gradient or buffer differs from that of one process.

    Example:
        >>> report = check(torch.nn.Conv2d(3, 8, 3), torch.randn(1, 3, 16, 33), mesh=3, shard=-1)
        >>> max(report.errors.values()) < 1e-5
        True
    """
    if type(calls) is not int or calls < 1:
        raise SpmdError(f"calls={calls!r} must be a number, 1 or more.")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise SpmdError(f"tolerance={tolerance!r} must be a relative error of 0 or more, such as 1e-4.")
    given = {"mesh": mesh, "shard": shard, "strict": strict, "halo_depth": halo_depth}
    options = parse_options(given | {"fallback_random": True})
    options = dataclasses.replace(options, sharded_io=dtensors, sharded_weights=wants_sharded(weights))
    return simulate(model, inputs, options, tolerance, calls)


def simulate(
    model: Callable[..., Any], inputs: Sequence[Any], options: Options, tolerance: float | None = None, calls: int = 1
) -> Report:
    """Do what `check` does, with parsed options."""
    if options.sharded_io:  # the parts of a DTensor are not expanded
        inputs = stand_ins.copied(inputs, lambda x: x.contiguous() if _is_expanded(x) else x)
    step = Step(model, inputs, calls)
    eager = step.run()
    got, plan = _run_on_ranks(step, options, wide=False)
    if tolerance is None:  # a run in float64 sets the limits
        errors, is_doubtful = judge(got, eager, step)
    else:
        errors, is_doubtful = compare(got, eager.results, tolerance), False
    if eager.is_empty:
        raise SpmdError(NOTHING)
    if is_doubtful and (wide := _both_in_float64(step, options)):
        try:
            errors = judge(*wide, step, DOUBLE_TOLERANCE, wide=True)[0]
        except AssertionError as error:
            raise AssertionError(f"In float64, {error}") from None
        return Report(plan, errors, in_float64=True)
    return Report(plan, errors)


def _is_expanded(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and 0 in x.stride()


def _run_on_ranks(step: Step, options: Options, wide: bool) -> tuple[Results, Plan]:
    """Run the step on simulated ranks, in float64 if `wide`."""
    executor = SimulatedExecutor(dataclasses.replace(options, sharded_io=False, sharded_weights=False))
    outcome = step.run(lambda function: weight_layouts.wrap(executor, function, options), wide)
    if not executor.runs:
        raise SpmdError(NO_OPS)
    return outcome.results, summarize_runs(executor)


def _both_in_float64(step: Step, options: Options) -> tuple[Results, Outcome] | None:
    """Run both sides in float64, where a fault cannot hide in rounding. None if the model insists on its dtypes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they have been given once
        try:
            eager = step.run(wide=True)
        except Exception:
            return None
        try:
            return _run_on_ranks(step, options, wide=True)[0], eager
        except SpmdError:  # such as a fallback that only float64 needs
            return None
