"""`compile`: tensors stay split from the first line of a model to its last, and may come and go as DTensors."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import torch_private
from spmd_compiler.backend.runner import Runner, Settings
from spmd_compiler.eager.graphs import current_call
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import parse_options
from spmd_compiler.planner.inputs import LARGE
from spmd_compiler.runtime.world import is_distributed, join_world


def compile(
    model: Callable[..., Any],
    *,
    fullgraph: bool = False,
    methods: Sequence[str] | str = (),
    compile_after: int = 0,
    **options: Any,
) -> Any:
    """Compile a module or function whose inputs may be DTensors. It takes the backend's options as keywords.

    If any input is a DTensor, so are the outputs. A module comes back as a module with the same parameters and
    the same `state_dict`. `fullgraph` makes a graph break an error. `methods` are split for plain inputs too.
    The first `compile_after` calls with each input size run op by op.
    """
    if not callable(model):
        raise SpmdError(f"spmd_compiler.compile takes a module or a function, not {type(model).__name__}.")
    if not isinstance(fullgraph, bool):
        raise SpmdError(f"fullgraph={fullgraph!r} must be True or False.")
    if type(compile_after) is not int or compile_after < 0:
        raise SpmdError(f"compile_after={compile_after!r} must be a number of calls, 0 or more.")
    torch_private.replace_unwritable_cache()
    settings = Settings(parse_options(options), fullgraph, _method_names(model, methods), compile_after)
    if isinstance(model, torch.nn.Module):
        return CompiledModule(model, settings)
    runner = Runner(model, settings)
    return functools.wraps(model)(lambda *args, **kwargs: runner(*args, **kwargs))


def _method_names(model: Any, methods: Any) -> tuple[str, ...]:
    names = re.findall(r"[^,\s]+", methods) if isinstance(methods, str) else methods
    if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) for name in names):
        raise SpmdError(f"methods={methods!r} must be a list of names, such as ['decode'].")
    if names and not isinstance(model, torch.nn.Module):
        raise SpmdError("Only a module has methods to split. Pass the module, or leave out `methods`.")
    for name in names:
        if not callable(getattr(model, name, None)):
            raise SpmdError(f"{type(model).__name__} has no method {name!r}. Check the names in `methods`.")
    return tuple(names)


class CompiledModule(torch.nn.Module):
    """Shares the model's parameters, buffers and children, under their own names."""

    def __init__(self, model: torch.nn.Module, settings: Settings) -> None:
        super().__init__()
        root = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        shared, runner = torch_private.module_contents(model), Runner(root.forward, settings, root)
        vars(self).update(shared, _model=model, _root=root, _settings=settings, _runner=runner)
        vars(self).update(_methods={}, _warned=set())
        del vars(self)["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if current_call():  # the outer call splits this one too
            return self._model(*args, **kwargs)
        return self._call_model(args, kwargs)

    @torch.compiler.disable
    def _call_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A second thread would find the stand-in for `forward`, or run the model whole.
        with join_world().turns.taking(lends=True) if is_distributed() else contextlib.nullcontext():
            return self._call_with_hooks(args, kwargs)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The outermost hooks run eagerly: those of FSDP and `distribute_module` cannot be traced.
        attributes = vars(self._root)
        own = {name: attributes[name] for name in ["forward"] if name in attributes}

        def restore() -> None:
            attributes.pop("forward", None)
            attributes.update(own)

        def run_compiled(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._runner(*args, **kwargs)

        attributes["forward"] = run_compiled
        try:
            return self._model(*args, **kwargs)
        finally:
            restore()

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self):
            return super().__getattr__(name)
        value = getattr(self._model, name)
        is_method = inspect.ismethod(value) or name in self._settings.methods
        return self._splitting(name, value) if is_method else value

    def _splitting(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Left eager, a method such as `encode` would convolve by DTensor's own rules, which can be wrong."""

        @functools.wraps(method, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if current_call():
                return method(*args, **kwargs)
            tensors = tensors_in((args, kwargs))
            if name in self._settings.methods or any(isinstance(x, DTensor) for x in tensors):
                if method not in self._methods:
                    self._methods[method] = Runner(method, self._settings, self._root)
                return self._methods[method](*args, **kwargs)
            if name not in self._warned and is_distributed() and any(x.numel() >= LARGE for x in tensors):
                self._warned.add(name)
                warnings.warn(
                    f"{name} gets a large plain tensor, and runs whole on this rank. To split it, pass "
                    f"methods=[{name!r}] to spmd_compiler.compile, and call it on every rank.",
                    stacklevel=2,
                )
            return method(*args, **kwargs)

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = "_model" not in vars(self) or name in vars(self) or name in ("__class__", "forward")
        super().__setattr__(name, value) if is_ours else setattr(self._model, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        return CompiledModule(copy.deepcopy(self._model, memo), dataclasses.replace(self._settings))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._model, dataclasses.replace(self._settings))

    def train(self, mode: bool = True) -> CompiledModule:
        self._model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)
