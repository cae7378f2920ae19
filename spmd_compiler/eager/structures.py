"""Finds and replaces the tensors in the user's containers, objects and modules, and finds the modules of a function."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from spmd_compiler.torch_private.modules import MODULE_INTERNALS

MAX_OBJECT_DEPTH = 3  # of objects within objects. Deeper, there may be a whole trainer with its data.
LONG = 256  # a longer list that starts with a number or a string is taken to hold no tensor
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), torch.Size, torch.dtype, torch.device, range})
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)


class Walk:
    """Replaces each tensor in a structure by `change(tensor)`.

    Unlike pytree, it enters plain objects too, and changes containers in place, so that they keep their identity. Only
    tuples are made anew. Each container is visited once. A module is not entered, but listed in `modules`.
    """

    def __init__(self, change: Callable[[torch.Tensor], Any] = lambda x: x) -> None:
        self.change = change
        self.modules: list[torch.nn.Module] = []
        self.seen: dict[int, tuple[Any, Any]] = {}  # by id: each container, and what it has become

    def __call__(self, value: Any, depth: int = MAX_OBJECT_DEPTH) -> Any:
        """Return `value` with its tensors replaced. At `depth` 0, only containers and dataclasses are entered."""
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
        """Walk a module's own attributes, apart from its parameters, buffers and submodules."""
        attributes = vars(module)
        for name in attributes.keys() - MODULE_INTERNALS:
            kind = type(old := attributes[name])
            if kind in _ATOMS or (kind is tuple and _ATOMS.issuperset(map(type, old))):  # most are, and each call asks
                continue
            if (new := self(old, 0)) is not old:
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
        if dataclasses.is_dataclass(value) or isinstance(value, dict | types.SimpleNamespace):
            self._entries(value, list(attributes_in(value).items()), object.__setattr__, depth)
        elif depth > 0:
            self._entries(value, list(attributes_in(value).items()), object.__setattr__, depth - 1)

    def _entries(self, holder: Any, entries: list[tuple[Any, Any]], store: Any, depth: int) -> None:
        for key, old in entries:
            if (new := self(old, depth)) is not old:
                store(holder, key, new)


def tensors_in(value: Any, depth: int = MAX_OBJECT_DEPTH) -> list[torch.Tensor]:
    """List the tensors that a `Walk` finds, each once."""
    found: dict[int, torch.Tensor] = {}
    Walk(lambda x: found.setdefault(id(x), x))(value, depth)
    return list(found.values())


def modules_in(value: Any) -> list[torch.nn.Module]:
    """List the modules that a `Walk` finds, without their submodules."""
    walk = Walk()
    walk(value)
    return walk.modules


def _is_long(items: Any) -> bool:
    return len(items) > LONG and items[0] is not None and type(items[0]) in _ATOMS


def slots_of(cls: type) -> dict[str, Any]:
    """Return the descriptors of the `__slots__` of a class and its bases."""
    members = (each for base in cls.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return {name: slot for name, slot in members if isinstance(slot, types.MemberDescriptorType)}


def attributes_in(value: Any) -> dict[str, Any]:
    """Return what an object holds in its `__dict__` and its slots, without running any of its code."""
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):  # it is not set
            found[name] = slot.__get__(value)
    return found


def variables_used_by(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the variables that a function closes over, and the globals that it names."""
    if inspect.isfunction(function) or inspect.ismethod(function):
        with contextlib.suppress(ValueError):  # a variable is not assigned yet
            used = inspect.getclosurevars(inspect.unwrap(function))
            return {**used.nonlocals, **used.globals}
    return {}


def modules_used_by(function: Callable[..., Any]) -> list[torch.nn.Module]:
    """Return the modules that a function is bound to, finds on its object, closes over or names as globals."""
    owner = getattr(function, "__self__", None)
    values = [owner, *variables_used_by(function).values()]
    if isinstance(function, functools.partial):
        values += [function.func, *function.args, *function.keywords.values(), *modules_used_by(function.func)]
    if not isinstance(owner, torch.nn.Module):
        values += getattr(owner, "__dict__", {}).values()
    return [value for value in values if isinstance(value, torch.nn.Module)]
