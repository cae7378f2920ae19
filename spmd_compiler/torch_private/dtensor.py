"""DTensor's internals, and patches of the places in torch that would bypass a DTensor subclass."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim.optimizer import _foreach_supported_types as _types_of_optimizers
from torch.utils import _pytree as pytree
from torch.utils._foreach_utils import _foreach_supported_types as _types_of_utilities

from spmd_compiler.torch_private.subclasses import with_default_keys, with_subclass_functions

T = TypeVar("T", bound=DTensor)
F = TypeVar("F", bound=Callable[..., Any])


def new_dtensor(
    cls: type[T],
    local: torch.Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    strides: Sequence[int],
) -> T:
    """Make a DTensor of type `cls`. Unlike `from_local`, this records no history and does not move `local`."""
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), tuple(strides), local.dtype))
    return DTensor.__new__(cls, local, spec, requires_grad=False)  # type: ignore[return-value]


def dtensor_like(cls: type[T], like: DTensor, local: torch.Tensor) -> T:
    spec = like._spec
    if local.dtype != like._local_tensor.dtype:
        return new_dtensor(cls, local, spec.mesh, spec.placements, spec.shape, spec.stride)
    return DTensor.__new__(cls, local, spec, requires_grad=False)  # type: ignore[return-value]


def local_of(x: DTensor) -> torch.Tensor:
    return x._local_tensor


def is_parameter(x: DTensor) -> bool:
    """Answer `isinstance(x, Parameter)`, without the Python of its metaclass."""
    return "_is_param" in x.__dict__


def locals_of(tensors: Sequence[DTensor]) -> list[torch.Tensor]:
    return [x._local_tensor for x in tensors]


def set_local(x: DTensor, local: torch.Tensor) -> None:
    x._local_tensor = local


def have_same_spec(one: DTensor, other: DTensor) -> bool:
    """Return whether two DTensors have the same mesh, placements, shape and strides."""
    a, b = one._spec, other._spec
    return a is b or (a.placements == b.placements and a.shape == b.shape and a.stride == b.stride and a.mesh == b.mesh)


def set_dtensor_data(x: DTensor, data: DTensor) -> None:
    """Do `x.data = data`, and also replace the local tensor and the spec, which that assignment leaves as they were."""
    torch.Tensor.data.__set__(x, data)  # type: ignore[attr-defined]
    x._local_tensor, x._spec = data._local_tensor, data._spec


def root_of(x: torch.Tensor) -> torch.Tensor:
    """Return the tensor that autograd takes `x` to be a view of, or else `x`."""
    return x if x._base is None else x._base


@functools.cache
def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Let optimizers and gradient clipping use foreach kernels on `cls`. They test the exact type, not `isinstance`."""
    _types_of_optimizers.append(cls)
    _types_of_utilities.append(cls)


def leave_to_eager_mode(cls: type[torch.Tensor]) -> None:
    """Make Dynamo break the graph at each op on a `cls`, which it would otherwise trace by DTensor's rules."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(cls)


def set_dtensor_torch_function(function: Callable[..., Any]) -> None:
    """Make `function` DTensor's `__torch_function__`, except during tracing. DTensor has none that could be hooked."""

    class UnlessTracing:
        @skip_dynamo_frame
        def __get__(self, _: Any, cls: type) -> Any:
            return original if torch._guards.TracingContext.try_get() else types.MethodType(function, cls)

    original = DTensor.__torch_function__
    DTensor.__torch_function__ = UnlessTracing()  # type: ignore[assignment, method-assign]
    DTensor._op_dispatcher._custom_op_handlers[torch.ops.aten.eq.Tensor] = _equal


def _equal(op_call: Any, args: Any, kwargs: Any) -> torch.Tensor:
    """Compute `==` through `!=`. `==` asks only its left operand's `__torch_function__`, whereas `!=` asks both."""
    with with_subclass_functions(), with_default_keys():
        return ~(args[0] != args[1])


def around_torchscript(wrapper: Callable[..., Any]) -> None:
    """Route TorchScript calls on DTensors through `wrapper(function, args, kwargs)`. They skip `__torch_function__`."""

    def patch(cls: Any) -> None:
        original = cls.__call__

        @skip_dynamo_frame
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            def script(*args: Any, **kwargs: Any) -> Any:
                with torch.jit.optimized_execution(False):  # a fused kernel would read the wrappers' memory
                    return original(self, *args, **kwargs)

            has_dtensor = any(isinstance(x, DTensor) for x in pytree.tree_leaves((args, kwargs)))
            return wrapper(script, args, kwargs) if has_dtensor else original(self, *args, **kwargs)

        cls.__call__ = call

    patch(torch._C.ScriptFunction)
    patch(torch._C.ScriptMethod)


def around_losses(wrapper: Callable[..., Any]) -> None:
    """Route eager calls of loss modules through `wrapper(function, args, kwargs)`. Dynamo ignores this attribute.

    A loss may call `torch.zeros(y.shape)`. That has no DTensor operand, so every rank would allocate all of it.
    """

    @skip_dynamo_frame
    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self._call_impl, args, kwargs)

    torch.nn.modules.loss._Loss._compiled_call_impl = call


def skip_dynamo_frame(function: F) -> F:
    """Stop Dynamo from starting a graph in `function`. Unlike `torch.compiler.disable`, this costs nothing per call."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def around_coalesced_broadcasts(wrapper: Callable[..., None]) -> None:
    """Route DDP's broadcast of weights and buffers through `wrapper(original, *args)`. It cannot send a DTensor."""
    dist._broadcast_coalesced = functools.partial(wrapper, dist._broadcast_coalesced)
