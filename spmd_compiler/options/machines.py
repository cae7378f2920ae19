"""The hardware that a plan is made for."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.byte_sizes import parse_size
from spmd_compiler.options.gpus import GPUS, find_gpu


@dataclass(frozen=True)
class Machine:
    """The sustained rates of one rank and of its links. Without `ranks_per_node`, all links are alike."""

    name: str
    flops: float  # per second, in float32, with TF32 on a GPU
    memory_bandwidth: float  # bytes per second
    link_bandwidth: float  # bytes per second to other ranks of its node
    latency: float  # seconds for a collective between two of those
    memory: int | None = None  # bytes; a split that fits them beats a faster one
    ranks_per_node: int | None = None  # consecutive ranks that share a node
    network_bandwidth: float | None = None  # bytes per second that one link carries out of a node
    network_links: int | None = None  # of a node, which its ranks share; by default 1
    network_latency: float | None = None  # between two nodes; by default `latency`
    float32_flops: float | None = None  # without TF32; by default `flops`
    float64_flops: float | None = None  # by default half of `flops`
    launch_overhead: float = 0  # seconds that the host needs to start a kernel on its GPU
    message_overhead: float = 0  # likewise, to start and await a collective
    half_flops: float | None = None  # in float16 and bfloat16; by default twice `flops`

    @property
    def has_gpus(self) -> bool:
        return not self.name.startswith("cpu")

    def rate(self, dtype: torch.dtype, tf32: bool) -> float:
        """Return the operations per second in this dtype. `tf32` says whether float32 may be rounded to TF32."""
        real = dtype.to_real()
        flops = self.half_flops / 2 if self.half_flops and real.itemsize < 4 else self.flops
        rate = flops * 4 / real.itemsize
        limit = {torch.float32: None if tf32 else self.float32_flops, torch.float64: self.float64_flops}.get(real)
        return min(rate, limit or rate) / (2 if dtype.is_complex else 1)

    def spans_nodes(self, ranks: int) -> bool:
        return ranks > (self.ranks_per_node or ranks)

    def posts_to_peers(self, ranks: int) -> bool:
        """Return whether halos go by point-to-point messages, which involve only neighbours, instead of all-to-all."""
        return self.has_gpus or self.spans_nodes(ranks)

    def equal_nodes(self, ranks: int) -> int | None:
        """Return the ranks per node if `ranks` exactly fill two or more nodes of two or more ranks, or else None."""
        size = self.ranks_per_node or 1
        return size if 1 < size < ranks and ranks % size == 0 else None


# Three quarters of the data sheets' peaks without TF32. The host's times were measured beside an H100.
_HOST: dict[str, Any] = {"launch_overhead": 30e-6, "message_overhead": 80e-6}
_A100 = {"float32_flops": 15e12, "float64_flops": 15e12, **_HOST}
_H100 = {"float32_flops": 50e12, "float64_flops": 50e12, **_HOST}
PRESETS = {
    machine.name: machine
    for machine in (
        Machine("cpu", 60e9, 10e9, 1e9, 300e-6),
        Machine("nvlink", 80e12, 1.5e12, 200e9, 10e-6, 80 << 30, **_A100),
        Machine("infiniband", 80e12, 1.5e12, 20e9, 20e-6, 80 << 30, **_A100),
        Machine("a100-cluster", 80e12, 1.5e12, 200e9, 10e-6, 80 << 30, 8, 20e9, 8, 20e-6, **_A100),
        # The same shares of the data sheet's peaks as for the A100.
        Machine("h100", 250e12, 2.5e12, 300e9, 10e-6, 80 << 30, **_H100),
        Machine("h100-cluster", 250e12, 2.5e12, 300e9, 10e-6, 80 << 30, 8, 40e9, 8, 20e-6, **_H100),
    )
}
CLUSTERS = {"nvlink": "a100-cluster", "h100": "h100-cluster"}
FAST_CHIPS = (9, 10)  # compute capabilities: the H100's generation and the B200's
FIGURES = [field.name for field in dataclasses.fields(Machine)][1:]
COUNTS = ("ranks_per_node", "network_links")
MAX_COUNT = 1 << 20
MAX_SECONDS = 1e30  # for one byte, operation or collective, so that no predicted time overflows


def preset_for(device: torch.device) -> str:
    """Name the preset that is closest to one node of such devices."""
    if device.type in ("cpu", "meta"):
        return "cpu"
    return "h100" if _is_present(device) and torch.cuda.get_device_capability(device)[0] in FAST_CHIPS else "nvlink"


def machine_for(device: torch.device) -> Machine:
    """Describe the machine from the device's kind and memory, and from the nodes that the launcher reports."""
    name = preset_for(device)
    if not _is_present(device):
        return PRESETS[name]
    figures: dict[str, Any] = {"memory": torch.cuda.get_device_properties(device).total_memory}
    ranks, size = (int(os.environ.get(each) or 0) for each in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if 0 < size < ranks:  # with a link for each GPU, as in the presets
        name, figures = CLUSTERS[name], figures | {"ranks_per_node": size, "network_links": size}
    return dataclasses.replace(PRESETS[name], **figures)


def _is_present(device: torch.device) -> bool:
    """Return whether the device is a GPU of this host. Fake tensors may name a GPU that it lacks."""
    return device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()


def bare(name: object) -> str:
    """Lower-case a name and drop its separators, so that all its spellings compare equal."""
    return re.sub(r"[\s_+'\"-]", "", str(name)).lower()


def _named(name: str) -> Machine | None:
    """Return the preset of this name, or else such GPUs in one node, or with `-cluster` in nodes of eight."""
    if preset := next((each for each in PRESETS.values() if bare(each.name) == bare(name)), None):
        return preset
    model, is_cluster = re.subn("cluster", "", name.lower())
    if not (found := find_gpu(model)):
        return None
    model, gpu = found
    name = model + "-cluster" * bool(is_cluster)
    if name in PRESETS or name == "a100":
        return dataclasses.replace(PRESETS.get(name, PRESETS["nvlink"]), name=name)
    # The presets' shares of the peaks: half with tensor cores, two thirds of a link, and else three quarters.
    float32_flops = 0.75e12 * gpu.float32
    node = "h100" if gpu.link_bandwidth > GPUS["a100"].link_bandwidth else "nvlink"
    return dataclasses.replace(
        PRESETS[CLUSTERS[node] if is_cluster else node],
        name=name,
        flops=max(0.5e12 * gpu.tf32, float32_flops),
        half_flops=0.5e12 * gpu.half,
        float32_flops=float32_flops,
        float64_flops=0.75e12 * gpu.float64,
        memory_bandwidth=0.75e9 * gpu.memory_bandwidth,
        link_bandwidth=round(2e9 / 3 * gpu.link_bandwidth, -8),
        memory=(gpu.gigabytes[0] << 26) * (16 - gpu.has_inline_ecc),
    )


def parse_machine(value: Any) -> Machine:
    """Parse the `machine` option: a preset or a GPU by name, or a mapping of figures that override its `preset`'s."""
    known = {bare(each): each for each in ("preset", *FIGURES)} | {"gpuspernode": "ranks_per_node"}
    figures: dict[str, Any] = {}
    pairs = value.items() if isinstance(value, Mapping) else [("preset", value)]
    for given, figure in pairs:
        if (key := known.get(bare(given))) is None:
            raise SpmdError(f"A machine has no figure {given!r}. It has preset, {', '.join(FIGURES)}.")
        if key in figures:
            raise SpmdError(f"The machine's {key} is given twice, as {figures[key]!r} and {figure!r}. Give one.")
        figures[key] = figure
    preset = figures.pop("preset", "nvlink")
    if not (named := isinstance(preset, str) and _named(preset)):
        raise SpmdError(
            f"There is no machine {preset!r}. Choose from {', '.join(PRESETS)}, or name one GPU, with its memory if "
            f"you like, as in a100-40gb: {', '.join(GPUS)}. For any other, give your own figures, such as its memory."
        )
    if not figures:
        return named
    checked: dict[str, Any] = {key: _figure(key, figure) for key, figure in figures.items()}
    if "flops" in checked:
        checked.setdefault("half_flops", None)
    machine = dataclasses.replace(named, name=f"{named.name}, with own figures", **checked)
    if machine.ranks_per_node and not machine.network_bandwidth:
        raise SpmdError("A machine with ranks_per_node needs network_bandwidth too: the bytes a second between nodes.")
    key = next((key for key in figures if key.startswith("network")), None)
    if key and not machine.ranks_per_node:
        raise SpmdError(f"The machine's {key} holds between nodes. Give ranks_per_node too, or a preset that has it.")
    return machine


def _figure(name: str, value: Any) -> float:
    if name == "memory":
        return parse_size(name, value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if name in COUNTS:
        if isinstance(value, bool) or not (1 <= number <= MAX_COUNT and number.is_integer()):
            raise SpmdError(f"The machine's {name}={value!r} must be a whole number, from 1 to {MAX_COUNT:,}.")
        return int(number)
    is_time = name.endswith(("latency", "overhead"))
    if not (0 < number < math.inf or (is_time and number == 0)):
        raise SpmdError(f"The machine's {name}={value!r} must be a positive number, in seconds, bytes and operations.")
    if (number if is_time else 1 / number) > MAX_SECONDS:
        bound = f"at most {MAX_SECONDS:g} seconds" if is_time else f"at least {1 / MAX_SECONDS:g} a second"
        raise SpmdError(f"The machine's {name}={value!r} could overflow the predicted time. It must be {bound}.")
    return number
