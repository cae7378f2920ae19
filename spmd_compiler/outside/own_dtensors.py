"""Our rules for a user's own DTensors, on any mesh on which we have returned a DTensor.

A library's loss may work on the target alone before it meets the output, as MONAI's `one_hot` does. By DTensor's rules
that raises or is wrong. Functions that DTensor surely gets right are left to it, and so are FSDP2's tensors.
"""

import functools
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from spmd_compiler import ir
from spmd_compiler.eager import memory
from spmd_compiler.eager.executor import Executor, MeshExecutor
from spmd_compiler.eager.tensor import Sharded, untraced, whole
from spmd_compiler.eager.torch_function import listed
from spmd_compiler.ir.fallbacks import Fallback, report_fallbacks
from spmd_compiler.outside import calls, dtensor, elementwise, losses, special_functions
from spmd_compiler.runtime import dtensors
from spmd_compiler.torch_private import pytree, tracing
from spmd_compiler.torch_private.dtensor import (
    allow_foreach,
    around_coalesced_broadcasts,
    around_losses,
    around_torchscript,
    leave_to_eager_mode,
    local_of,
    set_dtensor_torch_function,
    skip_dynamo_frame,
)
from spmd_compiler.torch_private.subclasses import without_subclass_functions

Tensor: Any = torch.Tensor
_UNCHANGING = "detach to type cpu cuda float double half bfloat16 long contiguous is_contiguous record_stream"
_LEFT_TO_TORCH = {getattr(Tensor, name) for name in _UNCHANGING.split()}
_executors: dict[DeviceMesh, Executor] = {}
_with_hook = WeakTensorKeyDictionary()


def take_over_mesh(mesh: DeviceMesh, executor: Executor) -> None:
    """Apply our rules to all DTensors on `mesh` from now on. The first call patches torch."""
    _executors[mesh] = executor
    _install()


def executor_of(mesh: DeviceMesh) -> Executor | None:
    executor = _executors.get(mesh)
    return executor if executor is not None and executor.is_current else None


@functools.cache
def _install() -> None:
    set_dtensor_torch_function(_torch_function)
    allow_foreach(dtensor.ShardedDTensor)
    leave_to_eager_mode(dtensor.ShardedDTensor)
    around_torchscript(_call_script)
    around_losses(losses.call_loss)
    memory.patch_data()
    DTensor.as_subclass = _as_subclass  # type: ignore[assignment, method-assign]
    around_coalesced_broadcasts(special_functions.broadcast_buffers)


@untraced
def _as_subclass(x: DTensor, cls: type[torch.Tensor]) -> torch.Tensor:
    """Gather `x` and convert it. MONAI's transforms make a new MetaTensor, and may then hand it to NumPy."""
    if (executor := executor_of(x.device_mesh)) is None:
        return Tensor.as_subclass(x, cls)
    if cls is torch.Tensor:
        return calls.run(_without_subclass, (x,), {}, executor)
    if dtensor.is_split(x):
        remedy = f"A new {cls.__name__} is whole: use torch's functions, or comm.gather to have it on one rank."
        report_fallbacks([Fallback("", "as_subclass", ir.current_line(), x.nbytes, remedy)], strict=False)
    return calls.run(whole, (x,), {}, executor).as_subclass(cls)


def _without_subclass(x: torch.Tensor) -> torch.Tensor:
    return x.as_subclass(torch.Tensor)


@untraced
def _call_script(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_ours = any(isinstance(x, dtensor.ShardedDTensor) for x in pytree.tree_leaves((args, kwargs)))
    return calls.run(function, args, kwargs) if is_ours else _call(function, args, kwargs)


def take_over_gradient(x: DTensor, ranks: MeshExecutor) -> None:
    """Make whatever autograd leaves in the `grad` of this leaf a `ShardedDTensor`."""

    def change_type(x: DTensor) -> None:
        with without_subclass_functions():
            if type(x.grad) is DTensor and not any(each.is_partial() for each in x.grad.placements):
                dtensor.take_over(x.grad, ranks)

    if x not in _with_hook:
        allow_foreach(dtensor.ShardedDTensor)
        _with_hook[x] = x.register_post_accumulate_grad_hook(change_type)


@skip_dynamo_frame
def _torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if len(types) > 1 and any(issubclass(kind, Sharded) for kind in types):
        return NotImplemented
    if _is_left_to_torch(function):
        with without_subclass_functions():
            return function(*args, **kwargs or {})
    return _call(function, args, kwargs or {})


@functools.lru_cache(maxsize=4096)
@skip_dynamo_frame
def _is_left_to_torch(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_for_lists = name.startswith(("_foreach_", "_fused_", "_amp_"))
    return function in dtensor.METADATA or function in _LEFT_TO_TORCH or name in ("__get__", "__set__") or is_for_lists


@untraced
def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    special = calls.SPECIAL_FUNCTIONS.get(function)
    with without_subclass_functions():
        if special in special_functions.DIFFERENTIATING:
            return special(function, *args, **kwargs)
        tensors = [x for value in (*args, *kwargs.values()) for x in listed(value) if isinstance(x, torch.Tensor)]
        if (executor := _executor_for(special, tensors)) is None:
            return function(*args, **kwargs)
    if special is special_functions.read:
        return special_functions.read_gathered(function, args, kwargs, executor)
    return calls.run(function, args, kwargs, executor=executor)


def _executor_for(special: Any, tensors: list[torch.Tensor]) -> Executor | None:
    """Return the executor for a function on these tensors, or None if DTensor's own rules are to run it."""
    theirs = [x for x in tensors if isinstance(x, DTensor)]
    executor = executor_of(theirs[0].device_mesh) if theirs else None
    if executor is None or not all(_is_data(x, theirs[0].device_mesh) for x in theirs):
        return None
    is_mixed = any(not isinstance(x, DTensor) and x.numel() > 1 for x in tensors)
    if special in elementwise.HANDLERS:
        return executor if is_mixed else None
    is_view = special is special_functions.view_as and tensors[0] is not tensors[-1]
    is_op = is_view or special in (None, special_functions.read)
    return executor if is_op and (is_mixed or any(map(dtensor.is_split, theirs))) else None


def _is_data(x: DTensor, mesh: DeviceMesh) -> bool:
    local = local_of(x)
    if isinstance(x, torch.nn.Parameter) or local.is_meta or tracing.any_fake([local]):
        return False
    return x.device_mesh == mesh and dtensors.are_supported(x.ndim, mesh, x.placements)
