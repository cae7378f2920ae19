"""The hardware that a plan is made for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.byte_sizes import parse_size


@dataclass(frozen=True)
class Machine:
    """One rank's sustained rates."""

    name: str
    flops: float  # per second, in float32
    memory_bandwidth: float  # bytes per second
    link_bandwidth: float  # bytes per second to other ranks
    latency: float  # seconds for a collective between two ranks
    memory: int | None = None  # bytes; a split that fits them beats a faster one

    @property
    def has_gpus(self) -> bool:
        return not self.name.startswith("cpu")


PRESETS = {
    machine.name: machine
    for machine in (
        Machine("cpu", 60e9, 10e9, 1e9, 300e-6),
        Machine("nvlink", 80e12, 1.5e12, 200e9, 10e-6, 80 << 30),
        Machine("infiniband", 80e12, 1.5e12, 20e9, 20e-6, 80 << 30),
    )
}
FIGURES = [field.name for field in dataclasses.fields(Machine)][1:]


def machine_for(device: torch.device) -> Machine:
    return PRESETS["cpu" if device.type in ("cpu", "meta") else "nvlink"]


def parse_machine(value: Any) -> Machine:
    """A preset's name, or a mapping of figures that replace those of its `preset`."""
    figures = dict(value) if isinstance(value, Mapping) else {"preset": value}
    name = figures.pop("preset", "nvlink")
    if not isinstance(name, str) or name not in PRESETS:
        raise SpmdError(f"There is no machine {name!r}. Choose from {', '.join(PRESETS)}, or give your own figures.")
    if not figures:
        return PRESETS[name]
    checked: dict[str, Any] = {key: _figure(key, figure) for key, figure in figures.items()}
    return dataclasses.replace(PRESETS[name], name=f"{name}, with own figures", **checked)


def _figure(name: str, value: Any) -> float:
    if name not in FIGURES:
        raise SpmdError(f"A machine has no figure {name!r}. It has preset, {', '.join(FIGURES)}.")
    if name == "memory":
        return parse_size(name, value)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (0 < number < math.inf or (name == "latency" and number == 0)):
        raise SpmdError(f"The machine's {name}={value!r} must be a positive number, in seconds, bytes and operations.")
    return number
