"""Ops, their schemas and their decompositions."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch._decomp
from torch import fx
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket

Decompositions = Mapping[Op, Callable[..., Any]]
assert_in_graph = torch.ops.aten._assert_async.msg


def functional_overloads(ops: Iterable[Any]) -> list[Op]:
    """Expand packets to those overloads that the dispatcher has, and that write to no argument."""
    found = []
    for op in ops:
        if not isinstance(op, OpOverloadPacket):
            found.append(op)
            continue
        overloads = (getattr(op, name) for name in op.overloads())
        found += [
            each for each in overloads if not each._schema.is_mutable and torch._C._dispatch_has_kernel(each.name())
        ]
    return found


def as_overload(op: Any) -> Op | None:
    """Return the overload behind a `torch.ops` entry or a `torch.library.custom_op` function, or None."""
    if isinstance(op, OpOverloadPacket) and len(op.overloads()) == 1:
        op = getattr(op, op.overloads()[0])
    op = getattr(op, "_opoverload", op)
    return op if isinstance(op, Op) else None


def is_mutable(op: object) -> bool:
    return isinstance(op, Op) and op._schema.is_mutable


def has_effects(node: fx.Node) -> bool:
    """Return whether the node's position matters beyond its operands. Control flow may hide any effect."""
    return node.is_impure() or isinstance(node.target, torch._ops.HigherOrderOperator)


def is_composite(op: Op) -> bool:
    """Return whether torch decomposes the op before any graph records it."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def bind(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Map the op's schema names to the given arguments, with defaults filled in."""
    given = dict(zip(argument_names(op), args)) | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in op._schema.arguments}


def call(op: Op, arguments: Mapping[str, Any], stand_in: Callable[..., Any] | None = None) -> Any:
    """Call `op`, or `stand_in` in its place, with arguments as `bind` returns them.

    Inductor's patterns expect positional arguments, and no keyword that is at its default.
    """
    schema = op._schema.arguments
    keywords = {a.name: arguments[a.name] for a in schema if a.kwarg_only and arguments[a.name] is not a.default_value}
    return (stand_in or op)(*(arguments[a.name] for a in schema if not a.kwarg_only), **keywords)


def torch_decomposition(op: Op) -> Callable[..., Any]:
    return torch._decomp.decomposition_table[op]


def inductor_decompositions() -> dict[Op, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())


@functools.cache
def torch_decompositions() -> dict[Op, Callable[..., Any]]:
    """Return torch's device-neutral decompositions of the ops that Inductor would decompose anyway."""
    from torch._inductor.decomposition import decompositions, extra_random_decomps

    table: dict[Any, Callable[..., Any]] = torch._decomp.decomposition_table
    ops: list[Any] = [*decompositions, *extra_random_decomps]
    return {op: table[op] for op in ops if op in table}
