"""Finds and replaces tensors in the user's containers and objects, which keep their identity."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from spmd_compiler.torch_private import modules

MAX_OBJECT_DEPTH = 3  # of objects within objects, beyond which may lie a whole trainer with its data
LONG = 256  # a longer list that starts with a number or a string is taken to hold nothing else
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), torch.Size, torch.dtype, torch.device, range})
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)


class Walk:
    """Each container is visited once. A module is only noted, in `modules`."""

    def __init__(self, change: Callable[[torch.Tensor], Any]) -> None:
        self.change = change
        self.modules: list[torch.nn.Module] = []
        self.seen: dict[int, tuple[Any, Any]] = {}  # each with what it has become

    def __call__(self, value: Any, depth: int = MAX_OBJECT_DEPTH) -> Any:
        if type(value) in _ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            return self.change(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value
            if isinstance(value, torch.nn.Module):
                self.modules.append(value)
            elif isinstance(value, tuple):
                self.seen[id(value)] = value, self._tuple(value, depth)
            elif not isinstance(value, _CODE):
                self._in_place(value, depth)
        return self.seen[id(value)][1]

    def attributes_of(self, module: torch.nn.Module) -> None:
        """Its own tensors, containers and dataclasses, apart from parameters and buffers."""
        attributes = vars(module)
        for name in attributes.keys() - modules.MODULE_INTERNALS:
            if type(old := attributes[name]) not in _ATOMS and (new := self(old, 0)) is not old:
                attributes[name] = new

    def _tuple(self, value: tuple[Any, ...], depth: int) -> tuple[Any, ...]:
        if len(value) > LONG and type(value[0]) in _ATOMS:
            return value
        items = [self(item, depth) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return getattr(value, "_make", type(value))(items)

    def _in_place(self, value: Any, depth: int) -> None:
        if isinstance(value, dict):
            self._entries(value, list(dict.items(value)), dict.__setitem__, depth)
        elif isinstance(value, list | collections.deque) and not _is_long(value):
            store = list.__setitem__ if isinstance(value, list) else type(value).__setitem__
            self._entries(value, list(enumerate(value)), store, depth)
        is_record = dataclasses.is_dataclass(value) or isinstance(value, dict | types.SimpleNamespace)
        if is_record or depth > 0:
            self._entries(value, _attributes(value), object.__setattr__, depth - (not is_record))

    def _entries(self, holder: Any, entries: list[tuple[Any, Any]], store: Any, depth: int) -> None:
        for key, old in entries:
            if (new := self(old, depth)) is not old:
                store(holder, key, new)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: dict[int, torch.Tensor] = {}
    Walk(lambda x: found.setdefault(id(x), x))(value)
    return list(found.values())


def modules_used_by(function: Callable[..., Any]) -> list[torch.nn.Module]:
    """Return the modules that a function is bound to, finds on its object, closes over or names as globals."""
    values = [getattr(function, "__self__", None)]
    if isinstance(function, functools.partial):
        values += [function.func, *function.args, *function.keywords.values(), *modules_used_by(function.func)]
    elif inspect.isfunction(function) or inspect.ismethod(function):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            used = inspect.getclosurevars(inspect.unwrap(function))
            values += [*used.nonlocals.values(), *used.globals.values()]
    owner = values[0]
    values += [] if isinstance(owner, torch.nn.Module) else getattr(owner, "__dict__", {}).values()
    return [value for value in values if isinstance(value, torch.nn.Module)]


def _is_long(items: Any) -> bool:
    return len(items) > LONG and items[0] is not None and type(items[0]) in _ATOMS


def _attributes(value: Any) -> list[tuple[str, Any]]:
    found = list(vars(value).items()) if hasattr(type(value), "__dictoffset__") and type(value).__dictoffset__ else []
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it is not set
                    found.append((name, slot.__get__(value)))
    return found
