"""What a wrapper subclass, which has no memory of its own, needs of the dispatcher, of autograd and of fakes."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload as Op
from torch._subclasses import fake_tensor, functional_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, free_unbacked_symbols

Ints = Sequence[int]
Subclass = TypeVar("Subclass", bound=type[torch.Tensor])
Result = TypeVar("Result")
NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
HAS_NO_SHAPE_FUNCTION = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)

_INCLUDED = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView)
_EXCLUDED = functools.reduce(
    torch._C.DispatchKeySet.add,
    [key for name, key in torch._C.DispatchKey.__members__.items() if name.startswith("Autocast")],
    torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU),
)
# In torch 2.11, `is_fake` raises for a subclass with no tensor inside. Where it does not, Dynamo is spared the guards.
_INNER_TENSORS = ("_nothing",) if torch.__version__ < "2.14" else ()

_thread = threading.local()

new_wrapper = torch.Tensor._make_wrapper_subclass
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_torch_functions = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowAutograd
with_subclass_functions = torch._C._EnableTorchFunction
python_dispatcher = enable_python_dispatcher
pack_padded_sequence = torch._pack_padded_sequence
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
backward_number = torch._C._current_graph_task_id  # -1 outside a backward


class TracedAsPlain(torch.Tensor):
    """A subclass that Dynamo traces as a plain tensor of its shape, while it passes the backend the instance itself."""

    _nothing = torch.empty(0, device="cpu")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(_INNER_TENSORS), (self.dtype, self.device, _offset_of(self))

    @staticmethod
    def __tensor_unflatten__(_: Any, context: Any, shape: Ints, strides: Ints) -> torch.Tensor:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL):
            # AOTAutograd is at work for another backend. Dynamo answers this error by running the function eagerly.
            raise fake_tensor.UnsupportedFakeTensorException("only the backend spmd compiles for sharded tensors")
        dtype, device, offset = context
        return strided_fake(torch._guards.detect_fake_mode(), shape, strides, offset, dtype, device)

    def _is_view(self) -> bool:
        """Deny being a view. Dynamo would replay the view, and expect a subclass as its result."""
        return False


def _offset_of(wrapper: torch.Tensor) -> int:
    with without_subclass_functions():
        return int(wrapper.storage_offset())


def named_as_tensor(cls: Subclass) -> Subclass:
    """Make `cls` report the module "torch" and the name "Tensor".

    opt_einsum and similar libraries choose their backend by the top-level module of an operand's type, and would look
    for `tensordot` in this package. FX in turn looks a type up by name in that module, so the name must exist there.
    """
    cls.__module__, cls.__name__, cls.__qualname__ = "torch", "Tensor", "Tensor"
    return cls


def is_plain_subclass(x: object) -> bool:
    """Return whether `x` is a subclass instance with memory of its own, whose type passes to the results of its ops."""
    cls = type(x)
    if cls is torch.Tensor or not issubclass(cls, torch.Tensor) or issubclass(cls, torch.nn.Parameter):
        return False
    has_function = cls.__torch_function__ is not torch._C._disabled_torch_function_impl
    return has_function and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def when_made_a_parameter(cls: type[torch.Tensor], convert: Callable[[Any], torch.nn.Parameter]) -> None:
    """Make `Parameter(x)` return `convert(x)` for an `x` of the class `cls`. Torch would only flag a detached `x`.

    `x` itself counts as a parameter if its `spmd_origin` does.
    """

    @torch.compiler.disable
    def is_flagged(x: Any) -> bool:
        return isinstance(x.spmd_origin, torch.nn.Parameter)

    @torch.compiler.disable
    def flag(x: torch.Tensor, _: bool) -> None:
        with with_subclass_functions():
            torch.utils.swap_tensors(x, convert(x))

    cls._is_param = property(is_flagged, flag)  # type: ignore[assignment]


def is_method_of(cls: type, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(cls, name))


def strided_fake(mode: Any, shape: Ints, strides: Ints, offset: int, dtype: torch.dtype, device: Any) -> torch.Tensor:
    extent = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides) if size)
    storage = torch.empty(extent, dtype=dtype, device="meta").untyped_storage()
    meta = torch.empty(0, dtype=dtype, device="meta").set_(storage, offset, shape, strides).data  # version 0
    return mode.fake_tensor_converter.from_meta_and_device(mode, meta, device)


def set_geometry(wrapper: torch.Tensor, shape: Ints, strides: Ints, offset: int) -> None:
    """Change a wrapper's shape, strides and offset in place, as `unsqueeze_` and similar ops do."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        was_included = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            wrapper.as_strided_(shape, strides, offset)
        finally:
            torch._C._set_meta_in_tls_dispatch_include(was_included)


def with_default_keys() -> contextlib.AbstractContextManager[Any]:
    """Restore the top-level dispatch keys. Inside `__torch_dispatch__`, lazy conjugation and negation are ignored."""
    return torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)


def call_without_grad(function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` under `with_default_keys` and `no_grad`. The latter's own context takes as long as a small op."""
    was_enabled = torch.is_grad_enabled()
    with torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED):
        if not was_enabled:
            return function(*args)
        with torch._C.DisableTorchFunction():  # a mode would see the switch
            torch._C._set_grad_enabled(False)
        try:
            return function(*args)
        finally:
            with torch._C.DisableTorchFunction():
                torch._C._set_grad_enabled(True)


@contextlib.contextmanager
def as_at_top_level() -> Iterator[None]:
    """Suspend the caller's modes, hooks and grad mode, so that an op can be traced from anywhere in the user's code."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.utils._python_dispatch._disable_current_modes(),
            with_default_keys(),
            torch._C._EnableTorchFunction(),
            without_saved_tensor_hooks(),
            # FX would patch nn.Module for each trace, which takes longer than the trace of one op.
            mock.patch.object(torch.fx._symbolic_trace._Patcher, "patch_method", lambda *_, **__: None),
        ):
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it mutates no operand. An operand that it returns holds the values written to it."""
    return functional_tensor.dispatch_functionalize(function, functional_tensor.FunctionalTensorMode())


def fakes_of(values: Sequence[Any], require_grad: Sequence[bool]) -> list[Any]:
    """Make fake leaves with fixed sizes in a new fake mode, for the tensors among `values`.

    A tuple stands for a tensor too: its shape, strides, offset, dtype and device.
    """
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)

    def fake(x: Any, flag: bool) -> torch.Tensor:
        geometry = x if isinstance(x, tuple) else (x.shape, x.stride(), _offset_of(x), x.dtype, x.device)
        with torch.inference_mode(False):
            return strided_fake(mode, *geometry).requires_grad_(flag)

    return [fake(x, flag) if isinstance(x, torch.Tensor | tuple) else x for x, flag in zip(values, require_grad)]


@contextlib.contextmanager
def tracing_context_of(fakes: Sequence[Any]) -> Iterator[None]:
    """Enter the `TracingContext` that Dynamo gives a backend, for a later compile. Inductor's caches need one."""
    modes = [x.fake_mode for x in fakes if isinstance(x, fake_tensor.FakeTensor)]
    mode = modes[0] if modes else fakes_of([torch.empty(0)], [False])[0].fake_mode
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        without_saved_tensor_hooks() if has_saved_tensor_hooks() else contextlib.nullcontext(),
    ):
        yield


def is_below_autograd() -> bool:
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    return is_excluded and not torch.is_inference_mode_enabled()


def has_saved_tensor_hooks() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))  # type: ignore[attr-defined]


def without_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    """Mask the saved-tensor hooks, so that a user's checkpoint does not count what fakes save."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return contextlib.nullcontext()  # as under `torch.func`, which allows no hooks
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)


def lacks_values(error: BaseException) -> bool:
    """Return whether code raised this error because its tensors are fakes."""
    return isinstance(error, NEEDS_VALUES) or ".numpy() is not supported for tensor subclasses" in str(error)


def depends_on_data(value: Any) -> bool:
    """Return whether a traced number, or the shape of a traced tensor, depends on tensor values."""
    is_traced = isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_traced and bool(free_unbacked_symbols(value))


def new_static_fake_mode() -> Any:
    """Make a fake mode in which an op whose shape depends on values raises one of NEEDS_VALUES."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def static_fake_mode() -> Any:
    """Return such a mode that this thread keeps. Making one walks the stack."""
    if not hasattr(_thread, "fake_mode"):
        _thread.fake_mode = new_static_fake_mode()
    return _thread.fake_mode


def after_backward(callback: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def is_autograds_thread() -> bool:
    """Return whether this is a backward on a thread that Python did not start, as a GPU's is."""
    return backward_number() >= 0 and isinstance(threading.current_thread(), threading._DummyThread)


def leaf_being_accumulated() -> torch.Tensor | None:
    """Return the tensor whose `grad` autograd is writing now, if any."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


@functools.cache
def written_names(op: Op) -> tuple[str, ...]:
    return tuple(each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)


def is_only_composite(op: Op) -> bool:
    """Return whether the op has no kernel of its own, so that autograd would have decomposed it."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def is_lazy(x: torch.Tensor) -> bool:
    """Return whether `x`'s values are not those in its memory. A derivative that is known to be zero has no memory."""
    return x.is_conj() or x.is_neg() or x._is_zerotensor()


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def with_versions(pairs: Sequence[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """Give each tensor that version in this context."""
    tensors = tuple(x for x, _ in pairs)
    with torch.autograd._unsafe_preserve_version_counter(tensors):  # type: ignore[attr-defined]
        torch._C._autograd._unsafe_set_version_counter(tensors, tuple(version for _, version in pairs))  # type: ignore[attr-defined]
        yield


def share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.layout == other.layout == torch.strided and torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def with_version_of(wrapper: torch.Tensor, inner: torch.Tensor) -> torch.Tensor:
    """Detach `inner` and give it the wrapper's version counter, so that a write to either counts for both."""
    if wrapper.is_inference() or inner.is_inference():
        return inner.detach()
    with torch._C._DisableTorchDispatch():
        result = wrapper.detach()  # a plain tensor with no memory
    result.data = inner
    return result


def copies(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Copy tensors of one dtype and device, in one kernel launch if the dtype allows it."""
    if tensors[0].dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64):
        return [x.clone() for x in tensors]
    return torch._foreach_mul(tensors, True)


def generator_states() -> list[torch.Tensor]:
    """Return the state of the CPU's random generator, and that of this rank's GPU if it uses one."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


@contextlib.contextmanager
def using_generator_states(states: Sequence[torch.Tensor]) -> Iterator[None]:
    def install(chosen: Sequence[torch.Tensor]) -> None:
        for state, setter in zip(chosen, (torch.set_rng_state, torch.cuda.set_rng_state)):
            setter(state)

    own = generator_states()
    install(states[: len(own)])
    try:
        yield
    finally:
        install(own)


def dynamo_is_off() -> bool:
    stance = torch._dynamo.eval_frame._stance.stance
    return stance == "force_eager" or bool(torch._dynamo.config.disable)
