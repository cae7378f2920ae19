"""Replaces the tensors of a model and its inputs for one run, by fakes or copies, and undoes what the run changes."""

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
from spmd_compiler.eager import structures
from spmd_compiler.eager.reachable_code import globals_named_by
from spmd_compiler.eager.structures import Walk, modules_in, tensors_in
from spmd_compiler.frontend import constant_indices
from spmd_compiler.torch_private import pytree, subclasses, tracing
from spmd_compiler.torch_private.modules import MODULE_INTERNALS, tensor_tables


def copied(inputs: Sequence[Any], change: Callable[[torch.Tensor], torch.Tensor]) -> Sequence[Any]:
    """Copy the containers and objects in `inputs`, with `change` applied to their tensors. Modules are shared."""
    memo: dict[int, Any] = {id(x): change(x) for x in tensors_in(inputs)}
    memo |= {id(module): module for module in modules_in(inputs)}
    return pytree.tree_map(lambda leaf: copy.deepcopy(leaf, memo) if tensors_in(leaf) else leaf, inputs)


def lacks_values(x: torch.Tensor) -> bool:
    """Tell whether this process alone cannot read all of a tensor."""
    return x.is_meta or isinstance(x, DTensor)


class Holdings:
    """Finds the modules and tensors that `model(*inputs)` can reach."""

    def __init__(self, model: Any, inputs: Sequence[Any]) -> None:
        owner, kinds = getattr(model, "__self__", model), torch.Tensor | torch.nn.Module | torch.Generator
        # What the call reaches directly, by the name that starts the names of its tensors.
        self.roots: dict[str, Any] = {"": owner} if isinstance(owner, torch.nn.Module) else {}
        self.roots |= {name: x for name, x in structures.variables_used_by(model).items() if isinstance(x, kinds)}
        for number, module in enumerate([*structures.modules_used_by(model), *modules_in(inputs)]):
            if all(module is not root for root in self.roots.values()):
                self.roots[f"{type(module).__name__}{number}"] = module
        self.paths: dict[torch.nn.Module, str] = {}  # of every module and submodule
        for name, root in self.roots.items():
            for path, module in root.named_modules(prefix=name) if isinstance(root, torch.nn.Module) else ():
                self.paths.setdefault(module, path)
        self.modules = list(self.paths)
        # The attributes of the modules, and the globals of their code, that hold tensors.
        functions = [model, *{type(module).forward for module in self.modules}]
        scopes = [*map(vars, self.modules), *(getattr(function, "__globals__", {}) for function in functions)]
        self._variables = [(scope, name, x) for scope in scopes for name, x in scope.items() if tensors_in(x, 0)]
        # Of the globals of other files, only those that no run could use as they are.
        self._named = {(id(scope), name): scope for scope, name in globals_named_by([model, *self.modules])}
        listed = {(id(scope), name) for scope, name, _ in self._variables}
        for (key, name), scope in self._named.items():
            if (key, name) not in listed and any(map(lacks_values, tensors_in(scope[name], 0))):
                self._variables.append((scope, name, scope[name]))
        self.state = {id(x): x for *_, value in self._variables for x in tensors_in(value, 0)}
        self.tensors = {id(x): x for x in tensors_in(inputs)} | self.state
        self.device = next((x.device for x in self.tensors.values() if not x.is_meta), torch.device("cpu"))
        self._inputs = inputs

    def in_use(self) -> dict[str, torch.Tensor]:
        """Return the tensors by what a message calls them, without the globals that the model's code never names."""
        found = [(f"input {at}", value) for at, value in enumerate(self._inputs)]
        for module, path in self.paths.items():
            tables = (*tensor_tables(module), {k: v for k, v in vars(module).items() if k not in MODULE_INTERNALS})
            found += [(f"`{path}{'.' * bool(path)}{name}`", x) for table in tables for name, x in table.items()]
        found += [(f"the global `{name}`", x) for scope, name, x in self._variables if (id(scope), name) in self._named]
        listed = [(name, [x for x in tensors_in(value) if id(x) in self.tensors]) for name, value in found]
        return {
            f"tensor {at} of {name}" if tensors[1:] else name: x
            for name, tensors in listed
            for at, x in enumerate(tensors)
        }

    @contextlib.contextmanager
    def replaced(self, stand_ins: dict[int, torch.Tensor]) -> Iterator[None]:
        """Put the stand-ins in the place of the tensors with these ids. Afterwards, the modules are as they were."""
        walk = Walk(lambda x: stand_ins.get(id(x), x))
        with restoring([*self.modules, *(value for *_, value in self._variables)]), contextlib.ExitStack() as undo:
            for scope, name, value in self._variables:
                undo.callback(scope.__setitem__, name, value)
                scope[name] = walk(value, 0)
            yield


@contextlib.contextmanager
def meta_as_fake(model: Any, inputs: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Replace each tensor on the meta device by a fake one on the device of the others. Yields the new inputs."""
    holdings = Holdings(model, inputs)
    with tracing.new_fake_mode():
        fakes = {key: _fake(x, holdings.device) for key, x in holdings.tensors.items() if x.is_meta}
    with holdings.replaced(fakes):
        yield copied(inputs, lambda x: fakes.get(id(x), x))


@contextlib.contextmanager
def disposable(
    model: Any, inputs: Sequence[Any], fakes: bool
) -> Iterator[tuple[Sequence[Any], dict[int, torch.Tensor]]]:
    """Replace all tensors by fakes, or all but parameters by copies. Yields the new inputs, and the stand-ins by id.

    A tensor whose values are not at hand always becomes a fake.
    """
    holdings, mode = Holdings(model, inputs), subclasses.new_static_fake_mode()

    def stand_in(x: torch.Tensor) -> torch.Tensor:
        if fakes or lacks_values(x):
            with mode:
                fake = _fake(x, holdings.device if x.is_meta else x.device)
            constant_indices.ORIGINALS[fake] = constant_indices.ORIGINALS.get(x, x)
            return fake
        return x if isinstance(x, torch.nn.Parameter) else x.detach().clone().requires_grad_(x.requires_grad)

    stand_ins = {key: stand_in(x) for key, x in holdings.tensors.items()}
    with holdings.replaced(stand_ins):
        yield copied(inputs, lambda x: stand_ins[id(x)]), stand_ins


@contextlib.contextmanager
def restoring(roots: Sequence[Any]) -> Iterator[None]:
    """Restore these modules and other objects on exit, and the global random generators.

    That covers what they hold in turn, as deep as a call looks for tensors. It leaves the values of tensors alone.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        walk = Walk()
        walk(list(roots), 1)
        for module in (each for each in roots if isinstance(each, torch.nn.Module)):
            for table in (vars(module), *tensor_tables(module)):
                undo.callback(_refill, table, dict(table))
            walk([value for name, value in vars(module).items() if name not in MODULE_INTERNALS])
        for value in (random, np.random, *(value for value, _ in walk.seen.values())):
            _save(value, undo)
        yield


@contextlib.contextmanager
def restoring_variables(roots: Sequence[Any]) -> Iterator[None]:
    """Restore on exit the global and enclosed variables that the code of these modules and functions names."""
    variables = _variables_of(roots)
    with restoring([value for _, value in variables]), contextlib.ExitStack() as undo:
        for store, value in variables:
            undo.callback(store, value)
        yield


def _variables_of(roots: Sequence[Any]) -> list[tuple[Callable[[Any], None], Any]]:
    """List a setter and the value of each such variable, in the user's code only."""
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
    """Have `undo` restore one object, but not the objects in it."""
    if isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif value is random or type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif not isinstance(value, torch.nn.Module | types.ModuleType):
        if isinstance(value, list | dict | set | collections.deque):
            undo.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
        if type(getattr(value, "__dict__", None)) is dict:
            undo.callback(_refill, vars(value), dict(vars(value)))
        for slot in structures.slots_of(type(value)).values():
            with contextlib.suppress(AttributeError):  # it is not set
                undo.callback(slot.__set__, value, slot.__get__(value))


def _refill(table: Any, old: Any) -> None:
    """Put back a container's contents. One that is unchanged is left alone: it may be frozen, or another thread's."""

    def contents(each: Any) -> list[Any]:
        return [*each, *each.values()] if isinstance(each, dict) else list(each)

    if len(table) != len(old) or any(map(operator.is_not, contents(table), contents(old))):
        table.clear()
        (table.update if isinstance(table, dict | set) else table.extend)(old)


def _fake(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake.requires_grad_(tensor.requires_grad)
