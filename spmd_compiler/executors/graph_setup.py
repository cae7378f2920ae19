"""The warnings that come with compiling a graph on real ranks."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spmd_compiler.executors.inductor import compile_rank
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.kernels import kernels_for
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.planner.inputs import describe_data
from spmd_compiler.planner.plan_records import PlanRecord
from spmd_compiler.runtime.mesh_position import MeshPosition
from spmd_compiler.torch_private import node_meta

MANY_COMPILATIONS = 8
_compilations: Counter[int] = Counter()
_warned_of_peak: set[frozenset[str]] = set()


def compile_and_report(
    plan: GraphPlan, position: MeshPosition, device: torch.device
) -> tuple[Callable[..., Any], PlanRecord]:
    """Compile this rank's program, and warn of its fallbacks and its peak, whether or not a cache had it."""
    module, options = plan.module, plan.options
    if not options.frugal:  # between graph breaks, one function may serve many layers
        _warn_of_recompiling(module, describe_data(plan.examples, plan.roles))
    with plan.compiling():
        compiled, record = compile_rank(plan, position, device.type == "cpu")
    report_fallbacks(record.fallbacks, options.strict)
    if record.warning and (place := _lines_of(module)) not in _warned_of_peak:
        _warned_of_peak.add(place)
        warnings.warn(record.warning, stacklevel=2)
    if options.keep_freed_memory:
        kernels_for(device).keep_freed_memory()
    return compiled, record


def _lines_of(module: fx.GraphModule) -> frozenset[str]:
    """Identify a graph by its source lines, which stay the same when it is compiled again."""
    return frozenset(map(node_meta.stack_trace, module.graph.nodes))


def _warn_of_recompiling(module: fx.GraphModule, data: str) -> None:
    """Warn of a graph that is compiled in every step. We lift Dynamo's recompile limit, so it would not tell."""
    lines = _lines_of(module)
    _compilations[hash((data, lines))] += 1
    if _compilations[hash((data, lines))] == MANY_COMPILATIONS:
        warnings.warn(
            f"One graph has been compiled {MANY_COMPILATIONS} times for the same inputs ({data}). If a Python number "
            "changes between calls, pass it as a 0-d tensor. TORCH_LOGS=recompiles shows the cause.",
            stacklevel=2,
        )
