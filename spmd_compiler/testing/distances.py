"""Measures how far results of any dtype are apart."""

import math
from collections.abc import Mapping

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.testing.input_copies import widened
from spmd_compiler.testing.results import Results

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
NOTHING = (
    "The model returns no tensor or number, and changes no input or buffer, so there is nothing to compare. "
    "Return what it computes."
)


def compare(got: Results, expected: Results, tolerance: float | None = None) -> dict[str, float]:
    """Return the relative error of each result. Raise AssertionError for the worst, if any is beyond the tolerance."""
    errors = relative_errors(got, expected)
    limits = {name: default_tolerance(want.dtype) for name, want in expected.items()}
    if tolerance is not None:
        limits |= {name: tolerance for name, want in expected.items() if is_inexact(want.dtype)}
    assert_within(errors, limits)
    return errors


def assert_within(errors: Mapping[str, float], limits: Mapping[str, float]) -> None:
    if failures := [(error, name) for name, error in errors.items() if not error <= limits[name]]:
        error, name = max(failures)
        raise AssertionError(
            f"{name} differs from one process by {error:.1e} (tolerance {limits[name]:.1e}); "
            f"{len(failures)} of {len(errors)} results differ."
        )


def relative_errors(got: Results, expected: Results) -> dict[str, float]:
    """Return each result's largest error over its scale. Both sides must have the same names, shapes and dtypes."""
    for name, want in expected.items():
        if (have := got.get(name)) is None:
            raise AssertionError(f"{name} is missing.")
        if (have.shape, have.dtype) != (want.shape, want.dtype):
            raise AssertionError(f"{name} is {have.dtype} {tuple(have.shape)}, not {want.dtype} {tuple(want.shape)}.")
    for name in got.keys() - expected.keys():
        raise AssertionError(f"{name} is a result that one process does not have.")
    if not expected:
        raise SpmdError(NOTHING)
    return {name: peak(distance(got[name], expected[name])) / scale for name, scale in scales(expected).items()}


def scales(results: Results) -> dict[str, float]:
    """Return, for each result, the magnitude that its errors are relative to."""
    largest = {name: peak(_as_floats(value).abs().nan_to_num(0, 0)) for name, value in results.items()}
    # A gradient that cancels to zero is all rounding, so it is judged against the largest one.
    floor = 1e-3 * max((size for name, size in largest.items() if name.endswith(".grad")), default=0)
    return {
        name: max(size, floor if name.endswith(".grad") else 1e-3 * (not name.startswith(("output", "input"))), 1e-30)
        for name, size in largest.items()
    }


def distance(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return each element's error in float64: 0 only for equal ones, and infinite between a number and a NaN."""
    a, b = _as_floats(one), _as_floats(other)
    if not (is_inexact(one.dtype) or is_inexact(other.dtype)):  # float64 cannot tell large integers apart
        return (a - b).abs().clamp(min=1).masked_fill(one.long() == other.long(), 0)
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return (one.dtype in TOLERANCES and torch.equal(one, other)) or not distance(one, other).any()


def peak(x: torch.Tensor) -> float:
    return x.max().item() if x.numel() else 0.0


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def default_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that a dtype is allowed. For float8, that is one step between its numbers."""
    return (TOLERANCES.get(dtype.to_real()) or torch.finfo(dtype).eps) if is_inexact(dtype) else 0


def _as_floats(x: torch.Tensor) -> torch.Tensor:
    return widened(x) if is_inexact(x.dtype) else x.double()
