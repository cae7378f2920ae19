"""Finds a model's constant indices: tensors that it holds and uses as indices, masks or sampling grids.

Their contents tell which rows an op reads, so that it can use a halo instead of a gather. A graph must then be compiled
again when the contents change.
"""

import functools
import re
import weakref
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakTensorKeyDictionary

from spmd_compiler.planner.cache import tensor_digest
from spmd_compiler.planner.inputs import ConstantIndex, InputRoles
from spmd_compiler.torch_private import dynamo, pytree, subclasses

MAX_CONTENTS = 4  # of one index of one graph. One that has had more is treated as data.
_INDEXES = re.compile("getitem|setitem|index|gather|scatter|embedding|take")
_SAMPLES = re.compile("grid_sample|attention")
_UNBOUNDED = re.compile("conv|linear|norm")  # nothing is known of their results, whatever they read
ORIGINALS = WeakTensorKeyDictionary()  # by fake tensor: the real one that it stands in for
_on_gpus = WeakTensorKeyDictionary()  # by tensor: its address and version, and its digest then
_seen: dict[Hashable, set[str]] = defaultdict(set)


def called_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else ""


def _index_arguments(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the operands that a call uses as an index, a mask or a sampling grid."""
    name = called_name(node)
    if _SAMPLES.search(name):
        leaves = pytree.tree_leaves((node.args[1 if "grid" in name else 3 :], node.kwargs))
        yield from (each for each in leaves if isinstance(each, fx.Node))
    elif _INDEXES.search(name):
        values = ((each, dynamo.traced_value(each)) for each in node.all_input_nodes)
        yield from (each for each, x in values if isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64))


def find_constant_indices(module: fx.GraphModule, examples: Sequence[Any], weights: Container[int]) -> tuple[int, ...]:
    """Return the positions of the inputs that indices are computed from, unless they are arguments or trained."""
    reached = {argument for node in module.graph.nodes for argument in _index_arguments(node)}
    # Add all that the indices are computed from, or that is written into them.
    for node in reversed(module.graph.nodes):
        written = node.all_input_nodes[:1] if called_name(node) == "setitem" or called_name(node).endswith("_") else []
        if (node in reached and not _UNBOUNDED.search(called_name(node))) or not reached.isdisjoint(written):
            reached.update(node.all_input_nodes)
    return tuple(
        at
        for at, (node, x) in enumerate(zip(module.graph.find_nodes(op="placeholder"), examples))
        if node in reached and isinstance(x, torch.Tensor) and x.ndim and not x.requires_grad
        if at in weights or dynamo.is_captured(node)
        if not dynamo.was_written(dynamo.traced_value(node))
    )


def is_trusted(x: Any) -> bool:
    """Return whether a tensor is taken to keep its contents until torch counts a write (see planned_indices.py)."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cuda and not x.is_inference()


def read_again(tensors: Sequence[Any]) -> list[int]:
    """Hash the trusted ones among these tensors anew, and return the positions of those that have changed."""
    known = [_on_gpus.pop(x, None) if is_trusted(x) else None for x in tensors]
    return [at for at, (x, old) in enumerate(zip(tensors, known)) if old and _digest_of(x) != old[1]]


def _digest_of(x: Any) -> str | None:
    """Hash a tensor's contents, or return None if it has none."""
    x = ORIGINALS.get(x, x) if isinstance(x, torch.Tensor) else x
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta or x.layout != torch.strided:
        return None
    state = (x.data_ptr(), subclasses.version_of(x)) if is_trusted(x) else None
    if state and (known := _on_gpus.get(x)) and known[0] == state:
        return known[1]
    digest = tensor_digest(x)
    if state:
        _on_gpus[x] = state, digest
    return digest


def with_constant_indices(roles: InputRoles, args: Sequence[Any], graph: Hashable | None) -> InputRoles:
    """Return `roles` with the current contents of the constant indices among `args`.

    With `graph`, a key for their history, leave out those that keep changing.
    """
    if not roles.index_positions:
        return roles
    found = {}
    for at in roles.index_positions:
        seen = set() if graph is None else _seen[graph, at]
        if len(seen) <= MAX_CONTENTS and (digest := _digest_of(args[at])):
            seen.add(digest)
            if len(seen) <= MAX_CONTENTS:
                found[at] = ConstantIndex(digest, weakref.ref(ORIGINALS.get(args[at], args[at])))
    return replace(roles, constant_indices=found)


def guard_contents(module: fx.GraphModule, constant_indices: dict[int, ConstantIndex]) -> None:
    """Have Dynamo compile again when the contents of a constant index change."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for at, index in constant_indices.items():
        holds = functools.partial(lambda digest, x: _digest_of(x) == digest, index.digest)
        dynamo.recompile_unless_input(placeholders[at], holds, "the contents of an index table are unchanged")
