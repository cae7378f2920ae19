"""The process's global random generators, which a loader and the loop around it may both draw from."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

States = dict[str, bytes]
Draws = dict[str, tuple[bytes, bytes]]
"""For each generator that has been drawn from, its states before and after."""

_SETTERS: dict[str, Callable[[Any], object]] = {
    "torch": lambda state: torch.set_rng_state(torch.from_numpy(state)),
    "cuda": lambda state: torch.cuda.set_rng_state(torch.from_numpy(state)),
    "numpy": np.random.set_state,
    "python": random.setstate,
}


def states() -> States:
    found = {"torch": torch.get_rng_state().numpy(), "numpy": np.random.get_state(False), "python": random.getstate()}
    if torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.get_rng_state().numpy()
    return {name: pickle.dumps(state) for name, state in found.items()}


def restore(chosen: States) -> None:
    for name, state in chosen.items():
        _SETTERS[name](pickle.loads(state))


def draws_since(before: States) -> Draws:
    return {name: (before[name], state) for name, state in states().items() if before.get(name, state) != state}


def undo(draws: Draws) -> None:
    restore({name: before for name, (before, _) in draws.items()})


def repeat(draws: Draws) -> None:
    """Advance each generator that stands where the draws began. One with a seed of its own is left alone."""
    own = states() if draws else {}
    restore({name: after for name, (before, after) in draws.items() if own.get(name) == before})
