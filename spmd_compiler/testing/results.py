"""Names every number that an output holds, at any depth."""

import collections
import enum
import itertools
import numbers
import struct
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any

import numpy as np
import torch

from spmd_compiler.eager.structures import attributes_in, slots_of
from spmd_compiler.eager.tensor import whole
from spmd_compiler.errors import SpmdError

Results = dict[str, torch.Tensor]
Parts = list[tuple[str, Any]]
MAX_YIELDED = 10_000  # beyond which an iterator is taken to be endless
_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_LABELS = (
    *(type(None), str, bytes, enum.Enum, type, types.ModuleType, types.EllipsisType, weakref.ref),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.dtype, types.BuiltinFunctionType),
)
_CONTAINERS = (list, tuple, collections.deque, ValuesView)


def named(prefix: str, value: Any, only_tensors: bool = False) -> Results:
    """Flatten `value` into tensors, each named by its path from `prefix`.

    Unless `only_tensors`, numbers and arrays become tensors too, and an object that cannot be looked into is refused.
    """
    found: Results = {}
    seen: dict[int, Any] = {}  # it keeps the objects alive, so that no id is used twice
    pending: list[tuple[str, Any, tuple[int, ...]]] = [(prefix, value, ())]
    while pending:
        name, value, holders = pending.pop()
        if isinstance(value, torch.Tensor) and not value.is_nested:
            found[name] = value
        elif id(value) in holders or id(value) in seen or _is_skipped(value, only_tensors):
            continue
        elif not only_tensors and (tensor := _as_tensor(value)) is not None:
            found[name] = tensor
        else:
            if isinstance(value, list | tuple | dict):  # tracing may part two uses of one container
                holders = (*holders, id(value))
            else:
                seen[id(value)] = value
            parts = _contents(name, value) + _attributes(value) + ([] if only_tensors else _hidden(name, value))
            pending += [(name + key, part, holders) for key, part in reversed(parts)]
    return found


def plain(name: str, x: torch.Tensor) -> torch.Tensor:
    """Return a dense, gathered copy of `x`, which later writes do not reach."""
    if x.is_meta:
        raise SpmdError(f"{name} is on the meta device, so it has no values to compare. Use real tensors.")
    x = whole(x.detach())
    return x.dequantize() if x.is_quantized else x.clone() if x.layout is torch.strided else x.to_dense()


def _is_skipped(value: Any, only_tensors: bool) -> bool:
    """Return whether to ignore a value. A search of inputs must not use up an iterator, or enter modules and code."""
    others = numbers.Number | np.ndarray | Iterator | torch.nn.Module | types.FunctionType | types.MethodType
    return isinstance(value, _LABELS) or (only_tensors and isinstance(value, others))


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, np.ndarray | np.generic):
        kind, size = value.dtype.kind, value.dtype.itemsize
        if kind not in "biufc":
            return None
        return torch.from_numpy(np.array(value, dtype=f"{kind}{min(size, 16 if kind == 'c' else 8)}", order="C"))
    # A list of numbers is one result, so that its errors are relative to its largest element.
    items = value if type(value) in (list, tuple, torch.Size) else [value]
    kinds = {next((kind for kind in _TYPES if isinstance(item, kind)), None) for item in items}
    if len(kinds) != 1 or (own := kinds.pop()) is None:
        return None
    if own is int and any(abs(item) >= 1 << 63 for item in items):
        return torch.tensor(list(",".join(map(hex, items)).encode()), dtype=torch.uint8)
    return torch.tensor(value, dtype=_TYPES[own], device="cpu")


def _contents(name: str, value: Any) -> Parts:
    """List a container's items, each with the text that indexes it."""
    if isinstance(value, torch.Tensor):
        return _numbered(value.unbind())
    if isinstance(value, np.ndarray | np.generic):
        return [("", value.tolist())]
    if isinstance(value, Mapping):
        parts: Parts = []
        for number, (key, item) in enumerate(value.items()):
            if _is_printable(key):
                parts.append((f"[{key!r}]", item))
            else:
                parts += [(f".keys()[{number}]", key), (f".values()[{number}]", item)]
        return parts
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return [(f".{key}", item) for key, item in zip(value._asdict(), value)]
    if isinstance(value, _CONTAINERS):
        return _numbered(value)
    if isinstance(value, Set):
        return _numbered(sorted(value, key=_rank_in_a_set))
    if isinstance(value, Iterator):
        if len(items := list(itertools.islice(value, MAX_YIELDED + 1))) > MAX_YIELDED:
            raise SpmdError(f"{name} yields more than {MAX_YIELDED:,} values. Return a list of those to compare.")
        return _numbered(items)
    return []


def _numbered(items: Iterable[Any]) -> Parts:
    return [(f"[{number}]", item) for number, item in enumerate(items)]


def _is_printable(key: Any) -> bool:
    """Return whether a key's text is the same in every run."""
    return all(map(_is_printable, key)) if isinstance(key, tuple) else isinstance(key, (*_LABELS, numbers.Number))


def _rank_in_a_set(member: Any) -> list[tuple[Any, ...]]:
    """Return a sort key for a set's member. The set's own order follows addresses, which differ between runs."""
    tensors = [(name, plain(name, x)) for name, x in named("", member).items()]
    return [(name, x.shape, str(x.dtype), _weighted_sum(x)) for name, x in tensors]


def _weighted_sum(x: torch.Tensor) -> float:
    values = (torch.view_as_real(x) if x.is_complex() else x).cpu().double().flatten().nan_to_num(0, 0, 0)
    return (values * torch.linspace(1, 2, len(values), dtype=torch.float64)).sum().item()


def _attributes(value: Any) -> Parts:
    found = attributes_in(value)
    if isinstance(value, torch.nn.Module):
        own = {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}
        found = own | dict(value.named_parameters(recurse=False)) | dict(value.named_buffers(recurse=False))
        found |= dict(value.named_children())
    repeated = set(filter(_is_printable, value)) if isinstance(value, dict) else ()
    return [(f".{name}", found[name]) for name in sorted(found, key=str) if name not in repeated]


def _hidden(name: str, value: Any) -> Parts:
    """List what an object holds apart from its items and attributes."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return [(".__closure__", cells), (".__defaults__", [value.__defaults__, value.__kwdefaults__])]
    if isinstance(value, types.MethodType):
        return [(".__self__", value.__self__)]
    known = (*_CONTAINERS, Mapping, Set, Iterator, np.ndarray, np.generic, torch.Tensor, types.SimpleNamespace)
    if isinstance(value, known) or _has_only_attributes(type(value)):
        return []
    try:  # what it would hand to pickle
        return _numbered(list(each) if isinstance(each, Iterator) else each for each in value.__reduce_ex__(2)[1:])
    except Exception as error:
        raise SpmdError(
            f"{name} is a {type(value).__qualname__}, whose contents cannot be compared. Wrap the model in a "
            "function that returns its tensors."
        ) from error


def _has_only_attributes(kind: type) -> bool:
    """Return whether attributes account for an instance's whole size, which they do not for a class in C."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ <= object.__basicsize__ + pointers * struct.calcsize("P") and not kind.__itemsize__
