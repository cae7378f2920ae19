"""For a while, other tensors stand in for those of a model and its inputs."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import inspect
import operator
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager.structures import Walk, modules_used_by, tensors_in
from spmd_compiler.frontend import tables
from spmd_compiler.torch_private import pytree, subclasses, tracing
from spmd_compiler.torch_private.modules import MODULE_INTERNALS, tensor_tables

Change = Callable[[torch.Tensor], torch.Tensor]


def copied(inputs: Sequence[Any], change: Change) -> Sequence[Any]:
    """Containers and objects are new, and hold what `change` makes of their tensors. Modules are shared."""
    tensors, walk = tensors_in(inputs), Walk(lambda x: x)
    walk(inputs)
    memo: dict[int, Any] = {id(x): change(x) for x in tensors} | {id(module): module for module in walk.modules}

    def leaf_copy(leaf: Any) -> Any:
        return copy.deepcopy(leaf, memo) if isinstance(leaf, torch.Tensor) or tensors_in(leaf) else leaf

    return pytree.tree_map(leaf_copy, inputs)


class Holdings:
    """Where a model keeps tensors: on its modules, and in the globals of their code."""

    def __init__(self, model: Any, inputs: Sequence[Any]) -> None:
        leaves = pytree.tree_leaves(inputs)
        roots = [each for each in (model, *leaves) if isinstance(each, torch.nn.Module)] + modules_used_by(model)
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        functions = [model, *{type(module).forward for module in self.modules}]
        scopes = [*map(vars, self.modules), *(getattr(function, "__globals__", {}) for function in functions)]
        self.slots = [(table, name, value) for table in scopes for name, value in table.items() if _tensors_in(value)]
        self.state = {id(x): x for _, _, value in self.slots for x in _tensors_in(value)}
        self.tensors = {id(x): x for x in tensors_in(inputs)} | self.state
        self.device = next((x.device for x in self.tensors.values() if not x.is_meta), torch.device("cpu"))

    @contextlib.contextmanager
    def replaced(self, stand_ins: dict[int, torch.Tensor]) -> Iterator[None]:
        try:
            for table, name, value in self.slots:
                if any(id(x) in stand_ins for x in _tensors_in(value)):
                    table[name] = pytree.tree_map(lambda leaf: stand_ins.get(id(leaf), leaf), value)
            yield
        finally:
            for table, name, value in self.slots:
                table[name] = value


def has_meta(model: Any, inputs: Sequence[Any]) -> bool:
    return any(x.is_meta for x in Holdings(model, inputs).tensors.values())


def dtensors_of(model: Any, inputs: Sequence[Any]) -> list[DTensor]:
    return [x for x in Holdings(model, inputs).tensors.values() if isinstance(x, DTensor)]


@contextlib.contextmanager
def meta_as_fake(model: Any, inputs: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Each tensor on the meta device is a fake one on the device of the others. Yields the inputs."""
    holdings = Holdings(model, inputs)
    with tracing.new_fake_mode():
        fakes = {key: _fake(x, holdings.device) for key, x in holdings.tensors.items() if x.is_meta}
    with holdings.replaced(fakes):
        yield copied(inputs, lambda x: fakes.get(id(x), x))


@contextlib.contextmanager
def disposable(
    model: Any, inputs: Sequence[Any], fakes: bool
) -> Iterator[tuple[Sequence[Any], dict[int, torch.Tensor]]]:
    """What a run does to the model and the inputs is undone. Yields the inputs, and each tensor's stand-in by id."""
    holdings, mode = Holdings(model, inputs), subclasses.new_static_fake_mode()

    def stand_in(x: torch.Tensor) -> torch.Tensor:
        if fakes:
            with mode:
                fake = _fake(x, holdings.device if x.is_meta else x.device)
            tables.ORIGINALS[fake] = tables.ORIGINALS.get(x, x)
            return fake
        return x if isinstance(x, torch.nn.Parameter) else x.detach().clone().requires_grad_(x.requires_grad)

    stand_ins = {key: stand_in(x) for key, x in holdings.tensors.items()}
    with restoring(holdings.modules), holdings.replaced(stand_ins):
        yield copied(inputs, lambda x: stand_ins[id(x)]), stand_ins


@contextlib.contextmanager
def restoring(roots: Sequence[Any]) -> Iterator[None]:
    """Afterwards, these modules and other objects are as they were, and so are the global random generators.

    That covers what they hold in turn, as deep as a call looks for tensors. It leaves the values of tensors alone.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        (walk := Walk(lambda x: x))(list(roots), 1)
        for module in (each for each in roots if isinstance(each, torch.nn.Module)):
            for table in (vars(module), *tensor_tables(module)):
                undo.callback(_refill, table, dict(table))
            walk([value for name, value in vars(module).items() if name not in MODULE_INTERNALS])
        for value in (random, np.random, *(value for value, _ in walk.seen.values())):
            _save(value, undo)
        yield


@contextlib.contextmanager
def restoring_variables(roots: Sequence[Any]) -> Iterator[None]:
    """The same for the variables that the code of these modules and functions names."""
    variables = _variables_of(roots)
    with restoring([value for _, value in variables]), contextlib.ExitStack() as undo:
        for store, value in variables:
            undo.callback(store, value)
        yield


def _variables_of(roots: Sequence[Any]) -> list[tuple[Callable[[Any], None], Any]]:
    """The global and enclosed ones that their code names, each with the way to set it."""
    modules = [each for each in roots if isinstance(each, torch.nn.Module)]
    code = [*roots, *{type(each).forward for each in modules}, *(x for each in modules for x in vars(each).values())]
    found: list[tuple[Callable[[Any], None], Any]] = []
    for function in (each.__func__ if inspect.ismethod(each) else each for each in code):
        if inspect.isfunction(function) and ir.users_line([(function.__code__.co_filename, 0)]):
            scope = function.__globals__
            names = scope.keys() & function.__code__.co_names
            found += [(functools.partial(scope.__setitem__, name), scope[name]) for name in names]
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is not assigned yet
                    found.append((functools.partial(setattr, cell, "cell_contents"), cell.cell_contents))
    return found


def _save(value: Any, undo: contextlib.ExitStack) -> None:
    if isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif value is random or type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, list | dict | set | collections.deque):
        undo.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
    elif type(getattr(value, "__dict__", None)) is dict and not isinstance(value, torch.nn.Module | types.ModuleType):
        undo.callback(_refill, vars(value), dict(vars(value)))


def _refill(table: Any, old: Any) -> None:
    """One that is unchanged is left alone: it may be frozen, or in use by another thread."""

    def contents(each: Any) -> list[Any]:
        return [*each, *each.values()] if isinstance(each, dict) else list(each)

    if len(table) != len(old) or any(map(operator.is_not, contents(table), contents(old))):
        table.clear()
        (table.update if isinstance(table, dict | set) else table.extend)(old)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    is_searched = isinstance(value, torch.Tensor | list | tuple | dict)
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)] if is_searched else []


def _fake(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake.requires_grad_(tensor.requires_grad)
