"""Dispatch modes that change how eager code rounds, whatever dtypes it casts to or closes over."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from spmd_compiler.rules.registry import is_random
from spmd_compiler.testing.distances import is_inexact
from spmd_compiler.testing.input_copies import wide_type, widened
from spmd_compiler.torch_private import pytree, schemas
from spmd_compiler.torch_private.tracing import TorchDispatchMode


class RandomRounding(TorchDispatchMode):
    """Rounds each op's exact result up or down at random, as another order of operations might round it."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.dtypes: set[torch.dtype] = set()  # the floating-point ones that any op has read or made
        self.kept_types: dict[Any, list[list[torch.dtype]]] = defaultdict(list)  # of each call that `_needs_own_types`

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        self.dtypes |= {x.dtype.to_real() for x in _floats((args, result))}
        if _needs_own_types(op, args, kwargs):
            self.kept_types[op].append([x.dtype for x in _floats((args, kwargs))])
        elif not (op.is_view or schemas.is_mutable(op)) and any(map(_is_narrow, _floats(result))):
            with contextlib.suppress(RuntimeError):  # the op has no kernel for float64
                # Batch norm writes to its statistics without saying so.
                copies = pytree.tree_map_only(torch.Tensor, torch.clone, _wide((args, kwargs)))
                for own, exact in zip(_floats(result), _floats(op(*copies[0], **copies[1]))):
                    if _is_narrow(own) and own.is_floating_point() and own.shape == exact.shape:
                        own.copy_(self._rounded(own, exact))
        return result

    def _rounded(self, own: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        info = torch.finfo(own.dtype)
        step = info.eps * exact.abs().clamp(min=info.tiny).log2().floor().exp2()
        chance = torch.rand(exact.shape, dtype=torch.float64, generator=self.generator).to(exact.device)
        rounded = ((exact / step + chance).floor() * step).clamp(info.min, info.max)
        return rounded.where(widened(own).isfinite() & exact.isfinite(), widened(own))


class InFloat64(TorchDispatchMode):
    """Runs each op in float64. An op that `_needs_own_types` gets the dtypes that an earlier run has recorded."""

    def __init__(self, earlier: RandomRounding) -> None:
        super().__init__()
        self.kept_types: dict[Any, Iterator[list[torch.dtype]]] = {
            op: iter(calls) for op, calls in earlier.kept_types.items()
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, (kwargs := kwargs or {})
        if op is torch.ops.aten.view.dtype:
            raise NotImplementedError("The model reads the bits of its numbers.")
        if op.is_view:
            return op(*args, **kwargs)
        if _needs_own_types(op, args, kwargs):
            own_types = iter(next(self.kept_types[op]))
            cast = pytree.tree_map_only(torch.Tensor, lambda x: x.to(next(own_types)) if _floats(x) else x, given)
        else:
            cast = _wide(given)
        result = op(*cast[0], **cast[1])
        if schemas.is_mutable(op):
            for x, stand_in in zip(_floats(given), _floats(cast)):
                if stand_in is not x and any(stand_in is each for each in _floats(result)):
                    x.copy_(stand_in)
                    result = x if result is stand_in else result
            return result
        return _wide(result)


def _needs_own_types(op: Any, args: Any, kwargs: Any) -> bool:
    """Say whether a wider dtype would change more than rounding: random numbers, or the nearest pixels."""
    if is_random(op):
        arguments = schemas.bind(op, args, kwargs)
        return arguments.get("dropout_p") != 0 and arguments.get("dropout") != 0
    return "upsample_nearest" in op.name()


def _floats(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor) and is_inexact(x.dtype)]


def _is_narrow(x: torch.Tensor) -> bool:
    return x.dtype != wide_type(x.dtype)


def _wide(tree: Any) -> Any:
    return pytree.tree_map_only(torch.dtype, wide_type, pytree.tree_map_only(torch.Tensor, widened, tree))
