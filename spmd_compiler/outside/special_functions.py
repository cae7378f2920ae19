"""Handlers for the functions on our DTensors that are not made of ops: autograd's, copies, and exports from torch."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.tensor import DTensor

from spmd_compiler import ir, package
from spmd_compiler.eager import memory, special_functions, tensor
from spmd_compiler.eager.executor import Executor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.tensor_types import subclass_of
from spmd_compiler.eager.torch_function import listed
from spmd_compiler.eager.values import Base, Geometry, LocalShard
from spmd_compiler.errors import SpmdError
from spmd_compiler.outside import calls, dtensor
from spmd_compiler.outside.dtensor import Link, ShardedDTensor, enter, is_autograd_leaf, is_split, ranks_of
from spmd_compiler.outside.scalars import scalars_in
from spmd_compiler.torch_private import pytree
from spmd_compiler.torch_private.dtensor import dtensor_like, local_of
from spmd_compiler.torch_private.dynamo import hides_its_history
from spmd_compiler.torch_private.subclasses import with_subclass_functions

Tensor: Any = torch.Tensor
MAX_REPLICATED_INIT = 1 << 28  # elements of a weight that is initialised with the numbers of one process
RANDOM_FILLS = ["uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_"]
HOW_TO_SAVE = (
    "Save a state_dict with torch.distributed.checkpoint.save on all ranks. For an ordinary file, call full_tensor() "
    "or get_model_state_dict with full_state_dict=True on all ranks, and save the result on one."
)


def redistributed_like(x: torch.Tensor, like: ShardedDTensor) -> ShardedDTensor:
    """Return `x` as a DTensor with the placements of `like`. A tensor of another shape keeps its own layout."""
    ranks, mesh = ranks_of(like), like.device_mesh
    if isinstance(x, ShardedDTensor) and (x.placements == like.placements or x.shape != like.shape):
        return x
    if x.shape != like.shape:
        return dtensor.to_dtensor(tensor.as_sharded(x, ranks), mesh, agree=False)
    return dtensor.to_dtensor(dtensor.redistributed(x, ranks, dtensor.layout_of(like)), mesh, like.placements)


# Autograd


def _holder(x: Any) -> Any:
    """Return the tensor that autograd tracks for `x`: `x` itself, or the `Sharded` that it wraps."""
    if not isinstance(x, ShardedDTensor) or is_autograd_leaf(x):
        return x
    return x if x._link.tensor is None and x.grad_fn is None else enter(x)


def _ask_holder(function: Any, x: ShardedDTensor) -> Any:
    is_new = x.grad_fn is not None and x.grad_fn is not x._link.node  # a module's backward hook looks for its own node
    return function(x if is_new else _holder(x))


def _get_grad(function: Any, x: ShardedDTensor) -> torch.Tensor | None:
    holder = _holder(x)
    grad = function(holder if holder.requires_grad else x)
    if isinstance(grad, Sharded):  # a hook has given it this layout
        return dtensor.to_dtensor(grad, x.device_mesh, agree=False)
    return grad if type(grad) is not DTensor else dtensor.take_over(grad, ranks_of(x))


def _set_grad(function: Any, x: Any, grad: torch.Tensor | None) -> None:
    grad = None if grad is None else redistributed_like(grad, x)
    if isinstance(holder := _holder(x), Sharded) and holder.requires_grad:
        function(holder, None if grad is None else enter(grad))  # type: ignore[arg-type]
    else:
        function(x, grad)


def _register_hook(function: Any, x: ShardedDTensor, hook: Callable[..., Any]) -> Any:
    ranks, mesh, placements, layout = ranks_of(x), x.device_mesh, x.placements, dtensor.layout_of(x)
    is_inner = isinstance(_holder(x), Sharded)  # its gradient is too, unless autograd knows it to be zero

    @torch.compiler.disable
    def run(grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None:
            return hook(grad)
        result = hook(given := dtensor.to_dtensor(dtensor.redistributed(grad, ranks, layout), mesh, placements))
        if result is not None and result is not given:  # all ranks must replace it, and with the same numbers
            ranks.executor.check_scalars(scalars_in([result, 0]))
        if result is None or isinstance(grad, Sharded) or is_inner:
            return result if result is None else tensor.as_sharded(result, ranks)
        return dtensor.to_dtensor(dtensor.redistributed(result, ranks, layout), mesh, placements)

    return function(_holder(x), run)


def _retain_grad(function: Any, x: ShardedDTensor) -> None:
    holder = _holder(x)
    if not (hides_its_history(holder) or holder.grad_fn is None or holder.retains_grad):
        _register_hook(Tensor.register_hook, x, lambda grad: grad)
    function(holder)


def _require_grad(function: Any, x: ShardedDTensor, requires_grad: bool = True) -> Any:
    holder = _holder(x)
    function(holder if holder.requires_grad else x, requires_grad)
    dtensor.update(x)
    return x if function is Tensor.requires_grad_ else None


def _detach_in_place(function: Any, x: ShardedDTensor) -> ShardedDTensor:
    function(_holder(x))
    dtensor.update(x)
    return x


def view_as(function: Any, x: torch.Tensor, other: torch.Tensor) -> Any:
    """Run `x.view_as(x)` natively on a leaf. That is how torch finds a leaf's gradient accumulator."""
    is_leaf = x is other and x.requires_grad and x.grad_fn is None
    return function(x, x) if is_leaf and torch.is_grad_enabled() else NotImplemented


def _ends(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """Unwrap a backward's outputs and their gradients, to what autograd would get inside a call."""
    outputs = list(listed(outputs))
    grads = list(grads) if isinstance(grads, list | tuple) else [grads] * len(outputs)
    for at, (x, grad) in enumerate(zip(outputs, grads)):
        if isinstance(grad, ShardedDTensor):
            ranks_of(grad).executor.check_scalars(scalars_in([grad]))
        if isinstance(x, ShardedDTensor):
            with torch.enable_grad():
                outputs[at] = enter(x, ranks_of(x).executor.outside.on_mesh(ranks_of(x).mesh))
        elif isinstance(x, DTensor):
            outputs[at] = _source(x)
            grads[at] = torch.ones_like(x) if grad is None and x.numel() == 1 else grad
        elif isinstance(grad, ShardedDTensor):
            grads[at] = enter(grad)
    return outputs, grads


def _source(x: Any) -> Any:
    """Return what autograd should differentiate for in place of `x`. Given a DTensor, it would dispatch back to us."""
    if not isinstance(holder := _holder(x), DTensor):
        return holder
    if not (isinstance(holder, ShardedDTensor) and holder.requires_grad):
        return get_gradient_edge(holder)
    with torch.enable_grad():
        return GradientEdge(*enter(holder).grad_fn.next_functions[0])  # type: ignore[union-attr]


def _backward(function: Any, tensors: Any, *args: Any, inputs: Any = None, **options: Any) -> None:
    given = options.pop("gradient", None), options.pop("grad_tensors", None), *args[:1]
    outputs, grads = _ends(tensors, next((each for each in given if each is not None), None))
    for x in listed(inputs):
        if isinstance(x, ShardedDTensor) and x.grad_fn is not None:
            _retain_grad(Tensor.retain_grad, x)
        elif isinstance(x, DTensor):
            x.retain_grad()
    sources = None if inputs is None else list(map(_source, listed(inputs)))
    with with_subclass_functions():
        special_functions.backward(outputs, grads, *args[1:], inputs=sources, **options)


def _grad(function: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    inputs, fills = listed(inputs), options.pop("materialize_grads", False)
    outputs, grads = _ends(outputs, grad_outputs)
    sources, found = list(map(_source, inputs)), []
    ranks = next((x.ranks for x in outputs if isinstance(x, Sharded)), None)
    with with_subclass_functions():
        if fills:
            options["allow_unused"] = True
        for x, grad in zip(inputs, special_functions.grad(outputs, sources, grads, **options)):
            if grad is None:
                found.append(torch.zeros_like(x) if fills else None)
            elif type(grad) is DTensor and (ranks or isinstance(x, ShardedDTensor)):
                executor = (ranks_of(x) if isinstance(x, ShardedDTensor) else ranks).executor  # type: ignore[union-attr]
                found.append(dtensor.to_dtensor(executor.adopt(grad), grad.device_mesh, agree=False))  # type: ignore[arg-type]
            else:
                found.append(redistributed_like(grad, x) if isinstance(x, ShardedDTensor) else grad)
    return tuple(found)


DIFFERENTIATING = _backward, _grad


# Memory


def _get_data(function: Any, x: ShardedDTensor) -> Any:
    if not isinstance(x._link.value, Base):
        return NotImplemented
    result = dtensor_like(ShardedDTensor, x, local_of(x).data)
    result._link = Link(x._link.value)
    return dtensor.with_subclass(result, (kind := subclass_of(x)) and kind.copied())


def _set_data(function: Any, x: Any, data: torch.Tensor) -> None:
    with with_subclass_functions(), torch.no_grad():
        data = redistributed_like(data.detach(), x)
    data._link.value.base.is_weight |= x._link.value.base.is_weight
    dtensor.set_data(x, data)


def _random_fill(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Initialise a weight with the numbers that one process would generate, and advance the generator as it would."""
    x = args[0] if args else kwargs.pop("tensor")
    others = pytree.tree_leaves((args[1:], kwargs))
    is_weight = isinstance(x, ShardedDTensor) and x._link.value.base.is_weight
    if not is_weight or x.numel() > MAX_REPLICATED_INIT or any(map(torch.is_tensor, others)):
        with with_subclass_functions():
            return calls.run(function, (x, *args[1:]), kwargs)
    if not x.is_meta:
        ranks, geometry = ranks_of(x), x._link.value.geometry
        full = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        part = LocalShard(function(full, *args[1:], **kwargs), ranks.whole)
        part = ranks.convert(Geometry.of(full), part, ranks.whole, agree=True)
        with with_subclass_functions(), torch.set_grad_enabled(torch.is_grad_enabled() and bool(args)):
            x.copy_(dtensor.from_replicated(part.tensor.as_strided(*geometry[:2]), ranks, x.device_mesh))
    return x


def _deepcopy(function: Any, x: ShardedDTensor, memo: dict[int, Any]) -> torch.Tensor:
    with with_subclass_functions():
        if not x.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy.")
        result = x.detach().clone().requires_grad_(x.requires_grad)
        if not isinstance(x, torch.nn.Parameter):
            result.grad = copy.deepcopy(x.grad, memo)
    vars(result).update(copy.deepcopy({name: value for name, value in vars(x).items() if name != "_link"}, memo))
    return result


def _only_copy(x: Any, what: str) -> torch.Tensor:
    if is_split(x):
        raise SpmdError(
            f"{ir.current_line()} {what} a tensor of shape {tuple(x.shape)}, of which this rank holds only a part. "
            + HOW_TO_SAVE
        )
    with with_subclass_functions():
        return x.detach().to_local()


def _reduce(function: Any, x: ShardedDTensor, protocol: int) -> Any:
    """Pickle a replicated DTensor as a plain tensor. Refuse a sharded one: most scripts save on one rank only."""
    local = _only_copy(x, "saves")
    is_parameter = isinstance(x, torch.nn.Parameter)
    plain = torch.nn.Parameter(local, x.requires_grad) if is_parameter else local.requires_grad_(x.requires_grad)
    return plain.__reduce_ex__(protocol)


def _export(function: Any, x: ShardedDTensor, *args: Any, **kwargs: Any) -> Any:
    return function(_only_copy(x, "asks for the memory of"), *args, **kwargs)


def _refuse_storage(function: Any, x: ShardedDTensor) -> None:
    """Raise with advice on saving. safetensors asks for the storage first."""
    raise SpmdError(f"{ir.current_line()} asks for the storage of a DTensor, which has none. {HOW_TO_SAVE}")


def _data_ptr(function: Any, x: ShardedDTensor) -> int:
    """Return an address to compare. `async_save` gets 0, by which it knows a tensor without memory of its own."""
    is_torchs = package.caller().f_globals.get("__name__", "").startswith("torch.distributed.")
    return 0 if is_torchs else memory.data_ptr(Sharded(x._link.value))


def read(function: Any, x: ShardedDTensor, *args: Any, **kwargs: Any) -> Any:
    """Run a method that gives Python the values, such as `item` or `numpy`. Gather first if `x` is sharded."""
    if not is_split(x) and isinstance(x._link.value, Base) and not _prints_placements(function, x, *args):
        is_tracked = x.requires_grad and function in (Tensor.numpy, Tensor.__array__)  # which they refuse
        return function(local_of(x).detach().requires_grad_(is_tracked), *args, **kwargs)
    with with_subclass_functions():
        return read_gathered(function, (x, *args), kwargs)


def _prints_placements(function: Any, x: DTensor, *args: Any) -> bool:
    return function is Tensor.__format__ and not (x.ndim == 0 or args[0])


def read_gathered(function: Any, args: Sequence[Any], kwargs: dict[str, Any], executor: Executor | None = None) -> Any:
    if _prints_placements(function, *args):
        return repr(args[0])
    x = args[0] if function in (Tensor.numpy, Tensor.__array__) else args[0].detach()
    if function not in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and x.numel() != 1:
        return function(torch.empty(x.shape, device="meta"), *args[1:], **kwargs)  # it raises
    result = function(calls.run(tensor.whole, (x,), {}, executor), *args[1:], **kwargs)
    if isinstance(result, np.ndarray) and is_split(x):
        result.flags.writeable = False  # it shares no memory with the tensor, so a write would be lost
    return result


def _natively(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def broadcast_buffers(original: Any, group: dist.ProcessGroup, tensors: Sequence[Any], *args: Any) -> None:
    """Broadcast buffers over `group` for DDP, without overwriting one shard of a buffer with another."""
    members, sent, gathered = set(dist.get_process_group_ranks(group)), [], []
    for x in tensors:
        if not isinstance(x, ShardedDTensor):
            sent.append(x)
        elif not is_split(x) or len(members & (holders := set(x.device_mesh.mesh.flatten().tolist()))) == 1:
            sent.append(local_of(x))
        elif not members <= holders:
            sent.append(x.full_tensor().detach())
            gathered.append((x, sent[-1]))
    if sent:
        original(group, sent, *args)
    for x, full in gathered:
        x.detach().copy_(full)


def install() -> None:
    def each_of(names: str, special: Any) -> dict[Any, Any]:
        return {functools.reduce(getattr, name.split("."), Tensor): special for name in names.split()}

    calls.SPECIAL_FUNCTIONS.update(
        {
            torch.autograd.grad: _grad,
            torch.autograd.backward: _backward,
            Tensor.backward: _backward,
            Tensor.grad.__get__: _get_grad,
            Tensor.grad.__set__: _set_grad,
            Tensor.register_hook: _register_hook,
            Tensor.retain_grad: _retain_grad,
            Tensor.view_as: view_as,
            Tensor.detach_: _detach_in_place,
            Tensor.data.__get__: _get_data,
            Tensor.data.__set__: _set_data,
            Tensor.__deepcopy__: _deepcopy,
            Tensor.__reduce_ex__: _reduce,
            **each_of("requires_grad_ requires_grad.__set__", _require_grad),
            **each_of("requires_grad.__get__ grad_fn.__get__ is_leaf.__get__ retains_grad.__get__", _ask_holder),
            Tensor.output_nr.__get__: _ask_holder,
            **each_of("item tolist numpy __array__ __format__ __bool__ __float__ __int__ __index__", read),
            Tensor.__dlpack__: _export,
            Tensor.storage: _refuse_storage,
            Tensor.data_ptr: _data_ptr,
            **each_of("untyped_storage register_post_accumulate_grad_hook _version.__get__", _natively),
            **each_of("_backward_hooks.__get__ _backward_hooks.__set__ _base.__get__ _is_view", _natively),
            **each_of("_post_accumulate_grad_hooks.__get__ _post_accumulate_grad_hooks.__set__", _natively),
            **each_of("__dir__ _use_count _cdata.__get__", _natively),
            **each_of(" ".join(RANDOM_FILLS), _random_fill),
            **dict.fromkeys(
                (torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_), _random_fill
            ),
        }
    )
