"""`Sharded.__torch_function__`, which runs above autograd, and handles the plain tensors among a call's operands."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.tensor import Sharded, from_local_shard, untraced, whole
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.inputs import LARGE
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import call_sites, profiler, pytree, subclasses
from spmd_compiler.torch_private.recording import writes_first

# The functions that lead to an op of `REGISTRY.composites`, which must be caught above autograd.
COMPOSITES = (
    F.scaled_dot_product_attention,
    F.multi_head_attention_forward,
    F.adaptive_avg_pool2d,
    F.adaptive_avg_pool3d,
    F.one_hot,
    torch.lstm,
    torch.gru,
    torch.rnn_tanh,
    torch.rnn_relu,
)
SPECIAL_FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # handlers by function, which special_functions.py installs
READ_ONLY_THE_FIRST = {"to", "type_as", "view_as", "expand_as", "reshape_as", "resize_as_"}  # of their tensors
NUMBERS = (int, range, np.ndarray, np.generic)


@untraced
def _torch_function(cls: type[Sharded], function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if any(kind is not DTensor and issubclass(kind, DTensor) for kind in types):
        return NotImplemented  # our DTensor subclass unwraps itself, and then calls this again
    if profiler.is_on() and getattr(function, "__name__", "") != "__get__":
        return call_sites.noting_sites(_handle, function, args, kwargs)
    return _handle(function, args, kwargs)


def _handle(function: Any, args: Any, kwargs: Any) -> Any:
    if special := SPECIAL_FUNCTIONS.get(function):
        return special(*args, **kwargs or {})
    with subclasses.without_subclass_functions():
        if getattr(function, "__name__", "") == "__get__":
            return function(*args)
        with profiler.profiled(False):
            return _call(function, args, kwargs or {})


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a torch function on a mix of `Sharded` and plain tensors."""
    tensors = [x for value in (*args, *kwargs.values()) for x in listed(value) if isinstance(x, torch.Tensor)]
    plain = [x for x in tensors if not isinstance(x, Sharded)]
    if plain and (targets := [x for x in written_by(function, args, kwargs) if not isinstance(x, Sharded)]):
        return _write_plain(function, args, kwargs, targets[0])
    sharded = next((x for x in tensors if isinstance(x, Sharded)), None)
    if sharded is None or function.__name__ == "__set__":
        return function(*args, **kwargs)
    if operands := _plain_operands(function, args, kwargs, plain):
        bases = (x.spmd_value.base for x in tensors if isinstance(x, Sharded))
        sharded.ranks.executor.check_operands(operands, any(split_dims(each.cut or each.part.layout) for each in bases))
    entered = {id(x): new for x in plain if (new := _wrapped_if_tracked(x, sharded.ranks)) is not x}

    def swapped(x: Any) -> Any:
        return type(x)(map(swapped, x)) if type(x) in (list, tuple) else entered.get(id(x), x)

    if entered:
        args, kwargs = swapped(tuple(args)), {name: swapped(value) for name, value in kwargs.items()}
    if function in COMPOSITES or (function is F.pad and "circular" in (*args[2:3], kwargs.get("mode"))):
        with pipeline.tracing(), subclasses.python_dispatcher():
            return function(*args, **kwargs)
    result = function(*args, **kwargs)
    for x in plain if entered else ():
        twin = entered.get(id(x))
        if (
            isinstance(twin, Sharded) and twin.spmd_value.base.writes
        ):  # the op wrote it, as `embedding` with `max_norm` does
            x.data.copy_(sharded.ranks.executor.export_like(twin.detach(), x))
        if result is twin and type(x) in (torch.Tensor, torch.nn.Parameter):  # returned unchanged, as by `type_as`
            return x
    return result


def _plain_operands(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], plain: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Return the plain tensors whose values the function reads. An index may also be a sequence or an array."""
    if function.__name__ in ("__getitem__", "__setitem__"):
        indices = args[1] if type(args[1]) is tuple else (args[1],)
        sequences = (x for x in indices if isinstance(x, np.ndarray | list | tuple | range))
        numbers = (x for x in sequences if all(isinstance(leaf, NUMBERS) for leaf in pytree.tree_leaves(x)))
        return plain + [torch.from_numpy(np.array(x)) for x in numbers]
    if function.__name__ in READ_ONLY_THE_FIRST:
        return [x for x in plain if x is args[0]]
    if plain and args and type(beta := kwargs.get("beta")) in (int, float) and beta == 0:  # it may be `torch.empty`
        return [x for x in plain if x is not args[0]]
    return plain


def _write_plain(function: Any, args: Sequence[Any], kwargs: dict[str, Any], target: torch.Tensor) -> Any:
    """Run a function that writes the plain tensor `target`, on gathered operands. It may write `Sharded` ones too."""
    others = [x for x in written_by(function, args, kwargs) if isinstance(x, Sharded)]
    if others and function.__name__.startswith("_foreach_"):
        for at in range(len(args[0])):
            own = [[each[at]] if type(each) in (list, tuple) else each for each in args]
            _call(function, own, kwargs)
        return args[0]
    copies = {id(x): whole(x).clone() for x in others}

    def gathered(x: Sharded) -> torch.Tensor:
        warn_of_plain_target(target, x)
        return copies[id(x)] if id(x) in copies else whole(x)

    args, kwargs = pytree.tree_map_only(Sharded, gathered, (args, kwargs))
    result = function(*args, **kwargs)
    for x in others:
        _call(torch.Tensor.copy_, (x, copies[id(x)]), {})
    return result


def warn_of_plain_target(target: torch.Tensor, x: Sharded) -> None:
    """Warn that `x` is gathered to be written into the plain tensor `target`, if either is large."""
    if max(x.numel(), target.numel()) >= LARGE and split_dims(x.spmd_value.base.part.layout):
        warnings.warn(
            f"At {ir.current_line()}, a split tensor of shape {tuple(x.shape)} is written into a plain one, and so "
            f"becomes whole, as that one of shape {tuple(target.shape)} is. Make it with new_zeros of a split tensor.",
            stacklevel=2,
        )


def listed(value: Any) -> Sequence[Any]:
    """Return a list or tuple as it is, and put anything else into a tuple."""
    return value if type(value) in (list, tuple) else (value,)


def written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that a call writes, going by its name and its `out` and `inplace` arguments."""
    is_in_place = writes_first(function.__name__.partition(".")[0]) or kwargs.get("inplace")
    targets = listed(kwargs.get("out", args[0] if is_in_place and args else None))
    return [x for x in targets if isinstance(x, torch.Tensor)]


def _wrapped_if_tracked(x: torch.Tensor, ranks: MeshExecutor) -> torch.Tensor:
    """Wrap a plain tensor that requires grad, so that autograd converts its gradient back to a plain one."""
    x = ranks.executor.adopt(x)
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    if not is_tracked or isinstance(x, Sharded):
        return x
    twin = from_local_shard(x, ranks, ranks.whole)
    twin.spmd_follows = x
    twin.spmd_value.base.stand_for(twin.spmd_value.base.part.tensor)
    return twin


def install() -> None:
    """Give `Sharded` its `__torch_function__`."""
    Sharded.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
