"""`shard_weights`: shard a model's parameters over the ranks, in place."""

import copy
import dataclasses
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from typing_extensions import Unpack

from spmd_compiler import ir
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.structures import Walk, tensors_in
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.live import LiveExecutor
from spmd_compiler.local.memory_order import dim_order, in_order
from spmd_compiler.options.keywords import BackendOptions
from spmd_compiler.options.parse import COMPILE_KEYWORDS, Options, parse_options
from spmd_compiler.outside import dtensor, own_dtensors
from spmd_compiler.planner.cache import digest
from spmd_compiler.plans import weight_layouts
from spmd_compiler.runtime import dtensors, process_groups
from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.pending import WEIGHT, CheckedTensor, SeenTensors, is_buffer
from spmd_compiler.runtime.checks.signatures import require_same
from spmd_compiler.runtime.world import is_distributed, join_world
from spmd_compiler.sharding.chunk_layouts import NO_DIM
from spmd_compiler.torch_private import dynamo, modules, pytree, tracing
from spmd_compiler.torch_private.dtensor import allow_foreach


def shard_weights(model: torch.nn.Module, *inputs: Any, **options: Unpack[BackendOptions]) -> torch.nn.Module:
    """Turn the parameters of `model` into DTensors, in place. Every rank must call it.

    A parameter is sharded where the plan for `model(*inputs)` gains by it, and otherwise replicated. Buffers and
    tensor attributes become DTensors only if they are sharded. In a lone process the model stays as it is.

    Args:
        model: The module, compiled or not. It may be on the meta device.
        *inputs: Example arguments of one call, which is planned but not computed. They may be on the meta device.
        **options: The options that you give `spmd_compiler.compile`, such as `mesh` and `shard`.

    Returns:
        `model` itself.

    Example:
        >>> spmd_compiler.shard_weights(model, image, shard=-1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> spmd_compiler.compile(model, shard=-1)(image).mean().backward()
    """
    if not isinstance(model, torch.nn.Module):
        raise SpmdError(f"shard_weights takes a module, not {type(model).__name__}. Pass the one that has the weights.")
    parsed = parse_options({name: value for name, value in options.items() if name not in COMPILE_KEYWORDS})
    root: Any = dynamo.uncompiled(model)
    managers = FSDPModule | torch.nn.parallel.DistributedDataParallel
    if any(isinstance(each, managers) for each in (model, *root.modules())):
        raise SpmdError("FSDP2 or DDP already manages this model's weights. Use either that or shard_weights.")
    if not is_distributed():
        process_groups.warn_of_lone_process(parsed)
        return model
    tensors = [*tensors_in(inputs), *root.parameters(), *root.buffers()]
    given = [x.device_mesh for x in tensors if isinstance(x, DTensor)]
    mesh = next((each for each in (parsed.mesh, *given) if isinstance(each, DeviceMesh)), None)
    checker = join_world().checker_of(mesh)
    with checker.peers.threads.holding():
        with checker.sharing_failure("shard the weights", parsed.timeout), checker.peers.compiling():
            dtensors.check_meshes(mesh, parsed.mesh, given)
            for x in tensors:
                if isinstance(x, DTensor) and not any(each.is_partial() for each in x.placements):
                    dtensors.split_dims_of(x)  # it refuses placements that no plan can have
            planning = process_groups.with_one_machine(_for_planning(parsed, mesh), checker.peers)
            shape, choice = weight_layouts.choose(root, inputs, planning)
            _refuse_aliases(choice)
        _agree(checker, shape, choice, parsed)
        with join_world().making_groups():
            mesh = mesh or init_device_mesh(_device_type(tensors), shape)
        executor = LiveExecutor(dataclasses.replace(parsed, mesh=mesh, only_counts_ranks=False), join_world())
        own_dtensors.take_over_mesh(mesh, executor)
        new = _make_dtensors(root, choice, executor.on_mesh(tuple(mesh.shape)), mesh, parsed.broadcast_weights)
        _replace(root, lambda x: new.get(id(x), x))
        for old, _ in choice:
            if type(old) is torch.nn.Parameter and id(old) in new:
                _ReplacedParameter.make(old, new[id(old)])
    return model


class _ReplacedParameter(torch.nn.Parameter):
    """An old parameter that an optimizer or a list may still hold. It forwards everything to its replacement."""

    replacement: torch.Tensor

    @classmethod
    def make(cls, old: Any, new: torch.Tensor) -> None:
        allow_foreach(cls)
        old.grad, old.data = None, old.new_empty(0)
        old.__class__, old.replacement = cls, new

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.replacement, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.replacement, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.replacement, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.replacement.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.replacement)


def _for_planning(options: Options, mesh: DeviceMesh | None) -> Options:
    if mesh is not None:
        return dataclasses.replace(options, mesh=tuple(mesh.shape), only_counts_ranks=False)
    process_groups.check_rank_count(options)
    shape = options.mesh_shape(dist.get_world_size())
    return dataclasses.replace(options, mesh=shape, only_counts_ranks=options.leaves_mesh_open)


def _device_type(tensors: list[torch.Tensor]) -> str:
    if real := [x for x in tensors if not x.is_meta]:
        return ir.device_of(real).type
    return "cuda" if torch.cuda.is_available() else "cpu"


def _changes(x: torch.Tensor, dims: list[int]) -> bool:
    return isinstance(x, torch.nn.Parameter) or set(dims) != {NO_DIM}


def _refuse_aliases(choice: weight_layouts.Choice) -> None:
    def extent(x: torch.Tensor) -> tuple[int, int, int]:
        last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        return tracing.storage_id(x), int(x.storage_offset()) * x.itemsize, int(last + 1) * x.itemsize

    dense = [(x, dims) for x, dims in choice if x.layout == torch.strided and x.numel()]
    for (one, its_dims), (other, other_dims) in pairwise(sorted(dense, key=lambda pair: extent(pair[0]))):
        overlaps = extent(one)[0] == extent(other)[0] and extent(other)[1] < extent(one)[2]
        if overlaps and (_changes(one, its_dims) or _changes(other, other_dims)):
            raise SpmdError(
                f"The model keeps two tensors, of shapes {tuple(one.shape)} and {tuple(other.shape)}, in the same "
                "memory. Once divided, they would not stay equal. Keep one, and take the view of it in forward."
            )


def _agree(checker: RankChecker, shape: tuple[int, ...], choice: weight_layouts.Choice, options: Options) -> None:
    """Check that the ranks have the same plan and weights. Once sharded, different weights would go unnoticed."""
    signature = {
        "call": "shard_weights",
        "plan": digest(shape, [(x.shape, x.dtype, x.is_meta, dims) for x, dims in choice]),
    }
    remedy = "Every rank must pass the same model, inputs and options."
    problem = "Ranks would shard their weights differently"
    checker.exchange(signature, lambda ranks: require_same(ranks, "plan", problem, remedy, show=False), options.timeout)
    split = [x for x, dims in choice if set(dims) != {NO_DIM} and not x.is_meta]
    if split and not options.broadcast_weights:
        checker.seen = SeenTensors()
        checker.watch([CheckedTensor(x, f"the weight of shape {tuple(x.shape)}", WEIGHT, is_buffer(x)) for x in split])
        checker.compare_pending(options.timeout, waits=True)


def _make_dtensors(
    model: torch.nn.Module, choice: weight_layouts.Choice, ranks: MeshExecutor, mesh: DeviceMesh, broadcasts: bool
) -> dict[int, torch.Tensor]:
    """Build the DTensor for each of the model's own tensors that changes, keyed by the old tensor's id."""
    own: set[int] = set()
    _replace(model, lambda x: own.add(id(x)) or x)  # type: ignore[func-returns-value]
    found: dict[int, torch.Tensor] = {}
    for x, dims in choice:
        if id(x) not in own or not _changes(x, dims):
            continue
        full = x.detach()
        if broadcasts and not x.is_meta:
            full = full.to(mesh.device_type).contiguous()
            for axis in range(mesh.ndim):
                dist.broadcast(full.view(-1).view(torch.uint8), group=mesh.get_group(axis), group_src=0)
        part = in_order(full[dtensors.local_slices(x.shape, mesh, dtensors.placements_of(dims))], dim_order(x))
        strides = torch.empty_like(x, device="meta").stride()
        new = dtensor.take_over(dtensors.put_together(part, mesh, dims, x.shape, strides), ranks, is_weight=True)
        found[id(x)] = torch.nn.Parameter(new, x.requires_grad) if isinstance(x, torch.nn.Parameter) else new
        modules.carry_over(x, found[id(x)])
        if x.is_leaf and x.grad is not None:
            found[id(x)].grad = x.grad
    return found


def _replace(model: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Apply `change` to every tensor that the model's modules hold, in containers too."""
    walk = Walk(change)
    for module in model.modules():
        walk.attributes_of(module)
        for table in modules.tensor_tables(module):
            walk(table)
