"""Reads a model and its inputs from a user's Python file, without allocating their tensors."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from spmd_compiler.cli import importing, spelling
from spmd_compiler.cli.deviceless import WithoutMemory, without_gpu
from spmd_compiler.cli.example_inputs import positional_call
from spmd_compiler.errors import SpmdError
from spmd_compiler.torch_private import dynamo

Model = tuple[Callable[..., Any], tuple[Any, ...]]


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


def load(source: str, expression: str | None, input_texts: Sequence[str], real: bool = False) -> Model:
    """Return the `model` and `example_inputs` of a file or module, or those that `expression` and `input_texts` give.

    Unless `real`, large tensors are on the meta device. The others are on the CPU.
    """
    with contextlib.nullcontext() if real else WithoutMemory():
        inputs = tuple(map(parse_input, input_texts))
    if not real:
        try:
            with WithoutMemory(), without_gpu():
                return _read(source, expression, inputs)
        except SpmdError as error:
            if not re.search("meta|incompatible tensor type", str(error.__cause__), re.IGNORECASE):
                raise
        print(f"{source} needs the values of a large tensor, so its weights are allocated.", file=sys.stderr)
    with without_gpu():
        return _read(source, expression, inputs)


def _read(source: str, expression: str | None, inputs: tuple[Any, ...]) -> Model:
    with _blaming(f"Importing {source}"):
        names = {"torch": torch, **vars(importing.run(source))}
    with _blaming(f"Building the model{f' {expression}' if expression else ''}"):
        model = _built(eval(expression, names) if expression else _find_model(names, source))
    if inspect.isclass(model):
        raise SpmdError(
            f"{model.__name__}{inspect.signature(model)} needs arguments. Give them, as in "
            f"'{source}:{expression or 'model'}(...)'."
        )
    if not callable(model):
        raise SpmdError(f"The model must be a module or a function, not {type(model).__name__}.")
    model = dynamo.uncompiled(model)
    if inputs:
        return model, inputs
    if "example_inputs" not in names:
        raise SpmdError(f"{source} defines no `example_inputs`. Add them, or pass a shape such as --input 1x3x224x224.")
    with _blaming("Building example_inputs"):
        return positional_call(model, _built(names["example_inputs"]))


def _find_model(names: dict[str, Any], source: str) -> Any:
    if "model" in names:
        return names["model"]
    classes = [value for value in names.values() if inspect.isclass(value) and issubclass(value, torch.nn.Module)]
    own = [each for each in classes if each.__module__ == names["__name__"]]
    if len(own) == 1 and _takes_no_argument(own[0]):
        return own[0]
    example = f"{own[-1].__name__}(...)" if own else "Net(...)"
    raise SpmdError(f"{source} defines no `model`. Add one, or say how to build it, as in '{source}:{example}'.")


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
        remedy = ". Install it, or put the folder that holds it on PYTHONPATH." * isinstance(error, ModuleNotFoundError)
        raise SpmdError(f"{action} failed: {type(error).__name__}: {error}{remedy}") from error
