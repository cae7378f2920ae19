"""The options of the backend, checked before anything is compiled."""

from __future__ import annotations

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
from spmd_compiler.options.machines import Machine, bare, machine_for, parse_machine
from spmd_compiler.torch_private.inductor import (
    conflicting_settings,
    inductor_option_names,
    inductor_options,
    inductor_setting,
)

MAX_AXES = 4
MAX_RANKS = 1 << 14
OWN = (
    "mesh",
    "shard",
    "strict",
    "mode",
    "check",
    "broadcast_weights",
    "timeout",
    "machine",
    "memory_budget",
    "kernels",
    "keep_freed_memory",
    "gradient_dtype",
)
CHECKS = ("first", "late", "always")  # ever stricter
WEIGHTS = ("replicated", "sharded")
OPTIMIZER_STATES = {"none": 0, "momentum": 1, "adam": 2}  # tensors for each trained weight
OF_COMPILE = ("fullgraph", "methods", "compile_after")  # the keywords that only `spmd_compiler.compile` takes


@dataclass(frozen=True)
class Options:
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
    sharded_edges: bool = False  # for `explain`, which has no DTensors to show it
    sharded_weights: bool = False  # likewise, as if `shard_weights` had been called
    frugal: bool = False  # whether the graph shares `memory_budget` with others
    gradient_dtype: torch.dtype | None = None  # in which the weights' gradients are summed, if narrower than float32
    agree_on_machine: Callable[[Machine], Machine] | None = None  # real ranks may see different ones, but plan for one

    def machine_on(self, device: torch.device) -> Machine:
        """The one to plan for, if the tensors are on this device."""
        machine = self.machine or machine_for(device)
        if self.agree_on_machine and not self.machine and machine.has_gpus:
            machine = self.agree_on_machine(machine)
        return replace(machine, launch_overhead=0, message_overhead=0) if self.cuda_graphs else machine

    def describe(self, ranks: int) -> str:
        """Those that all ranks must share. `ranks` is the size of the default mesh."""
        mesh = "chosen" if self.leaves_mesh_open else self.mesh_shape(ranks)
        text = f"mesh={mesh} shard={self.shard} strict={self.strict} broadcast_weights={self.broadcast_weights}"
        text += " with CUDA graphs" * self.cuda_graphs
        text += f" gradient_dtype={self.gradient_dtype}" * bool(self.gradient_dtype)
        return text + f" machine={self.machine}" * bool(self.machine) + " kernels=False" * (not self.kernels)

    @property
    def leaves_mesh_open(self) -> bool:
        return self.shard is None and (self.mesh is None or self.only_counts_ranks)

    @property
    def eager_random(self) -> bool:
        """Inductor's `fallback_random` asks for the very numbers that eager mode draws."""
        return bool(inductor_setting("fallback_random", self.inductor))

    @property
    def cuda_graphs(self) -> bool:
        return bool(inductor_setting("triton.cudagraphs", self.inductor))

    def mesh_shape(self, ranks: int) -> tuple[int, ...]:
        """The mesh's shape. `ranks` is the size of the default mesh."""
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
    rest = dict(given or {})
    mesh, shard, strict = rest.pop("mesh", None), rest.pop("shard", None), rest.pop("strict", False)
    only_counts_ranks = isinstance(mesh, int)
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        mesh = _integers("mesh", mesh, "a DeviceMesh or its shape, such as (2, 4)")
        if min(mesh) < 1:
            raise SpmdError(f"mesh={mesh} has an axis without ranks. Every size must be 1 or more.")
    if shard is not None:
        shard = _integers("shard", shard, "a dimension for each mesh axis, such as -1 or (0, -1)")
    check, broadcast, timeout = (
        rest.pop("check", "late"),
        rest.pop("broadcast_weights", False),
        rest.pop("timeout", None),
    )
    machine, budget, kernels = rest.pop("machine", None), rest.pop("memory_budget", None), rest.pop("kernels", True)
    keeps_memory = rest.pop("keep_freed_memory", kernels)
    gradient_dtype = _gradient_dtype(rest.pop("gradient_dtype", None))
    flags = {"strict": strict, "broadcast_weights": broadcast, "kernels": kernels, "keep_freed_memory": keeps_memory}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise SpmdError(f"{name}={flag!r} must be True or False.")
    if not isinstance(check, str) or check.lower() not in CHECKS:
        raise SpmdError(f"check={check!r} must be 'late', 'first' or 'always'.")
    timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise SpmdError(f"timeout={timeout!r} must be a positive number of seconds, or a timedelta.")
    return Options(
        mesh,
        shard,
        strict,
        _inductor_patches(rest.pop("mode", mode), rest),
        check.lower(),
        broadcast,
        timeout,
        None if machine is None else parse_machine(machine),
        None if budget is None else parse_size("memory_budget", budget),
        kernels,
        keeps_memory,
        only_counts_ranks,
        gradient_dtype=gradient_dtype,
    )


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


def _gradient_dtype(value: Any) -> torch.dtype | None:
    name = bare(value).removeprefix("torch.")
    if value is not None and name not in ("bfloat16", "bf16", "float32", "fp32"):
        raise SpmdError(f"gradient_dtype={value!r} must be 'float32' or 'bfloat16', which has the same range.")
    return torch.bfloat16 if name.startswith("b") else None


def _integers(name: str, value: Any, expected: str) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not values or any(isinstance(each, bool) or not isinstance(each, int) for each in values):
        raise SpmdError(f"{name}={value!r} must be {expected}.")
    return values


def _inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    known = inductor_option_names() if options else []
    for name in options:
        if str(name).replace("-", "_") not in known:
            if name in OF_COMPILE:
                raise SpmdError(f"{name!r} is no option of the backend. Pass it to spmd_compiler.compile.")
            own = difflib.get_close_matches(str(name), OWN + OF_COMPILE, 1)
            close = own or difflib.get_close_matches(str(name), known, 1)
            raise SpmdError(
                f"Unknown option {name!r}.{f' Did you mean {close[0]!r}?' if close else ''} "
                f"The options are {', '.join(OWN)}, and those of torch._inductor.list_options()."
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
