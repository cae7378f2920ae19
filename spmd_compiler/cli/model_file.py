"""Reads a model and its inputs from a user's Python file, without allocating their tensors."""

import contextlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from spmd_compiler.cli import spelling
from spmd_compiler.cli.deviceless import WithoutMemory, without_gpu
from spmd_compiler.errors import SpmdError
from spmd_compiler.torch_private import dynamo

Model = tuple[Callable[..., Any], tuple[Any, ...]]
_runs = itertools.count()


def parse_input(text: str) -> torch.Tensor:
    """Make a tensor from `7x3x512x1024[:dtype]`: noise if it holds floats, and otherwise zeros."""
    sizes, _, name = text.partition(":")
    try:
        shape, dtype = spelling.integers(sizes), spelling.dtype(name.strip() or "float32")
        if min(shape, default=0) < 0:
            raise SpmdError("A size cannot be negative or left open.")
    except SpmdError as error:
        raise SpmdError(
            f"Cannot read the input {text!r}. {error} Write it as 7x3x512x1024, or with a type as 7x512x1024:int64."
        ) from None
    if dtype.is_floating_point and dtype.itemsize == 1:  # `randn` has no float8
        return torch.randn(shape).to(dtype)
    return (torch.randn if dtype.is_floating_point or dtype.is_complex else torch.zeros)(shape, dtype=dtype)


def load(path: Path, expression: str | None, input_texts: Sequence[str], real: bool = False) -> Model:
    """Return the file's `model` and `example_inputs`, or those that `expression` and `input_texts` give instead.

    Unless `real`, large tensors are on the meta device. The others are on the CPU.
    """
    if not path.is_file():
        raise SpmdError(f"There is no file {str(path)!r}.")
    with contextlib.nullcontext() if real else WithoutMemory():
        inputs = tuple(map(parse_input, input_texts))
    if not real:
        try:
            with WithoutMemory(), without_gpu():
                return _read(path, expression, inputs)
        except SpmdError as error:
            if not re.search("meta|incompatible tensor type", str(error.__cause__), re.IGNORECASE):
                raise
        print(f"{path} needs the values of a large tensor, so its weights are allocated.", file=sys.stderr)
    with without_gpu():
        return _read(path, expression, inputs)


def _read(path: Path, expression: str | None, inputs: tuple[Any, ...]) -> Model:
    with _blaming(f"Importing {path}"):
        names = _execute(path)
    with _blaming(f"Building the model{f' {expression}' if expression else ''}"):
        model = _built(eval(expression, names) if expression else _find_model(names, path))
    if not callable(model):
        raise SpmdError(f"The model must be a module or a function, not {type(model).__name__}.")
    if not inputs:
        if "example_inputs" not in names:
            raise SpmdError(
                f"{path} defines no `example_inputs`. Add them, or pass a shape such as --input 1x3x224x224."
            )
        with _blaming("Building example_inputs"):
            given = _built(names["example_inputs"])
        inputs = tuple(given) if isinstance(given, list | tuple) else (given,)
    return dynamo.uncompiled(model), inputs


def _execute(path: Path) -> dict[str, Any]:
    """Run the file as an import would, so that its main guard holds and its siblings can be imported."""
    # Dynamo remembers modules by name, and --check runs the file again.
    loader = importlib.machinery.SourceFileLoader(f"_spmd_model_file_{next(_runs)}", str(path.resolve()))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        loader.exec_module(module)
    finally:
        sys.argv = arguments
    return {"torch": torch, **vars(module)}


def _find_model(names: dict[str, Any], path: Path) -> Any:
    if "model" in names:
        return names["model"]
    classes = [value for value in names.values() if inspect.isclass(value) and issubclass(value, torch.nn.Module)]
    own = [each for each in classes if each.__module__ == names["__name__"]]
    if len(own) == 1 and _takes_no_argument(own[0]):
        return own[0]
    example = f"{own[-1].__name__}(...)" if own else "Net(...)"
    raise SpmdError(f"{path} defines no `model`. Add one, or say how to build it, as in --model '{example}'.")


def _takes_no_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _built(value: Any) -> Any:
    """Call a class or a function of no argument, and return any other value as it is."""
    is_factory = callable(value) and not isinstance(value, torch.nn.Module) and _takes_no_argument(value)
    return value() if is_factory else value


@contextlib.contextmanager
def _blaming(action: str) -> Iterator[None]:
    """Turn an error in the user's code into one line that says which `action` failed."""
    try:
        yield
    except SpmdError:
        raise
    except (Exception, SystemExit) as error:
        raise SpmdError(f"{action} failed: {type(error).__name__}: {error}") from error
