"""Turns `example_inputs`, which may have keywords, into a call by position."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from spmd_compiler.eager.structures import modules_used_by
from spmd_compiler.errors import SpmdError


class _ByKeyword(torch.nn.Module):
    """Passes its last arguments on to the model by name."""

    def __init__(self, model: Callable[..., Any], names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, tuple(names)
        self.used = torch.nn.ModuleList(() if isinstance(model, torch.nn.Module) else modules_used_by(model))

    def forward(self, *args: Any) -> Any:
        count = len(args) - len(self.names)
        return self.model(*args[:count], **dict(zip(self.names, args[count:])))


def positional_call(model: Callable[..., Any], given: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return a model and its arguments. `given` is one argument, several, a dict of keywords, or `(args, kwargs)`.

    A dict that does not suit the model as keywords is an ordinary argument, such as a batch.
    """
    values = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not (values and isinstance(kwargs := values[-1], Mapping) and all(isinstance(key, str) for key in kwargs)):
        return model, values
    try:
        signature = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except (TypeError, ValueError):  # as for torch's own functions
        signature = inspect.signature(lambda *args, **kwargs: None)
    named = [each for each in signature.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    takes_a_dict = len(values) <= len(named) and named[len(values) - 1].name not in kwargs
    if takes_a_dict and _bound(signature, values, {}) and not kwargs.keys() <= signature.parameters.keys():
        return model, values
    is_pair = len(values) == 2 and isinstance(values[0], list | tuple)
    bound = (is_pair and _bound(signature, values[0], kwargs)) or _bound(signature, values[:-1], kwargs)
    if bound:
        return _ByKeyword(model, list(bound.kwargs)) if bound.kwargs else model, (*bound.args, *bound.kwargs.values())
    if _bound(signature, values, {}):
        return model, values
    raise SpmdError(
        f"example_inputs has the keywords {', '.join(kwargs)}, but the model takes ({', '.join(signature.parameters)})"
        ". Name its parameters, and leave out none that it needs."
    )


def _bound(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments | None:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        return None
