"""Copies a call's inputs with their strides, offsets and aliasing."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.plans import stand_ins
from spmd_compiler.torch_private import tracing


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(wide_type(x.dtype))


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def copy_inputs(inputs: Sequence[Any], wide: bool, writable: bool) -> tuple[Sequence[Any], dict[int, torch.Tensor]]:
    """Copy the inputs, in float64 if `wide`. Return them with the leaf that takes each copy's gradient, by id.

    Autograd forbids writing to a leaf, so a `writable` copy is computed from its leaf.
    """
    copies: dict[int, torch.Tensor] = {}
    leaves: dict[int, torch.Tensor] = {}
    sharing: dict[int, dict[torch.dtype, list[torch.Tensor]]] = defaultdict(lambda: defaultdict(list))
    for x in tensors_in(inputs):
        if _is_plain_memory(x):
            sharing[tracing.storage_id(x)][x.dtype].append(x)
        else:
            leaf = (widened(x.detach()) if wide else x.detach()).clone().requires_grad_(x.requires_grad)
            copies[id(x)] = leaf.clone() if writable else leaf
            leaves[id(copies[id(x)])] = leaf
    for by_type in sharing.values():
        storage = next(iter(by_type.values()))[0].untyped_storage().clone()
        for dtype, group in by_type.items():
            memory = torch.empty(0, dtype=dtype, device=group[0].device)
            memory.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))
            memory = widened(memory) if wide else memory
            # Views of one tensor, so that autograd sees a write to one in the others.
            root = memory.requires_grad_() if writable and any(x.requires_grad for x in group) else None
            memory = memory if root is None else memory.clone()
            for x in group:
                view = (memory if x.requires_grad else memory.detach()) if root is not None else memory
                view = view.as_strided(x.shape, x.stride(), x.storage_offset())
                view = view.conj() if x.is_conj() else view
                if root is None and (x.requires_grad or len(group) == 1):
                    view = view.detach().requires_grad_(x.requires_grad)
                copies[id(x)] = view
                leaves[id(view)] = root if root is not None and x.requires_grad else view
    given = stand_ins.copied(inputs, lambda x: copies[id(x)])
    return given, {key: leaf for key, leaf in leaves.items() if leaf.requires_grad}


def _is_plain_memory(x: torch.Tensor) -> bool:
    is_special = x.is_quantized or x.is_nested or x.is_meta or x.is_neg() or not x.numel()
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided and not is_special
