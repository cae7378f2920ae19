"""What a module holds."""

from __future__ import annotations

from typing import Any

import torch

MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def module_contents(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that another module must share to have the same parameters, buffers and children."""
    return {name: vars(module)[name] for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")}


def carry_over(old: torch.Tensor, new: torch.Tensor) -> None:
    """Give `new` the hooks of `old`, and the attributes that a user has set on it."""
    vars(new).update(vars(old) | vars(new))
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)
