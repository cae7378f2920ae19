"""Trace a model as the backend would, but stop short of Inductor."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.errors import GraphBreak
from spmd_compiler.frontend.flex import spell_out_flex_attention
from spmd_compiler.frontend.inputs import check_shard, classify_inputs
from spmd_compiler.frontend.tables import guard_tables, with_tables
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.joint_graphs import Halves, replace_joint_graph
from spmd_compiler.torch_private import dynamo, subclasses


def compile_joint(
    model: Callable[..., Any],
    options: Options,
    receive: Callable[[fx.GraphModule, InputRoles], Halves],
    captures_values: bool = False,
) -> Callable[..., Any]:
    """`model`, with its joint graph replaced by the forward and backward function that `receive` makes of it.

    Dynamo keeps `item` and `nonzero` in a graph only if it must make one. `captures_values` asks for that.
    """

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        values = map(dynamo.traced_value, module.graph.nodes)
        if not captures_values and any(map(subclasses.depends_on_data, values)):
            raise GraphBreak("The model reads tensor values, and Dynamo breaks the graph there.")
        spell_out_flex_attention(module)
        roles = with_tables(classify_inputs(module, examples), examples)
        guard_tables(module, roles.tables)
        if roles.main is not None:
            check_shard(examples[roles.main].shape, options.shard)
        return replace_joint_graph(module, examples, options, lambda joint: receive(joint, roles))

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    avoid_needless_breaks()
    compiled = torch.compile(with_own_code(call), backend=backend, fullgraph=True, dynamic=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        with dynamo.naming_graph_breaks():
            return compiled(*args, **kwargs)

    return run


def avoid_needless_breaks() -> None:
    """opt_einsum asks for the thread's id to find a cache. Every contraction of tensorly's would end a graph."""
    if asks := getattr(sys.modules.get("opt_einsum.sharing"), "currently_sharing", None):
        torch.compiler.assume_constant_result(asks)


def with_own_code(function: Any) -> Callable[..., Any]:
    """Dynamo keeps its caches and limits by code object, so a copy starts afresh and disturbs no other."""
    return types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)


def modules_used_by(function: Callable[..., Any]) -> list[torch.nn.Module]:
    """The modules that a function is bound to, finds on its object, closes over or names as globals."""
    values = [getattr(function, "__self__", None)]
    if isinstance(function, functools.partial):
        values += [function.func, *function.args, *function.keywords.values(), *modules_used_by(function.func)]
    elif inspect.isfunction(function) or inspect.ismethod(function):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            used = inspect.getclosurevars(inspect.unwrap(function))
            values += [*used.nonlocals.values(), *used.globals.values()]
    owner = values[0]
    values += [] if isinstance(owner, torch.nn.Module) else getattr(owner, "__dict__", {}).values()
    return [value for value in values if isinstance(value, torch.nn.Module)]
