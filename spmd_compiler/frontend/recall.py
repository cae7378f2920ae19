"""Finds what was decided for a graph at an earlier size, and records what is decided now (planner/decisions.py)."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.eager.executor import CompiledGraph, Executor
from spmd_compiler.frontend.constant_indices import called_name
from spmd_compiler.planner import cache
from spmd_compiler.planner.decisions import Decisions
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.torch_private import dynamo, node_meta, tracing


def outline_of(module: fx.GraphModule) -> str:
    """Hash what a Dynamo graph has in common with its like at other sizes, be those symbolic or not."""
    calls = (node for node in module.graph.nodes if called_name(node) and torch.is_tensor(dynamo.traced_value(node)))
    return cache.digest(list(map(_outline_of_call, calls)))


def _outline_of_call(node: fx.Node) -> object:
    flags = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, bool | str)]
    return called_name(node), flags, dynamo.traced_value(node).ndim, node_meta.stack_trace(node)


class Recall:
    """The decisions for one plan. `context` holds all else that they depend on, such as which inputs are sharded."""

    def __init__(
        self, executor: Executor, outline: str, args: Sequence[Any], roles: InputRoles, context: Hashable = None
    ) -> None:
        # What has met a memory budget at one size may miss it at another.
        is_alone = executor.options.dynamic is False or executor.options.memory_budget is not None
        self._history = None if is_alone else executor.history
        data = [x for at, x in enumerate(args) if isinstance(x, torch.Tensor) and at not in roles.parameters]
        start = roles.main if roles.main is not None else roles.trainable_input
        largest = max((tuple(x.shape) for x in data), key=math.prod, default=())
        self._shape = largest if start is None else tuple(args[start].shape)
        weights = sorted(tuple(args[at].shape) for at in roles.parameters)
        types = sorted((x.ndim, str(x.dtype), x.device.type, x.requires_grad) for x in data)
        options = executor.options.describe(executor.count), cache.compiler_digest()
        modes = torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._key = cache.digest(outline, weights, types, start is None, len(self._shape), options, modes, context)
        self.decisions = self._recalled()
        self._pending: Decisions | None = None

    def _recalled(self) -> Decisions | None:
        found = self._history and self._history.recall(self._key, self._shape)
        return found if found and found.shape != self._shape else None  # its own size is planned as it was at first

    def note(self, plan: GraphPlan, compiled: CompiledGraph) -> None:
        """Take the decisions of the plan that has been made."""
        if self._history and compiled.decisions and not self._history.recall(self._key, self._shape):
            self._pending = self.completed(plan, compiled.decisions)

    def completed(self, plan: GraphPlan, decisions: Decisions) -> Decisions:
        """Add to the executor's decisions what the front end has decided."""
        return dataclasses.replace(decisions, shape=self._shape, outputs=plan.output_dims)

    def confirming(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Make the plan's first run record its decisions. Only that shows that all ranks have the same plan."""

        def confirmed(*args: Any) -> Any:
            results = run(*args)
            if self._history and self._pending and not tracing.any_fake(args):
                self._history.add(self._key, self._pending)
                self._pending = None
            return results

        return confirmed if self._pending else run

    def is_current(self) -> bool:
        """Return False if the plan has never run, and one that has would now decide for it."""
        return not (self._pending and self._history and self._history.recall(self._key, self._shape))
