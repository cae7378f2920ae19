"""The hardware that a plan is made for."""

from __future__ import annotations

import dataclasses
import math
import re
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
MAX_SECONDS = 1e30  # for one byte, operation or collective, so that no predicted time overflows


def machine_for(device: torch.device) -> Machine:
    return PRESETS["cpu" if device.type in ("cpu", "meta") else "nvlink"]


def bare(name: object) -> str:
    """A name without its case and separators, in which its spellings differ."""
    return re.sub(r"[\s_+'\"-]", "", str(name)).lower()


def parse_machine(value: Any) -> Machine:
    """A preset's name, or a mapping of figures that replace those of its `preset`."""
    known = {bare(each): each for each in ("preset", *FIGURES)}
    figures: dict[str, Any] = {}
    for given, figure in value.items() if isinstance(value, Mapping) else [("preset", value)]:
        if (key := known.get(bare(given))) is None:
            raise SpmdError(f"A machine has no figure {given!r}. It has preset, {', '.join(FIGURES)}.")
        if key in figures:
            raise SpmdError(f"The machine's {key} is given twice, as {figures[key]!r} and {figure!r}. Give one.")
        figures[key] = figure
    preset = figures.pop("preset", "nvlink")
    if not isinstance(preset, str) or (name := bare(preset)) not in PRESETS:
        raise SpmdError(f"There is no machine {preset!r}. Choose from {', '.join(PRESETS)}, or give your own figures.")
    if not figures:
        return PRESETS[name]
    checked: dict[str, Any] = {key: _figure(key, figure) for key, figure in figures.items()}
    return dataclasses.replace(PRESETS[name], name=f"{name}, with own figures", **checked)


def _figure(name: str, value: Any) -> float:
    if name == "memory":
        return parse_size(name, value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (0 < number < math.inf or (name == "latency" and number == 0)):
        raise SpmdError(f"The machine's {name}={value!r} must be a positive number, in seconds, bytes and operations.")
    if (number if name == "latency" else 1 / number) > MAX_SECONDS:
        bound = f"at most {MAX_SECONDS:g} seconds" if name == "latency" else f"at least {1 / MAX_SECONDS:g} a second"
        raise SpmdError(f"The machine's {name}={value!r} could overflow the predicted time. It must be {bound}.")
    return number
