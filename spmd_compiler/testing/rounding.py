"""Tells a rounding error from a fault, by measuring how far other rounding moves eager mode's own results."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import torch

from spmd_compiler.testing import distances
from spmd_compiler.testing.distances import default_tolerance, distance, is_inexact, peak
from spmd_compiler.testing.input_copies import widened
from spmd_compiler.testing.precisions import InFloat64, RandomRounding
from spmd_compiler.testing.results import Results
from spmd_compiler.testing.steps import Outcome, Step

OWN_ERRORS = 3  # our error may be this many times eager's own
TRIAL_ERRORS = 2  # or this many times that of a trial, as eager may have been lucky
TRIALS = 8  # eager runs with random rounding
DOUBTFUL = 2e-2  # in half precision, an error that could hide a fault even if rounding explains it


def measure_error(
    have: torch.Tensor,
    want: torch.Tensor,
    exact: torch.Tensor,
    trials: Iterable[torch.Tensor],
    tolerance: float,
    excuses_nan: bool = False,
) -> tuple[float, float]:
    """Return the absolute error of one result, and the largest error that rounding explains.

    `want` is eager mode's result, and `exact` the best estimate of the true one. `trials` are the results of eager runs
    that round differently, and are read only until they explain the error. An integer, such as an index, may differ
    where it differs in a trial. With `excuses_nan`, so may a float that a trial turns into inf or NaN.
    """
    errors = distance(have, exact).masked_fill(distance(have, want) == 0, 0)
    limit = max(tolerance, OWN_ERRORS * _finite_peak(distance(want, exact)))
    remaining = iter(trials)
    while peak(errors) > limit and (trial := next(remaining, None)) is not None:
        moved = distance(trial, exact)
        if is_inexact(want.dtype):
            limit = max(limit, TRIAL_ERRORS * _finite_peak(moved))
            errors = errors.masked_fill(moved.isinf(), 0) if excuses_nan else errors
        else:
            errors = errors.masked_fill(moved > 0, 0)
    return peak(errors), limit


def judge(
    got: Results, eager: Outcome, step: Step, least: float = 0, wide: bool = False
) -> tuple[dict[str, float], bool]:
    """Raise AssertionError unless rounding explains how `got` differs from the `eager` run of `step`.

    Return each result's relative error, and whether any is so large that it could hide a fault. Relative errors up to
    `least` always pass. `wide` says that both runs had float64 inputs and weights.
    """
    errors = distances.relative_errors(got, eager.results)
    limits = {name: max(_always_allowed(x.dtype), least * is_inexact(x.dtype)) for name, x in eager.results.items()}
    failures, reruns = dict.fromkeys(errors, 0.0), _Reruns(step, eager, wide)
    for name in errors:
        if errors[name] > limits[name]:
            error, limit = reruns.measure(name, got[name])
            limits[name] = max(limits[name], limit)
            failures[name] = max(errors[name], error) if error > limits[name] else 0
    distances.assert_within(failures, limits)
    return errors, max(errors.values()) > (DOUBTFUL if reruns.uses_half() else default_tolerance(torch.float32))


def _always_allowed(dtype: torch.dtype) -> float:
    """Return the relative error that needs no explanation: two units in the last place in half precision."""
    is_half = dtype.to_real() in (torch.float16, torch.bfloat16)
    return 2 * torch.finfo(dtype).eps if is_half else default_tolerance(dtype)


class _Reruns:
    """Repeats the eager run of a step, in float64 and with random rounding. Each run is made when first needed."""

    def __init__(self, step: Step, eager: Outcome, wide: bool) -> None:
        self.step, self.eager, self.wide, self.scales = step, eager, wide, distances.scales(eager.results)
        self.modes = [RandomRounding(seed) for seed in range(TRIALS)]
        self.trials: dict[int, Results] = {}

    def measure(self, name: str, have: torch.Tensor) -> tuple[float, float]:
        """Return the relative error of a result against the float64 run, and how much of it rounding explains."""
        want, scale = self.eager.results[name], self.scales[name]
        self._trial(0)  # records the dtypes that the step uses
        exact, dtypes = self.in_float64.get(name), self.modes[0].dtypes
        if is_inexact(want.dtype):
            # A float32 gradient under autocast is a half-precision one, cast back.
            fitting = [dtype for dtype in dtypes if distances.are_equal(_rounded(want, dtype), widened(want))]
            tolerance = max(map(default_tolerance if exact is None else _always_allowed, [want.dtype, *fitting]))
            trials = self._trials_of(name) if dtypes - {torch.float64} else ()
            error, limit = measure_error(have, want, want if exact is None else exact, trials, tolerance * scale)
        else:
            # Only in half precision may rounding change an index or a mask.
            others = itertools.chain([want if exact is None else exact], self._trials_of(name))
            error, limit = measure_error(have, want, want, others if self.uses_half() else (), 0)
        return error / scale, limit / scale

    def uses_half(self) -> bool:
        """Say whether the runs so far have shown a floating-point type narrower than float32."""
        dtypes = self.modes[0].dtypes | {x.dtype.to_real() for x in self.eager.results.values() if is_inexact(x.dtype)}
        return any(dtype.itemsize < 4 for dtype in dtypes)

    @functools.cached_property
    def in_float64(self) -> Results:
        return self._run(InFloat64(self.modes[0]), wide=True)

    def _trials_of(self, name: str) -> Iterator[torch.Tensor]:
        for number in range(TRIALS):
            if name in (results := self._trial(number)):
                yield results[name]

    def _trial(self, number: int) -> Results:
        if number not in self.trials:
            self.trials[number] = self._run(self.modes[number], self.wide)
        return self.trials[number]

    def _run(self, mode: InFloat64 | RandomRounding, wide: bool) -> Results:
        """Run the step under `mode`. A run that fails or gets other random numbers has no results to excuse with."""
        with contextlib.suppress(Exception):
            outcome, own = self.step.run(wide=wide, mode=mode), self.eager.results
            if torch.equal(outcome.rng_state, self.eager.rng_state):
                return {name: x for name, x in outcome.results.items() if name in own and x.shape == own[name].shape}
        return {}


def _rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    x = widened(x)
    return torch.complex(_rounded(x.real, dtype), _rounded(x.imag, dtype)) if x.is_complex() else x.to(dtype).double()


def _finite_peak(x: torch.Tensor) -> float:
    """Return the largest finite element, so that an overflow in one element excuses no other."""
    return peak(x[x < math.inf])
