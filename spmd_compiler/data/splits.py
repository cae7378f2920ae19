"""From the arguments `dim`, `mesh` and `device` to this rank's part of a tensor, and from that part to a DTensor."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from spmd_compiler import package
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.live import LiveExecutor
from spmd_compiler.options.parse import Options, parse_dims, parse_options
from spmd_compiler.outside import dtensor, own_dtensors
from spmd_compiler.planner.inputs import has_dimensions
from spmd_compiler.runtime import dtensors, nccl, process_groups
from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.signatures import Signature, require_same
from spmd_compiler.runtime.world import is_distributed, join_world
from spmd_compiler.sharding.chunk_layouts import chunk_slices
from spmd_compiler.torch_private import distributed


@dataclass(frozen=True)
class Split:
    """Which dimension each mesh axis shards, and where the parts go. A lone process has no mesh."""

    dims: tuple[int, ...]
    device: torch.device
    timeout: float | None
    mesh: DeviceMesh | None = None

    @property
    def checker(self) -> RankChecker | None:
        return None if self.mesh is None else join_world().checker_of(self.mesh)

    def dims_of(self, shape: Sequence[int], what: str) -> tuple[int, ...]:
        """Return the dimensions counted from the front, or raise if a tensor of this shape lacks them."""
        if has_dimensions(shape, self.dims):
            return tuple(dim % len(shape) for dim in self.dims)
        given = self.dims[0] if len(self.dims) == 1 else self.dims
        remedy = f"Choose from {-len(shape)} to {len(shape) - 1}, each at most once." if shape else "It has none."
        raise SpmdError(
            f"At {package.current_line()}, dim={given} does not suit {what}, of shape {tuple(shape)}. {remedy}"
        )

    def own_slices(self, shape: Sequence[int], dims: Sequence[int]) -> tuple[slice, ...]:
        if self.mesh is None:
            return chunk_slices(shape, (), (), ())
        return chunk_slices(shape, dims, self.mesh.shape, self.mesh.get_coordinate() or ())

    def ranks(self) -> MeshExecutor:
        """Apply our rules to the DTensors on the mesh, and return what runs their ops."""
        assert self.mesh is not None
        if (executor := own_dtensors.executor_of(self.mesh)) is None:
            executor = LiveExecutor(Options(self.mesh, timeout=self.timeout), join_world())
            own_dtensors.take_over_mesh(self.mesh, executor)
        return executor.on_mesh(tuple(self.mesh.shape))

    def as_dtensor(
        self, part: torch.Tensor, dims: Sequence[int], shape: Sequence[int], order: Sequence[int]
    ) -> torch.Tensor:
        """Wrap this rank's part of a dense tensor, whose dimensions have this order in memory."""
        assert self.mesh is not None
        strides = torch.empty_permuted(shape, tuple(order), device="meta").stride()
        return dtensor.take_over(dtensors.put_together(part, self.mesh, dims, shape, strides), self.ranks())


def failing_together(
    checker: RankChecker | None, action: str, timeout: float | None
) -> contextlib.AbstractContextManager[None]:
    """Hand an error in this context to the other ranks, which are on their way to a check."""
    return checker.sharing_failure(action, timeout, runs_ops=False) if checker else contextlib.nullcontext()


def checker_for(mesh: Any) -> RankChecker | None:
    return join_world().checker_of(mesh) if is_distributed() else None


def find_split(name: str, dim: Any, mesh: Any, device: Any, timeout: Any) -> Split:
    """Parse the arguments of the function `name`. The first time, all ranks make the mesh together."""
    checker = checker_for(mesh)
    with failing_together(checker, f"call {name}", None):
        options, dims = parse_options({"mesh": mesh, "timeout": timeout}), parse_dims("dim", dim)
        device = _device_for(options.mesh, device)
        shape = options.mesh_shape(len(checker.peers.members) if checker else 1)
        if len(dims) != len(shape) and (checker or mesh is not None):
            raise SpmdError(
                f"At {package.current_line()}, dim={dims} names {len(dims)} dimension(s), but the mesh {shape} has "
                f"{len(shape)} axis(es). Give one dimension for each axis, as in dim=(-2, -1), mesh=(2, 2)."
            )
        if checker is None:
            return Split(dims, device, options.timeout)
        process_groups.check_rank_count(options)
    known = join_world().data_meshes
    if (key := (options.mesh if isinstance(options.mesh, DeviceMesh) else shape, device)) not in known:
        known[key] = _set_up(checker, options, shape, device)
    return Split(dims, known[key][1], options.timeout, known[key][0])


def _device_for(mesh: Any, device: Any) -> torch.device:
    if device is not None:
        device = torch.device(device.strip().lower() if isinstance(device, str) else device)
    if isinstance(mesh, DeviceMesh):
        if device is not None and device.type != mesh.device_type:
            raise SpmdError(f"device={device} is not of the mesh's type, {mesh.device_type}. Leave `device` out.")
        return device or torch.device(mesh.device_type)
    has_gpus = torch.cuda.is_available() and (not is_distributed() or distributed.is_nccl(join_world().group))
    return device or torch.device("cuda" if has_gpus else "cpu")


def _set_up(
    checker: RankChecker, options: Options, shape: tuple[int, ...], device: torch.device
) -> tuple[DeviceMesh, torch.device]:
    """Agree on the mesh and on each rank's GPU, and make the mesh unless it is given."""
    world = join_world()
    has_nccl = device.type == "cuda" and distributed.is_nccl(world.group)
    gpus = nccl.candidate_gpus(None if device.index is None else device) if has_nccl else []

    def validate(signatures: dict[int, Signature]) -> int | None:
        require_same(signatures, "mesh", "Ranks pass different meshes", "Give every rank the same.")
        return nccl.choose_gpus(signatures) if has_nccl and math.prod(shape) > 1 else None

    signature = {"call": "setting up a mesh for data", "mesh": f"{shape} on {device.type}", "gpus": gpus}
    if (place := checker.exchange(signature, validate, options.timeout)) is not None:
        nccl.request_launch_order()
        world.adopt_gpu(device := torch.device("cuda", gpus[place][0]))
    if isinstance(options.mesh, DeviceMesh):
        return options.mesh, device
    with world.making_groups():
        return init_device_mesh(device.type, shape), device
