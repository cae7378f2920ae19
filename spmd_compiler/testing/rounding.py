"""Tells rounding from faults, by what rounding does to one eager process."""

from __future__ import annotations

import contextlib
import functools
import math

import torch

from spmd_compiler.testing import distances
from spmd_compiler.testing.distances import default_tolerance, distance, is_inexact, peak
from spmd_compiler.testing.input_copies import widened
from spmd_compiler.testing.precisions import InFloat64, RandomRounding
from spmd_compiler.testing.results import Results
from spmd_compiler.testing.steps import Outcome, Step

OWN_ERRORS = 3  # our error may be this many times eager's own
TRIAL_ERRORS = 2  # or this many times that of a run with random rounding, as eager may have been lucky
TRIALS = 8
DOUBTFUL = 2e-2  # in half precision, an error that could hide a fault even if rounding explains it


def judge(
    got: Results, eager: Outcome, step: Step, least: float = 0, wide: bool = False
) -> tuple[dict[str, float], bool]:
    """The relative errors, and whether any is doubtful. Raises AssertionError for one that rounding does not explain.

    Errors up to `least` need no explanation. `wide` says how the step was run.
    """
    errors = distances.relative_errors(got, eager.results)
    limits = {name: max(_always_allowed(x.dtype), least * is_inexact(x.dtype)) for name, x in eager.results.items()}
    measured, yardstick = dict(errors), _Yardstick(step, eager, wide)
    for name in sorted(errors, key=errors.__getitem__, reverse=True):
        if errors[name] > limits[name]:
            measured[name], limit = yardstick.measure(name, got[name])
            limits[name] = max(limits[name], limit)
    if failures := {name for name in errors if measured[name] > limits[name]}:
        shown = {name: max(errors[name], measured[name]) if name in failures else 0 for name in errors}
        distances.assert_within(shown, limits)
    worst = max(errors.values())
    return errors, worst > (DOUBTFUL if yardstick.uses_half() else default_tolerance(torch.float32))


def _always_allowed(dtype: torch.dtype) -> float:
    """Two steps between half-precision numbers, and for other types the default."""
    is_half = dtype.to_real() in (torch.float16, torch.bfloat16)
    return 2 * torch.finfo(dtype).eps if is_half else default_tolerance(dtype)


class _Yardstick:
    """More eager runs of a step, each made when it is first needed."""

    def __init__(self, step: Step, eager: Outcome, wide: bool) -> None:
        self.step, self.eager, self.wide, self.scales = step, eager, wide, distances.scales(eager.results)
        self.modes = [RandomRounding(seed) for seed in range(TRIALS)]
        self.trials: dict[int, Results] = {}

    def measure(self, name: str, have: torch.Tensor) -> tuple[float, float]:
        """The result's error against the float64 run, and how much of it rounding explains."""
        want, scale = self.eager.results[name], self.scales[name]
        self._trial(0)
        exact, types = self.in_float64.get(name), self.modes[0].types
        differs = distance(have, want) > 0
        if not is_inexact(want.dtype):
            return self._unexplained_choices(name, have, differs) / scale, 0
        # A float32 gradient under autocast is a half-precision one, cast back.
        fitting = [dtype for dtype in types if distances.are_equal(_rounded(want, dtype), widened(want))]
        limit = max(map(default_tolerance if exact is None else _always_allowed, [want.dtype, *fitting]))
        exact = want if exact is None else exact
        error = peak(distance(have, exact)[differs]) / scale
        limit = max(limit, OWN_ERRORS * _finite_peak(distance(want, exact)) / scale)
        for number in range(TRIALS if types - {torch.float64} else 0):
            if error > limit and (trial := self._trial(number).get(name)) is not None:
                limit = max(limit, TRIAL_ERRORS * _finite_peak(distance(trial, exact)) / scale)
        return error, limit

    def uses_half(self) -> bool:
        """As far as the runs so far have shown."""
        types = self.modes[0].types | {x.dtype.to_real() for x in self.eager.results.values() if is_inexact(x.dtype)}
        return any(dtype.itemsize < 4 for dtype in types)

    def _unexplained_choices(self, name: str, have: torch.Tensor, differs: torch.Tensor) -> float:
        """In half precision, an index or a mask may differ where rounding sways one process too."""
        want = self.eager.results[name]
        if self.uses_half():
            for other in (self.in_float64, *map(self._trial, range(TRIALS))):
                differs = differs & (distance(other.get(name, want), want) == 0)
        return peak(distance(have, want)[differs])

    @functools.cached_property
    def in_float64(self) -> Results:
        return self._run(InFloat64(self.modes[0]), wide=True)

    def _trial(self, number: int) -> Results:
        if number not in self.trials:
            self.trials[number] = self._run(self.modes[number], self.wide)
        return self.trials[number]

    def _run(self, mode: InFloat64 | RandomRounding, wide: bool) -> Results:
        """No results if the model cannot run so, or draws other numbers: they would excuse anything."""
        with contextlib.suppress(Exception):
            outcome, own = self.step.run(wide=wide, mode=mode), self.eager.results
            if torch.equal(outcome.draws, self.eager.draws):
                return {name: x for name, x in outcome.results.items() if name in own and x.shape == own[name].shape}
        return {}


def _rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    x = widened(x)
    return torch.complex(_rounded(x.real, dtype), _rounded(x.imag, dtype)) if x.is_complex() else x.to(dtype).double()


def _finite_peak(x: torch.Tensor) -> float:
    """An overflow in one process excuses no other element."""
    return peak(x[x < math.inf])
