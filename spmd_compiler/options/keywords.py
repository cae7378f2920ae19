"""The backend's options as typed keywords, for signatures such as `**options: Unpack[BackendOptions]`."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypedDict

import torch
from torch.distributed.device_mesh import DeviceMesh


class PlanOptions(TypedDict, total=False):
    """The options that decide a plan.

    Attributes:
        mesh: A `DeviceMesh`, its shape, or a number of ranks. By default, all ranks.
        shard: For each mesh axis, the dimension of the main input that it splits. By default, the cheapest.
        strict: Raise, instead of warning, where an op without a sharding rule gathers a sharded tensor.
        machine: The hardware to plan for: a preset or GPU by name, or a mapping of figures. By default, the device.
        memory_budget: The bytes that a rank may use, as a number or as text such as "12GiB".
        gradient_dtype: "bfloat16" all-reduces the weights' gradients in half the bytes of "float32", the default.
        halo_depth: The most layers that one halo exchange serves, whatever that costs. By default, as many as pay.
    """

    mesh: DeviceMesh | Sequence[int] | int | None
    shard: Sequence[int] | int | None
    strict: bool
    machine: str | Mapping[str, Any] | None
    memory_budget: int | str | None
    gradient_dtype: torch.dtype | str | None
    halo_depth: int | None


class BackendOptions(PlanOptions, total=False):
    """All options of the backend. Inductor's own options are accepted too, though this type does not list them.

    Attributes:
        mode: Inductor's mode, such as "reduce-overhead".
        check: How often the ranks compare their inputs and weights: "first", "late" (the default) or "always".
        broadcast_weights: Copy the first rank's parameters and buffers to the other ranks at their first use.
        timeout: The seconds to wait for a missing rank. By default, the process group's if you set one, or else 600.
        kernels: Use faster forms of local ops. On by default.
        keep_freed_memory: On a CPU, have malloc keep freed memory for the next step. By default, as `kernels`.
    """

    mode: str | None
    check: str
    broadcast_weights: bool
    timeout: float | timedelta | None
    kernels: bool
    keep_freed_memory: bool
