"""Fake tensors, and tracing with them."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.attention
import torch.utils._device
import torch.utils._pytree as pytree
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload as Op
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from spmd_compiler.torch_private import recording
from spmd_compiler.torch_private.schemas import Decompositions, is_composite
from spmd_compiler.torch_private.subclasses import without_saved_tensor_hooks

MAX_ATTENTION_RESULTS = 1024
without_autocast = torch._C._DisableAutocast
untraced = proxy_tensor.disable_proxy_modes_tracing


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def fake_mode_of(graph: fx.Graph) -> FakeTensorMode:
    values = (value for node in graph.nodes for value in pytree.tree_leaves(node.meta.get("val")))
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None) or new_fake_mode()


def is_factory(function: object) -> bool:
    """Return whether the function makes a tensor on the default device, as `torch.zeros` does."""
    return function in torch.utils._device._device_constructors()


def default_device() -> torch.device | None:
    """Return the device of the innermost `with torch.device(...)`. The public getter would initialize the GPU."""
    return torch.utils._device.CURRENT_DEVICE


def any_fake(values: Sequence[Any]) -> bool:
    return FakeTensor in map(type, values)


def storage_id(tensor: torch.Tensor) -> int:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # as inside `vmap`
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step out of tracing, to compute a constant."""
    with _disable_current_modes(), unset_fake_temporarily(), torch._C._DisablePythonDispatcher(), recording.paused():
        yield


def torch_result(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run `function` on fakes of its arguments, with torch's own op definitions even while `redefining` is in force."""

    def fake(x: torch.Tensor) -> torch.Tensor:
        shape, strides = tuple(map(int, x.shape)), tuple(map(int, x.stride()))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    with real_tensors(), FakeTensorMode(), without_saved_tensor_hooks():
        args, kwargs = pytree.tree_map_only(torch.Tensor, fake, (args, kwargs))
        return function(*args, **kwargs)


def torch_result_and_ops(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, set[Op]]:
    """Return the `torch_result`, and the set of ops that torch's own definitions dispatched for it."""
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.add(op)
            return op(*args, **kwargs or {})

    def recorded(*fakes: Any, **named: Any) -> Any:
        with Recorder():
            return function(*fakes, **named)

    return torch_result(recorded, *args, **kwargs), called


_attention_results: dict[Any, tuple[Any, set[Op]]] = {}


def attention_result_and_ops(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, set[Op]]:
    """Memoize `torch_result_and_ops` by all that torch's choice of an attention kernel depends on."""

    def described(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return repr(x)
        return tuple(map(int, x.shape)), tuple(map(int, x.stride())), x.dtype, x.device, x.requires_grad

    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    determinism = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.backends.cudnn.enabled
    settings = repr((attention_settings(), autocast, determinism, modes))
    key = function, settings, tuple(kwargs), *map(described, (*args, *kwargs.values()))
    if key not in _attention_results:
        if len(_attention_results) >= MAX_ATTENTION_RESULTS:
            _attention_results.clear()
        _attention_results[key] = torch_result_and_ops(function, *args, **kwargs)
    return _attention_results[key]


def ops_called_by(function: Callable[..., Any], args: Any, kwargs: Any) -> set[Op]:
    """Return the ops that a call on Dynamo's fake tensors comes down to. It changes none of them and adds no guard."""

    def current(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape = list(map(size_hint, value.shape))
            with FakeTensorMode():
                return torch.empty(shape, dtype=value.dtype, device=value.device)
        return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value

    args, kwargs = pytree.tree_map(current, (args, kwargs))
    return torch_result_and_ops(function, *args, **kwargs)[1]


def attention_settings() -> object:
    """List the attention backends that `sdpa_kernel` allows, in order of priority."""
    return [each.name for each in torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)]


@contextlib.contextmanager
def without_backend(name: str) -> Iterator[None]:
    """Switch off "mkldnn" or "cudnn". Their public `flags` would reset the user's other settings meanwhile."""
    was_enabled, enable = getattr(torch.backends, name).enabled, getattr(torch._C, f"_set_{name}_enabled")
    enable(False)
    try:
        yield
    finally:
        enable(was_enabled)


def torch_composite(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the C++ definition of an op that `redefining` has replaced."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def trace(
    function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode, decompositions: Decompositions
) -> fx.GraphModule:
    with (
        mode,
        enable_python_dispatcher(),
        without_autocast(),
        torch.no_grad(),
        torch._guards.tracing(None),
        mock.patch.object(mode, "allow_non_fake_inputs", True),  # for constants
        _use_lazy_graph_module(True),  # few traces are ever run
    ):
        return proxy_tensor.make_fx(function, dict(decompositions))(*inputs)


class _Dispatched(Exception):
    pass


class _Stopping(TorchDispatchMode):
    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":  # a fake's device, for one
            return op(*args, **kwargs or {})
        raise _Dispatched


def trace_op(
    op: Op,
    arguments: Callable[[Sequence[Any]], Any],
    inputs: Sequence[Any],
    mode: FakeTensorMode,
    table: Decompositions,
) -> fx.GraphModule | None:
    """Build the graph that `trace` would make of one call of `op`, or return None if that would decompose it.

    `arguments` puts the inputs among the op's args and kwargs. This saves the milliseconds of setting up a tracer.
    """
    if is_composite(op) or not op.py_kernels.keys() <= {torch._C.DispatchKey.Meta} or "lift_fresh" in op.__name__:
        return None
    args, kwargs = arguments(inputs)
    with mode:
        try:
            with _Stopping():
                if op in table and table[op](*args, **kwargs) is not NotImplemented:
                    return None
        except _Dispatched:
            return None
        result = op(*args, **kwargs)
    graph = fx.Graph()

    def valued(node: fx.Node, value: Any) -> fx.Node:
        node.meta["val"] = value
        return node

    placeholders = [valued(graph.placeholder(f"inputs_{at + 1}"), x) for at, x in enumerate(inputs)]
    args, kwargs = arguments(placeholders)
    outputs = [node := valued(graph.call_function(op, tuple(args), kwargs, name=op.overloadpacket.__name__), result)]
    if not isinstance(result, torch.Tensor):
        tensors = [(at, x) for at, x in enumerate(result) if x is not None]
        if not all(isinstance(x, torch.Tensor) for _, x in tensors):
            return None
        outputs = [valued(graph.call_function(operator.getitem, (node, at)), x) for at, x in tensors]
    graph.output(outputs)
    return _LazyGraphModule(torch.nn.Module(), graph)


def graph_being_traced() -> fx.Graph:
    if recorder := recording.current():
        return recorder.graph
    return proxy_tensor.get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def node_of(tensor: torch.Tensor) -> fx.Node:
    if recorder := recording.current():
        return recorder.node_of(tensor)
    return proxy_tensor.get_proxy_slot(tensor, proxy_tensor.get_proxy_mode().tracer).proxy.node  # type: ignore[union-attr]


def symbolic_expression(value: Any) -> Any:
    """Return the sympy expression of a SymInt, SymFloat or SymBool."""
    return value.node.expr


def size_hint(size: Any) -> int:
    """Return a size's current value, without adding a guard on it."""
    return size if isinstance(size, int) else int(size.node.hint)


def is_view(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value._base is not None


def specialize(value: torch.SymInt) -> int | None:
    """Guard on a size's current value and return it. Return None if it depends on tensor data."""
    return int(value) if value.node.has_hint() else None
