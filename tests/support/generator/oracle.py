"""Compares a program's results with eager mode's, by the judge of rounding that `check` uses.

The tolerances are far tighter than `check`'s. A drawn program may amplify rounding without limit, or branch on it, so a
larger difference is weighed against eager runs under `NoisyOps`.
"""

import contextlib
import functools

import torch

from generator.noisy_ops import OTHER_KERNELS, NoisyOps, largest_finite
from generator.other_kernels import SkippingMaskedKeys
from generator.running import SHARING, run_step
from spmd_compiler.testing.distances import distance, is_inexact, peak
from spmd_compiler.testing.input_copies import widened
from spmd_compiler.testing.rounding import measure_error

UNITS = {8: 1e4, 4: 100, 2: 2, 1: 0}  # the error that always passes, in units in the last place, by a float's bytes
FUSED = 4  # the seed of the trial that skips masked keys in a fused kernel
TRIALS = 24  # an index that rounding decides must differ in at least one


def assert_equal(case, got, expected, device="cpu"):
    """Raise unless rounding explains how `got` differs from `expected`.

    Return whether the comparison is weak, since rounding would have explained any value of some element.
    """
    trials, is_weak = _Trials(case, expected, device), False
    if case.order > 1 and got.keys() < expected.keys() and (other := trials.run(OTHER_KERNELS)) is not None:
        # Under a mode or a subclass, some derivatives have another formula. That of `prod` then reads no result.
        expected = other if other.keys() == got.keys() else expected
    _assert_same_form(got, expected)
    for name in [name for name in expected if name != SHARING]:
        have, want = got[name], expected[name]
        error, limit = measure_error(have, want, want, trials.of(name), _tolerance(want), excuses_nan=True)
        size = largest_finite(want)
        assert error <= limit, (
            f"{name} differs by {error:.1e}; it reaches {size:.1e}, and rounding explains {limit:.1e}"
        )
        is_weak |= peak(distance(have, want)) > limit or (error > 0 and limit >= size)
    return is_weak


def _assert_same_form(got, expected):
    """Raise unless the results have eager mode's names, dtypes and shapes, and share memory only where it does."""
    for name in sorted(got.keys() ^ expected.keys()):
        raise AssertionError(
            f"{name} is None or missing only {'on the ranks' if name in expected else 'in one process'}"
        )
    names = list(got)
    for one, other in (got[SHARING] & ~expected[SHARING]).nonzero().tolist():
        raise AssertionError(f"{names[one]} and {names[other]} share memory, but do not in one process")
    for name, want in expected.items():
        have = got[name]
        assert (have.dtype, have.shape) == (want.dtype, want.shape), (
            f"{name} is {have.dtype} {tuple(have.shape)}, not {want.dtype} {tuple(want.shape)}"
        )


def _tolerance(want):
    if not is_inexact(want.dtype):
        return 0
    info = torch.finfo(want.dtype)
    return UNITS[info.bits // 8] * info.eps * (largest_finite(want) + info.tiny)


class _Trials:
    """Runs a case under `NoisyOps`. Each run is made when first needed."""

    def __init__(self, case, expected, device):
        self.case, self.expected = case, expected
        self.run = functools.cache(lambda seed: _run_with_noise(case, seed, device))

    def of(self, name):
        """Yield one result of each run."""
        for seed in range(TRIALS):
            if name not in (results := self.run(seed) or {}):
                continue
            if self.case.own_random:  # eager mode has other random numbers than `expected`, so only the change counts
                yield widened(self.expected[name]) + distance(results[name], self.run(None)[name])
            else:
                yield results[name]


def _run_with_noise(case, seed, device):
    """Run the case, without noise if `seed` is None. Return None if the noise makes it raise."""
    try:
        with SkippingMaskedKeys(seed == FUSED) if seed in (OTHER_KERNELS, FUSED) else contextlib.nullcontext():
            return run_step(case, device=device, within=None if seed is None else NoisyOps(seed))
    except (RuntimeError, IndexError):  # such as a probability that has left [0, 1]
        return None
