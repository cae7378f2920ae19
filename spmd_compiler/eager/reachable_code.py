"""Finds the functions and globals that a model's code can name, by following what it names in turn."""

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from spmd_compiler.eager.structures import LONG, attributes_in

Scope = dict[str, Any]
LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "spmd_compiler"}  # they name no tensor of the user's
WRAPPERS = (types.MethodType, functools.partial, staticmethod, classmethod, property)


def globals_named_by(roots: Iterable[Any]) -> list[tuple[Scope, str]]:
    """List the dict and the name of each global that calls of these modules and functions can name."""
    return [each for function in functions_reached_by(roots) for each in _named_by(function)]


def functions_reached_by(roots: Iterable[Any]) -> list[types.FunctionType]:
    """List the functions that calls of these modules and functions can run, other than those of `LIBRARIES`."""
    pending, found = list(roots), []
    seen: dict[int, Any] = {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            pending += _parts_of(value)
            if type(value) is types.FunctionType and not _is_library(value.__globals__.get("__name__")):
                pending += [scope[name] for scope, name in _named_by(value)]
                found.append(value)
    return found


def _is_library(name: object) -> bool:
    return str(name).partition(".")[0] in LIBRARIES


def _named_by(function: types.FunctionType) -> Iterator[tuple[Scope, str]]:
    """Yield the globals of a function, and those that it may take from an imported module."""
    scope, codes = function.__globals__, [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        for name in _global_names(code):
            if name in scope:
                yield scope, name
                if type(module := scope[name]) is types.ModuleType and not _is_library(module.__name__):
                    yield from ((vars(module), each) for each in code.co_names if each in vars(module))


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))


def _parts_of(value: Any) -> list[Any]:
    """List what an object holds that may be code, without running any."""
    kind = type(value)
    if kind is types.FunctionType:
        parts = [*(value.__defaults__ or ()), *vars(value).values()]  # a decorator keeps `__wrapped__`
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not assigned yet
                parts.append(cell.cell_contents)
        return parts
    if issubclass(kind, WRAPPERS):
        return [getattr(value, name, None) for name in ("__func__", "__self__", "func", "args", "keywords", "fget")]
    if issubclass(kind, dict | list | tuple):
        return [] if len(value) > LONG else list(dict.values(value) if issubclass(kind, dict) else value)
    if issubclass(kind, type):
        is_built = issubclass(value, torch.nn.Module)
        methods = (each for name, each in vars(value).items() if not (is_built and name == "__init__"))
        return [] if _is_library(value.__module__) else [*value.__bases__, *methods]
    if inspect.ismodule(value) or (_is_library(kind.__module__) and not issubclass(kind, torch.nn.Module)):
        return []
    return [kind, *attributes_in(value).values()]
