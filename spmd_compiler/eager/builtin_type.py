"""Makes `type(x) is torch.Tensor` hold for a `Sharded` tensor, so that the model takes eager mode's branch.

`isinstance` can be answered by the tensor, but `type` cannot. So the functions that ask get another `type`.
"""

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch

from spmd_compiler.eager.reachable_code import functions_reached_by
from spmd_compiler.eager.tensor import Sharded, untraced
from spmd_compiler.eager.tensor_types import subclass_of
from spmd_compiler.eager.type_calls import with_type_renamed

NAME = "__spmd_type"


def eager_type(x: Any) -> type:
    """Like `type`, but give the class that a `Sharded` tensor stands for."""
    cls = type(x)
    if not issubclass(cls, Sharded):
        return cls
    if isinstance(x, torch.nn.Parameter):
        return torch.nn.Parameter
    return torch.Tensor if cls is Sharded else _subclass(x)


@untraced
def _subclass(x: Sharded) -> type:
    return kind.cls if (kind := subclass_of(x)) else torch.Tensor


def _code_of(root: Any) -> Any:
    """Return what a function has in common with each new closure of it, or a module with others of its class."""
    if isinstance(root, functools.partial):
        return _code_of(root.func)
    if isinstance(root, types.MethodType):
        return _code_of(root.__func__)
    return root.__code__ if isinstance(root, types.FunctionType) else type(root)


def redirect_type(roots: Sequence[Any], searched: set[Any]) -> None:
    """Redirect `type` in what the roots with new code can reach, and add their code to `searched`.

    It lasts, since a hook or a checkpoint also runs the model's code after the call.
    """
    roots = [each for each in roots if _code_of(each) not in searched]
    for function in functions_reached_by(roots):
        code, scope = function.__code__, function.__globals__
        if "type" not in scope and (new := with_type_renamed(code, NAME)) is not code:
            scope[NAME], function.__code__ = eager_type, new
    searched.update(map(_code_of, roots))
