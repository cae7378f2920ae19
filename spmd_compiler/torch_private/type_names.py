"""Gives a tensor subclass the name of `torch.Tensor`, for code that tells tensors by the name of their type."""

from typing import TypeVar

import torch

Subclass = TypeVar("Subclass", bound=type[torch.Tensor])


def named_as_tensor(cls: Subclass) -> Subclass:
    """Make `cls` report the module "torch" and the name "Tensor".

    opt_einsum and similar libraries choose their backend by the top-level module of an operand's type, and would look
    for `tensordot` in this package. FX in turn looks a type up by name in that module, so the name must exist there.
    """
    cls.__module__, cls.__name__, cls.__qualname__ = "torch", "Tensor", "Tensor"
    return cls
