"""`spmd_compiler.compile`, and the module that it returns."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from typing_extensions import Unpack

from spmd_compiler.eager.calls import current_call
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.runner import Runner, Settings
from spmd_compiler.options.keywords import BackendOptions
from spmd_compiler.options.parse import parse_options
from spmd_compiler.planner.inputs import LARGE
from spmd_compiler.runtime.world import is_distributed, join_world
from spmd_compiler.torch_private import cache_folder, call_sites, modules

MAX_METHODS = 64  # of one module. A tool may replace `forward` again and again.


def compile(
    model: Callable[..., Any],
    *,
    fullgraph: bool = False,
    methods: Sequence[str] | str = (),
    compile_after: int = 0,
    dynamic: bool | None = None,
    **options: Unpack[BackendOptions],
) -> Any:
    """Compile a module or a function so that its tensors stay sharded from its first line to its last.

    Unlike under `torch.compile(backend="spmd")`, they stay sharded across graph breaks, and inputs and weights may be
    DTensors. Every rank must make the same calls.

    Args:
        model: A module or a function.
        fullgraph: Raise at a graph break.
        methods: The names of further methods of the module to shard, such as "decode". A method that is passed a
            DTensor is sharded in any case.
        compile_after: The number of calls with each input size that run op by op before the model is compiled.
        dynamic: As in `torch.compile`. By default, the second size gets a program that serves later ones too. True asks
            for that at once, and False for a program for each size.
        **options: The backend's options, such as `mesh`, `shard` and `memory_budget`, which `BackendOptions` describes.
            Inductor's options are accepted too.

    Returns:
        For a module, an instance of its own class with the same weights, hooks and attributes. Otherwise a function.
        Its outputs are DTensors if any input is one, and otherwise plain tensors that are the same on every rank.

    Example:
        >>> model = spmd_compiler.compile(torch.nn.Conv2d(3, 8, 3), shard=-1)
        >>> model(torch.randn(1, 3, 64, 256)).mean().backward()
    """
    if not callable(model):
        raise SpmdError(f"spmd_compiler.compile takes a module or a function, not {type(model).__name__}.")
    if not isinstance(fullgraph, bool):
        raise SpmdError(f"fullgraph={fullgraph!r} must be True or False.")
    if type(compile_after) is not int or compile_after < 0:
        raise SpmdError(f"compile_after={compile_after!r} must be a number of calls, 0 or more.")
    if not isinstance(dynamic, bool | None):
        raise SpmdError(f"dynamic={dynamic!r} must be True, False or None.")
    cache_folder.replace_unwritable_cache()
    parsed = dataclasses.replace(parse_options(options), dynamic=dynamic)
    settings = Settings(parsed, fullgraph, _method_names(model, methods), compile_after, dict(options))
    if isinstance(model, torch.nn.Module):
        return compiled_module(model, settings)
    runner = Runner(model, settings)
    return functools.wraps(model)(lambda *args, **kwargs: runner(*args, **kwargs))


def _method_names(model: Any, methods: Any) -> tuple[str, ...]:
    """Validate the argument `methods`, which may also be one string of names."""
    names = re.findall(r"[^,\s]+", methods) if isinstance(methods, str) else methods
    if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) for name in names):
        raise SpmdError(f"methods={methods!r} must be a list of names, such as ['decode'].")
    if names and not isinstance(model, torch.nn.Module):
        raise SpmdError("Only a module has methods to split. Pass the module, or leave out `methods`.")
    for name in names:
        if not callable(getattr(model, name, None)):
            raise SpmdError(f"{type(model).__name__} has no method {name!r}. Check the names in `methods`.")
    return tuple(names)


class CompiledModule(modules.PassesAsCompiled):
    """The first base class of a compiled module. The model's own class comes after it.

    A compiled module shares its model's `__dict__`, so the two have the same weights, hooks and attributes. Only
    `forward` and the model's own methods differ.
    """

    _own: _Own

    def __init_subclass__(cls, **_: Any) -> None:
        """Skip the hook of the model's class, which may keep a register of its subclasses."""

    @call_sites.calls_module
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # which runs the model's hooks

    @property
    def forward(self) -> Callable[..., Any]:
        return self._own.forward

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            self._own.forward = value
        elif name == "__class__" and value.__name__.startswith("Parametrized"):
            raise SpmdError("A compiled module cannot be parametrized. Parametrize the model that you have compiled.")
        elif name == "__class__":
            object.__setattr__(self, name, value)
        elif name != modules.ORIGINAL:
            setattr(self._own.model, name, value)
        elif value is not self._own.model:
            _attach(self, value, self._own.settings)

    def __delattr__(self, name: str) -> None:
        if name == "forward":
            self._own.forward = self._own.compiled_forward
        else:
            delattr(self._own.model, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own.model, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Module:
        return compiled_module(copy.deepcopy(self._own.model, memo), dataclasses.replace(self._own.settings))

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return CompiledModule, (self._own.model, dataclasses.replace(self._own.settings))

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Unpickle a compiled module, or make a plain model where the model's code calls `type(self)(...)`."""
        if cls is CompiledModule:
            return compiled_module(*args, **kwargs)
        return cls._model_class(*args, **kwargs)  # type: ignore[attr-defined]

    def __init__(self, *_: Any) -> None:
        """Do nothing: Python calls this on the finished module that `__new__` has unpickled."""

    def original_module(self) -> torch.nn.Module:
        return self._own.model

    def compile_likewise(self, function: Callable[..., Any]) -> Callable[..., Any]:
        runner = Runner(function, self._own.settings, self._own.root)
        return functools.wraps(function)(lambda *args, **kwargs: runner(*args, **kwargs))

    def backend_options(self) -> dict[str, Any]:
        return self._own.settings.given


def compiled_module(model: torch.nn.Module, settings: Settings) -> torch.nn.Module:
    """Make the compiled module for `model`."""
    model = model._own.model if isinstance(model, CompiledModule) else model
    compiled = object.__new__(_class_for(model, settings.methods))
    _attach(compiled, model, settings)
    return compiled


def _attach(compiled: Any, model: torch.nn.Module, settings: Settings) -> None:
    object.__setattr__(compiled, "__dict__", vars(model))
    object.__setattr__(compiled, "_own", _Own(model, settings))


def _class_for(model: torch.nn.Module, methods: tuple[str, ...]) -> Any:
    """Make the class of a compiled module. It has the name of the model's class, which libraries write into files."""
    cls = type(model)

    def method(name: str) -> property:
        return property(lambda self: self._own.method(name))

    own = [name for name in dir(cls) if inspect.isfunction(inspect.getattr_static(cls, name, None))]
    own += [name for name, value in vars(model).items() if inspect.ismethod(value)]
    names = {name for name in own if not (name.startswith("__") or hasattr(torch.nn.Module, name))}
    names |= set(methods) - {"forward", "__call__"}
    attributes = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    attributes |= {"__slots__": ("_own",), "_model_class": cls, **{name: method(name) for name in names}}
    bases = CompiledModule, *modules.bases_of_compiled(cls)
    return types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(attributes))


class _Own:
    """The state that a compiled module does not share with its model."""

    def __init__(self, model: torch.nn.Module, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.root = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        self.runner = functools.lru_cache(MAX_METHODS)(lambda method: Runner(method, settings, self.root))
        self.warned: set[str] = set()

        def forward(*args: Any, **kwargs: Any) -> Any:
            if current_call():  # the outer call shards this one too
                return model(*args, **kwargs)
            return self.call_model(args, kwargs)

        with contextlib.suppress(TypeError, ValueError):  # `wraps` would let libraries unwrap it to the eager one
            forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
        self.forward = self.compiled_forward = forward

    @torch.compiler.disable
    def call_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A second thread would find the replaced `forward`, or run the model unsharded.
        with join_world().threads.holding(runs_python=True) if is_distributed() else contextlib.nullcontext():
            return self._call_with_hooks(args, kwargs)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model with its `forward` replaced, for this call only, by the compiled one.

        So the outermost hooks run eagerly. Those of FSDP and `distribute_module` cannot be traced.
        """
        attributes = vars(self.root)
        own = {name: attributes[name] for name in ["forward"] if name in attributes}

        def restore() -> None:
            attributes.pop("forward", None)
            attributes.update(own)

        def run_compiled(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self.runner(self.root.forward)(*args, **kwargs)

        attributes["forward"] = run_compiled
        try:
            return self.model(*args, **kwargs)
        finally:
            restore()

    def method(self, name: str) -> Any:
        """Wrap a method of the model, so that it is compiled if it gets a DTensor or is listed in `methods`.

        Left eager, a method such as `encode` would convolve the user's DTensor by DTensor's own rules.
        """
        method = getattr(self.model, name)
        if not (inspect.ismethod(method) or name in self.settings.methods):
            return method

        @functools.wraps(method, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if current_call():
                return method(*args, **kwargs)
            tensors = tensors_in((args, kwargs))
            if name in self.settings.methods or any(isinstance(x, DTensor) for x in tensors):
                return self.runner(method)(*args, **kwargs)
            if name not in self.warned and is_distributed() and any(x.numel() >= LARGE for x in tensors):
                self.warned.add(name)
                warnings.warn(
                    f"{name} gets a large plain tensor, and runs whole on this rank. To split it, pass "
                    f"methods=[{name!r}] to spmd_compiler.compile, and call it on every rank.",
                    stacklevel=2,
                )
            return method(*args, **kwargs)

        return call
