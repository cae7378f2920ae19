"""The newest torch whose private API this package has been tested against."""

import functools
import warnings

import torch

LAST_TESTED = (2, 14)


@functools.cache
def warn_if_untested() -> None:
    """Warn, once in a process, if torch is a later release than the last one tested."""
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release > LAST_TESTED:
        warnings.warn(
            f"spmd-compiler uses private parts of torch, and has been tested up to torch {LAST_TESTED[0]}."
            f"{LAST_TESTED[1]}, not with {torch.__version__}. Compare your model's results with "
            "spmd_compiler.testing.check, or install a tested torch.",
            stacklevel=2,
        )
