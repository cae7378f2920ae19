"""The internals of `nn.Module`, and of the wrapper that `torch.compile` returns."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo

MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
ORIGINAL = "_orig_mod"
_HOOKS = [f"_{way}_{when}hooks" for way in ("forward", "backward") for when in ("", "pre_")]


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def children_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield the direct submodules, faster than `children` does."""
    return (child for child in module._modules.values() if child is not None)


class PassesAsCompiled:
    """A mixin with the attributes through which Accelerate, diffusers and Lightning unwrap a compiled module."""

    original_module: Callable[[], torch.nn.Module]
    compile_likewise: Callable[..., Any]
    backend_options: Callable[[], dict[str, Any]]

    _orig_mod = property(lambda self: self.original_module())
    dynamo_ctx = property(lambda self: self.compile_likewise)
    _compile_kwargs = property(lambda self: {"backend": "spmd", "options": self.backend_options()})


class _NominalOptimizedModule(torch._dynamo.OptimizedModule):
    """A base class that passes `isinstance(x, OptimizedModule)`, but keeps `nn.Module`'s own methods."""

    training = True

    def __bool__(self) -> bool:
        return type(self).__len__ is torch._dynamo.OptimizedModule.__len__ or len(self) > 0


for _name in vars(torch._dynamo.OptimizedModule).keys() & dir(torch.nn.Module):
    if callable(getattr(torch.nn.Module, _name)):
        setattr(_NominalOptimizedModule, _name, getattr(torch.nn.Module, _name))


def bases_of_compiled(cls: type[torch.nn.Module]) -> tuple[type, ...]:
    """Return the base classes for a compiled version of `cls`, so that it is both a `cls` and an `OptimizedModule`."""
    if issubclass(cls, torch._dynamo.OptimizedModule):
        return (cls,)
    return (_NominalOptimizedModule,) if cls is torch.nn.Module else (cls, _NominalOptimizedModule)


def hook_tables(modules: Sequence[torch.nn.Module]) -> list[dict[int, Any]]:
    """List the dicts that hold the modules' forward and backward hooks, and the global ones. None is empty."""
    tables = [own[name] for own in map(vars, modules) for name in _HOOKS if own[name]]
    return tables + [table for name in _HOOKS if (table := getattr(torch.nn.modules.module, f"_global{name}"))]


@contextlib.contextmanager
def without_hooks(modules: Sequence[torch.nn.Module]) -> Iterator[bool]:
    """Remove the modules' forward and backward hooks, and the global ones, in this context. Yield whether any exist."""
    saved = [(table, dict(table)) for table in hook_tables(modules)]
    for table, _ in saved:
        table.clear()
    try:
        yield bool(saved)
    finally:
        for table, hooks in saved:
            table.update(hooks)


def carry_over(old: torch.Tensor, new: torch.Tensor) -> None:
    """Give `new` the hooks of `old`, and the attributes that a user has set on it."""
    vars(new).update(vars(old) | vars(new))
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)
