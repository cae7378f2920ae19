"""The options of the backend, checked before anything is compiled."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.byte_sizes import parse_size
from spmd_compiler.options.keywords import BackendOptions
from spmd_compiler.options.machines import Machine, bare, machine_for, parse_machine
from spmd_compiler.torch_private.inductor import (
    conflicting_settings,
    inductor_option_names,
    inductor_options,
    inductor_setting,
)
from spmd_compiler.torch_private.versions import warn_if_untested

MAX_AXES = 4
MAX_RANKS = 1 << 14
OPTION_NAMES = tuple(BackendOptions.__annotations__)
CHECKS = ("first", "late", "always")  # ever stricter
WEIGHTS = ("replicated", "sharded")
OPTIMIZER_STATES = {"none": 0, "momentum": 1, "adam": 2}  # tensors for each trained weight
COMPILE_KEYWORDS = (
    "fullgraph",
    "methods",
    "compile_after",
    "dynamic",
)  # the keywords that only `spmd_compiler.compile` takes


@dataclass(frozen=True)
class Options:
    """The parsed `BackendOptions`, and a few settings that the compiler adds to them."""

    mesh: DeviceMesh | tuple[int, ...] | None = None
    shard: tuple[int, ...] | None = None
    strict: bool = False
    inductor: Mapping[str, Any] = field(default_factory=dict)
    check: str = "late"
    broadcast_weights: bool = False
    timeout: float | None = None
    machine: Machine | None = None
    memory_budget: int | None = None
    kernels: bool = True
    keep_freed_memory: bool = True
    only_counts_ranks: bool = False  # whether `mesh` was a plain number, which leaves its shape open
    sharded_io: bool = False  # plan as if inputs and outputs were DTensors; for `explain`, which has none
    sharded_weights: bool = False  # plan as if `shard_weights` had been called
    shares_budget: bool = False  # whether the graph shares `memory_budget` with others
    halo_depth: int | None = None  # how many halos one exchange serves, if the cost model is not to choose
    gradient_dtype: torch.dtype | None = None  # in which the weights' gradients are summed, if narrower than float32
    dynamic: bool | None = None  # as in `torch.compile`
    agree_on_machine: Callable[[Machine], Machine] | None = None  # picks one machine for ranks whose GPUs differ

    def machine_on(self, device: torch.device) -> Machine:
        """Return the machine to plan for when the tensors are on this device."""
        machine = self.machine or machine_for(device)
        if self.agree_on_machine and not self.machine and machine.has_gpus:
            machine = self.agree_on_machine(machine)
        return replace(machine, launch_overhead=0, message_overhead=0) if self.cuda_graphs else machine

    def describe(self, ranks: int) -> str:
        """Describe the options that must be equal on all ranks. `ranks` is the size of the default mesh."""
        mesh = "chosen" if self.leaves_mesh_open else self.mesh_shape(ranks)
        text = f"mesh={mesh} shard={self.shard} strict={self.strict} broadcast_weights={self.broadcast_weights}"
        if self.cuda_graphs:
            text += " with CUDA graphs"
        if self.gradient_dtype:
            text += f" gradient_dtype={self.gradient_dtype}"
        if self.halo_depth:
            text += f" halo_depth={self.halo_depth}"
        if self.machine:
            text += f" machine={self.machine}"
        return text if self.kernels else f"{text} kernels=False"

    @property
    def leaves_mesh_open(self) -> bool:
        return self.shard is None and (self.mesh is None or self.only_counts_ranks)

    @property
    def eager_random(self) -> bool:
        """Return whether random ops must give eager mode's numbers, as Inductor's `fallback_random` asks."""
        return bool(inductor_setting("fallback_random", self.inductor))

    @property
    def cuda_graphs(self) -> bool:
        return bool(inductor_setting("triton.cudagraphs", self.inductor))

    def mesh_shape(self, ranks: int) -> tuple[int, ...]:
        """Validate and return the mesh's shape. `ranks` is the size of the default mesh."""
        shape = tuple(self.mesh.shape) if isinstance(self.mesh, DeviceMesh) else self.mesh or (ranks,)
        if len(shape) > MAX_AXES:
            raise SpmdError(f"The mesh {shape} has {len(shape)} axes. Merge some: at most {MAX_AXES} are supported.")
        if math.prod(shape) > MAX_RANKS:
            raise SpmdError(f"The mesh {shape} has {math.prod(shape):,} ranks. At most {MAX_RANKS:,} are supported.")
        if self.shard is not None and len(self.shard) != len(shape):
            raise SpmdError(
                f"shard={self.shard} names {len(self.shard)} dimension(s), but the mesh {shape} has {len(shape)} "
                "axis(es). Give one dimension for each mesh axis, or a mesh with one axis for each dimension."
            )
        return shape


def parse_options(given: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    """Validate the user's options. Any name that `BackendOptions` lacks must be an option of Inductor."""
    warn_if_untested()  # here, because every entry point of the package parses options first
    given = given or {}
    mesh, shard, machine, budget = (given.get(name) for name in ("mesh", "shard", "machine", "memory_budget"))
    if shard is not None:
        shard = parse_dims("shard", shard)
    check = given.get("check", "late")
    if not isinstance(check, str) or check.lower() not in CHECKS:
        raise SpmdError(f"check={check!r} must be 'late', 'first' or 'always'.")
    kernels = _flag(given, "kernels", True)
    for_inductor = {name: value for name, value in given.items() if name not in OPTION_NAMES}
    return Options(
        mesh=mesh if mesh is None or isinstance(mesh, DeviceMesh) else parse_mesh("mesh", mesh),
        shard=shard,
        strict=_flag(given, "strict", False),
        inductor=_inductor_patches(given.get("mode", mode), for_inductor),
        check=check.lower(),
        broadcast_weights=_flag(given, "broadcast_weights", False),
        timeout=_timeout(given.get("timeout")),
        machine=None if machine is None else parse_machine(machine),
        memory_budget=None if budget is None else parse_size("memory_budget", budget),
        kernels=kernels,
        keep_freed_memory=_flag(given, "keep_freed_memory", kernels),
        only_counts_ranks=isinstance(mesh, int),
        gradient_dtype=_gradient_dtype(given.get("gradient_dtype")),
        halo_depth=_halo_depth(given.get("halo_depth")),
    )


def parse_dims(name: str, value: Any) -> tuple[int, ...]:
    return _integers(name, value, "a dimension for each mesh axis, such as -1 or (0, -1)")


def parse_choice(name: str, value: Any, choices: Collection[str], aliases: Mapping[str, str] | None = None) -> str:
    known = {bare(each): each for each in choices} | dict(aliases or {})
    if not isinstance(value, str) or bare(value) not in known:
        raise SpmdError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}.")
    return known[bare(value)]


def wants_sharded(weights: Any) -> bool:
    return parse_choice("weights", weights, WEIGHTS, {"plain": "replicated", "whole": "replicated"}) == "sharded"


def parse_optimizer(value: Any) -> str:
    if bare(value) == "sgd":
        raise SpmdError(f"{value!r} is ambiguous: it keeps state only with momentum. Say none or momentum.")
    aliases = {"adamw": "adam", "sgdmomentum": "momentum"}
    return parse_choice("optimizer", "none" if value is None else value, OPTIMIZER_STATES, aliases)


def parse_mesh(name: str, value: Any) -> tuple[int, ...]:
    expected = "a DeviceMesh or its shape" if name == "mesh" else "a number of ranks or the shape of their mesh"
    shape = _integers(name, value, f"{expected}, such as (2, 4)")
    if min(shape) < 1:
        raise SpmdError(f"{name}={shape} has an axis without ranks. Every size must be 1 or more.")
    return shape


def _flag(given: Mapping[str, Any], name: str, default: bool) -> bool:
    value = given.get(name, default)
    if not isinstance(value, bool):
        raise SpmdError(f"{name}={value!r} must be True or False.")
    return value


def _timeout(value: Any) -> float | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise SpmdError(f"timeout={seconds!r} must be a positive number of seconds, or a timedelta.")
    return seconds


def _gradient_dtype(value: Any) -> torch.dtype | None:
    name = bare(value).removeprefix("torch.")
    if value is not None and name not in ("bfloat16", "bf16", "float32", "fp32"):
        raise SpmdError(f"gradient_dtype={value!r} must be 'float32' or 'bfloat16', which has the same range.")
    return torch.bfloat16 if name.startswith("b") else None


def _halo_depth(value: Any) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise SpmdError(f"halo_depth={value!r} must be a whole number from 1 on, or None to let the cost model choose.")
    return value


def _integers(name: str, value: Any, expected: str) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not values or any(isinstance(each, bool) or not isinstance(each, int) for each in values):
        raise SpmdError(f"{name}={value!r} must be {expected}.")
    return values


def _inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Turn a mode and Inductor's options into config patches. Refuse unknown and unsafe options."""
    known = inductor_option_names() if options else []
    for name in options:
        if str(name).replace("-", "_") not in known:
            if name in COMPILE_KEYWORDS:
                raise SpmdError(f"{name!r} is no option of the backend. Pass it to spmd_compiler.compile.")
            own = difflib.get_close_matches(str(name), OPTION_NAMES + COMPILE_KEYWORDS, 1)
            close = own or difflib.get_close_matches(str(name), known, 1)
            suggestion = f" Did you mean {close[0]!r}?" if close else ""
            raise SpmdError(
                f"Unknown option {name!r}.{suggestion} "
                f"The options are {', '.join(OPTION_NAMES)}, and those of torch._inductor.list_options()."
            )
    try:
        patches = inductor_options(mode, options)
    except RuntimeError as error:
        raise SpmdError(str(error)) from None
    for name in conflicting_settings(patches):
        raise SpmdError(
            f"Inductor's option {name}={patches[name]!r} is unsafe when ranks run different graphs. Remove it."
        )
    return patches
