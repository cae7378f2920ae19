"""Fast paths for the elementwise ops of optimizers, clipping and loading. They run on local tensors, with no plan."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from spmd_compiler.eager import tensor
from spmd_compiler.eager.calls import current_call
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.tensor_types import subclass_of
from spmd_compiler.eager.values import Base, Geometry, LocalShard, Scalars
from spmd_compiler.outside import calls, dtensor
from spmd_compiler.outside.dtensor import ShardedDTensor, is_split, is_tracked, layout_id_of, layout_ids_of, ranks_of
from spmd_compiler.outside.scalars import carriers, scalars_in
from spmd_compiler.sharding.placements import REPLICATE, Layout, Partial
from spmd_compiler.torch_private import subclasses
from spmd_compiler.torch_private.dtensor import have_same_spec, is_parameter, local_of, locals_of
from spmd_compiler.torch_private.recording import writes_first

NAMES = (
    "add sub mul div neg abs sign sqrt rsqrt reciprocal pow square lerp addcmul addcdiv maximum minimum clamp "
    "clamp_min clamp_max nan_to_num isfinite isnan zero fill copy clone zeros_like ones_like empty_like full_like"
)
OPERATORS = "add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv pow neg"
CONVERSIONS = "to cpu cuda float double half bfloat16"
FUSED_OPTIMIZERS = ["adam", "adamw", "sgd", "adagrad"]
_KEEPING_STRIDES = (None, torch.preserve_format)
_WRITING: set[Any] = set()


def _part(x: torch.Tensor, lead: ShardedDTensor) -> torch.Tensor | None:
    """Return this rank's part of `x` for a result that is laid out like `lead`, or None if that needs a plan."""
    if subclass_of(x):
        return None
    if isinstance(x, ShardedDTensor):
        if type(x._link.value) is not Base or (torch.is_grad_enabled() and is_tracked(x)):
            return None
    elif isinstance(x, Sharded) or (x.requires_grad and torch.is_grad_enabled()):
        return None
    if isinstance(x, DTensor):
        if have_same_spec(x, lead):
            return local_of(x)
        if is_split(x):
            return None
        x = local_of(x)
    if x.numel() == 1 and x.ndim <= lead.ndim:
        return x
    if x.layout != torch.strided or x.shape != lead.shape or x.stride() != lead.stride():
        return None
    base = lead._link.value.base
    base.ranks.executor.check_operands([x], with_shards=is_split(lead))
    return base.ranks.cut_out(x, base.part.layout)


def _lead(row: Sequence[Any], writes: bool) -> ShardedDTensor | None:
    """Return the operand whose layout the result takes, or None if there is none that suits the fast path."""
    lead = row[0] if writes or isinstance(row[0], ShardedDTensor) else next(filter(is_split, row), None)
    return lead if type(lead) is ShardedDTensor and type(lead._link.value) is Base else None


def _note_writes(tensors: Sequence[Any], scalars: Scalars | None = None) -> None:
    ours = [x for x in tensors if type(x) is ShardedDTensor]
    increment_version(ours if len(ours) == len(tensors) else [x for x in tensors if isinstance(x, DTensor)])
    if ours:
        _count_writes(ours, scalars)


def _count_writes(ours: Sequence[ShardedDTensor], scalars: Scalars | None) -> None:
    is_step = is_parameter(ours[0])
    for x in ours:
        base = x._link.value.base
        base.writes += 1
        base.scalars = None if is_step else scalars or base.scalars
        if base.copies:
            base.ranks.join_copies(base)
    if is_step:
        ranks_of(ours[0]).executor.note_step(scalars)


def _parts(tensors: Sequence[Any], leads: Sequence[Any], layout_ids: list[int | None]) -> list[Any] | None:
    """Return `_part` for each tensor, or None if any has none. An optimizer's lists take a shortcut."""
    if not torch.is_grad_enabled() and layout_ids_of(tensors) == layout_ids:
        return locals_of(tensors)
    parts = list(map(_part, tensors, leads))
    return None if any(each is None for each in parts) else parts


def _single(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an elementwise op with one result on the local tensors."""
    writes = function in _WRITING or "out" in kwargs
    row = [kwargs["out"]] if "out" in kwargs else args
    if not row or (lead := _lead(row, writes)) is None or current_call():
        return NotImplemented
    if kwargs.get("memory_format") not in _KEEPING_STRIDES or kwargs.get("requires_grad"):
        return NotImplemented
    operands, parts = (*args, *kwargs.values()), []
    layout_id = None if torch.is_grad_enabled() else layout_id_of(lead)  # an optimizer's operands take a shortcut
    for x in operands:
        if layout_id and type(x) is ShardedDTensor and (x._link.layout_id or layout_id_of(x)) == layout_id:
            x = local_of(x)
        elif isinstance(x, torch.Tensor) and (x := _part(x, lead)) is None:
            return NotImplemented
        parts.append(x)
    result = function(*parts[: len(args)], **dict(zip(kwargs, parts[len(args) :]))) if kwargs else function(*parts)
    if result is NotImplemented:
        return result
    scalars = scalars_in([x for x in operands if x is not kwargs["device"]] if "device" in kwargs else operands)
    if not writes:
        return dtensor.like(lead, result, scalars)
    increment_version([lead])
    _count_writes([lead], scalars)
    return lead


def _new(function: Any, x: ShardedDTensor, /, *args: Any, **kwargs: Any) -> Any:
    """Run `new_zeros` or a similar method locally, if it asks for the shape of `x`."""
    is_alike = len(args) == 1 and isinstance(args[0], list | tuple) and tuple(args[0]) == x.shape and x.is_contiguous()
    if not is_alike or kwargs.get("requires_grad") or _lead([x], writes=False) is None or current_call():
        return NotImplemented
    return dtensor.like(x, function(local_of(x), local_of(x).shape, **kwargs))


def _foreach(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a foreach op or a fused optimizer locally. The latter also writes its later lists, and takes empty ones."""
    name, writes = function.__name__, function in _WRITING
    lists = {at: x for at, x in enumerate(args) if type(x) in (list, tuple) and x and torch.is_tensor(x[0])}
    leads: Any = next(iter(lists.values()))
    if None in (layout_ids := layout_ids_of(leads)):
        leads = [_lead(row, writes) for row in zip(*lists.values())]
        layout_ids = layout_ids_of(leads)
    given: list[Any] = [*args, *kwargs.values()]
    can_run = None not in layout_ids and len(set(map(len, lists.values()))) == 1 and not current_call()
    for at, x in enumerate(given if can_run else ()):
        if at in lists:
            given[at] = _parts(x, leads, layout_ids)
            can_run &= given[at] is not None
        elif isinstance(x, DTensor):
            given[at] = tensor.whole(ranks_of(leads[0]).executor.adopt(x))
    if not can_run:
        return _by_rows(function, args, kwargs) if name.startswith("_foreach_") else NotImplemented
    plain_states = _own_copies(lists, given, leads) if name.startswith("_fused_") else []
    results = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
    for state, part in plain_states:
        state.copy_(part.full_tensor())
    shared = [x for at, x in enumerate((*args, *kwargs.values())) if at not in lists]
    scalars = scalars_in(shared if name.startswith("_fused_") else chain(shared, *map(carriers, lists.values())))
    if not writes:
        return type(results)([dtensor.like(lead, x, scalars) for lead, x in zip(leads, results)])
    for written in lists.values() if name.startswith("_fused_") else args[:1]:
        _note_writes(written, scalars)
    return args[0] if results is not None else None


def _own_copies(lists: dict[int, Any], given: list[Any], leads: list[Any]) -> list[tuple[Any, ShardedDTensor]]:
    """Give a fused optimizer local copies of plain, full-size states, as loaded from an ordinary checkpoint.

    Return each state with its copy as a DTensor, which the caller gathers back into it.
    """
    found = []
    for at, tensors in lists.items():
        for row, (x, lead) in enumerate(zip(tensors, leads)):
            if not isinstance(x, DTensor) and x.ndim and is_split(lead):
                given[at][row] = torch.empty_like(local_of(lead), dtype=x.dtype).copy_(given[at][row])
                found.append((x, dtensor.like(lead, given[at][row])))
    return found


def _by_rows(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a foreach op on one tensor of each list at a time, since each may have its own layout."""
    count = next(len(x) for x in args if type(x) in (list, tuple))
    if count == 1:
        return NotImplemented
    results: list[Any] = []
    with subclasses.with_subclass_functions():
        for at in range(count):
            results += function(*([x[at]] if type(x) in (list, tuple) else x for x in args), **kwargs) or ()
    return args[0] if function in _WRITING else tuple(results)


def _combined(values: torch.Tensor, like: ShardedDTensor, layout: Layout, op: str) -> torch.Tensor:
    """All-reduce `values` over the mesh axes on which `layout` is not replicated."""
    ranks = ranks_of(like)
    partial_layout = tuple(REPLICATE if each == REPLICATE else Partial(op) for each in layout)
    return ranks.convert(Geometry.of(values), LocalShard(values, partial_layout, agreed=True), ranks.whole).tensor


def _are_local(tensors: Sequence[Any]) -> bool:
    return None not in layout_ids_of(tensors) and not (torch.is_grad_enabled() and any(map(is_tracked, tensors)))


def _norms(function: Any, tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    """Run `_foreach_norm`, with one all-reduce for all tensors that are sharded along the same mesh axes."""
    if not (_are_local(tensors) and ord > 0 and ranks_of(tensors[0]).executor.is_live):
        return _by_rows(function, (tensors, ord), {"dtype": dtype})
    parts = [part if part.numel() else part.new_zeros(1) for part in locals_of(tensors)]
    norms, alike = list(function(parts, ord, dtype=dtype)), defaultdict(list)
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for at, layout_id in enumerate(layout_ids_of(tensors)):
        alike[layout_id, parts[at].dtype, parts[at].device].append(at)
    for (_, kind, device), positions in alike.items():
        x = tensors[positions[0]]
        groups[x.device_mesh, tuple(each.is_shard() for each in x.placements), kind, device] += positions
    for (mesh, axes, *_), positions in groups.items():
        first, own = tensors[positions[0]], [norms[at] for at in positions]
        scalars = scalars_in(carriers([tensors[at] for at in positions]))
        if any(axes):
            with ranks_of(first).executor.on_any_ranks(True, scalars):
                own = list(_norms_over_ranks(torch.stack(own), first, ord).unbind())
        lead = dtensor.from_replicated(own[0], ranks_of(first), mesh, None if any(axes) else scalars)
        dtensor.layout_id_of(lead)  # cached once here, and copied by `like`
        for at, norm in zip(positions, own):
            norms[at] = dtensor.like(lead, norm)
    return tuple(norms)


def _norms_over_ranks(own: torch.Tensor, like: ShardedDTensor, ord: float) -> torch.Tensor:
    if ord != math.inf:
        return (_combined(own.double() ** ord, like, dtensor.layout_of(like), "sum") ** (1 / ord)).to(own)
    both = _combined(torch.stack([own, own.isnan().to(own)]), like, dtensor.layout_of(like), "max")
    return both[0].masked_fill(both[1] > 0, math.nan)  # a backend's maximum may drop a NaN


def _unscale(function: Any, grads: Sequence[Any], found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """Unscale gradients for `GradScaler`, and share `found_inf`, so that all ranks skip a step if one overflows."""
    function([local_of(x) if isinstance(x, DTensor) else x for x in grads], found_inf, inverse_scale)
    _note_writes(grads)
    for x in {x.device_mesh: x for x in grads if isinstance(x, ShardedDTensor) and is_split(x)}.values():
        found_inf.copy_(_combined(found_inf, x, (None,) * x.device_mesh.ndim, "max"))  # type: ignore[arg-type]


def _convert(function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `to` or a similar method locally, if it takes no other tensor and no new memory format."""
    if len(args) == 1 and not kwargs and type(args[0]) is torch.device and args[0] == x.device:
        return x
    has_more = any(map(torch.is_tensor, args)) or kwargs.get("memory_format") not in _KEEPING_STRIDES
    if has_more or not _are_local([x]) or current_call():
        return NotImplemented
    local = function(local_of(x), *args, **kwargs)
    return x if local is local_of(x) else dtensor.like(x, local)


HANDLERS = _single, _new


def install() -> None:
    def add(owner: Any, name: str, special: Any) -> None:
        if function := getattr(owner, name, None):
            calls.SPECIAL_FUNCTIONS[function] = special
            if writes_first(name):
                _WRITING.add(function)

    for name in (name + ending for name in NAMES.split() for ending in ("", "_")):
        add(torch, name, _single)
        add(torch.Tensor, name, _single)
        add(torch, f"_foreach_{name}", _foreach)
    for name in OPERATORS.split():
        add(torch.Tensor, f"__{name}__", _single)
    for name in ("empty", "zeros", "ones"):
        add(torch.Tensor, f"new_{name}", _new)
    for name in CONVERSIONS.split():
        add(torch.Tensor, name, _convert)
    for name in FUSED_OPTIMIZERS:
        add(torch, f"_fused_{name}_", _foreach)
    add(torch, "_foreach_norm", _norms)
    add(torch, "_amp_foreach_non_finite_check_and_unscale_", _unscale)
