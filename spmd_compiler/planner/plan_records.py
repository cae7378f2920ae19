"""`PlanRecord`: what a running rank must know of its plan, even if Inductor's cache has skipped our passes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.footprints import Footprint, footprint
from spmd_compiler.cost.whole_tensors import warning_for
from spmd_compiler.ir.fallbacks import Fallback, find_fallbacks
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.options.parse import Options
from spmd_compiler.planner import cache
from spmd_compiler.planner.cache import compiler_digest, digest
from spmd_compiler.planner.decisions import split_from_json
from spmd_compiler.planner.search import Split
from spmd_compiler.rules import REGISTRY
from spmd_compiler.torch_private import schemas

aten = torch.ops.aten

_SAME_ELEMENTS = (
    *REGISTRY.reshapes,
    aten.expand.default,
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
    ir.add_slices,  # it only changes which rank counts a row
)


def _plan_digest(program: ir.Program) -> str:
    """Hash what a program computes and sends, so that ranks can check that they run the same one.

    It ignores reshapes and full slices, which differ with whether Dynamo traced fixed or symbolic sizes.
    """
    names: dict[fx.Node, str] = {}  # a digest of how each value is computed
    effects: list[object] = [compiler_digest()]
    for node in program.graph.nodes:
        tensors = [value for value in ir.result_values(node) if isinstance(value, torch.Tensor)]
        types, step = list(map(ir.type_of, tensors)), ir.step_of(node)
        args, kwargs = ir.map_arguments(node, names.get)
        if node.op == "placeholder":
            if tensors:
                names[node] = digest(len(names), types)
        elif node.op == "get_attr":
            names[node] = digest(types, cache.constant_digest(operator.attrgetter(str(node.target))(program.module)))
        elif step or node.target in _SAME_ELEMENTS or (node.target is aten.slice.Tensor and _is_full_slice(node)):
            names[node] = args[0]
        elif node.target is aten.slice.Tensor:
            x, dim, *bounds = schemas.bind(aten.slice.Tensor, node.args, node.kwargs).values()
            names[node] = digest(args[0], types, range(ir.type_of(x).shape[dim])[slice(*bounds)][:1], bounds[-1])
        elif node.op == "output":
            effects.append([names[output] for output in ir.operands_of(node)])
        else:
            settings = {name: value for name, value in kwargs.items() if name != "device"}
            names[node] = digest(
                ir.op_name(node), [a for a in args if not isinstance(a, torch.device)], settings, types
            )
        if (step and step.communicates) or node.target is ir.reduce_bucket or schemas.is_mutable(node.target):
            effects.append((names[node], step, types, list(map(dim_order, tensors))))
        if ir.sends_itself(node):
            effects.append((names[node], ir.choice_of(node).sends))
    return digest(effects)[:16]


def _is_full_slice(node: fx.Node) -> bool:
    return ir.type_of(node) == ir.type_of(node.all_input_nodes[0])


@dataclasses.dataclass(frozen=True)
class PlanRecord:
    """The facts of a plan that are kept in the plan cache."""

    digest: str
    fallbacks: list[Fallback]
    footprint: Footprint | None  # only where graphs share a budget
    warning: str  # of a peak far beyond the rank's fair share
    split: Split
    answers: Mapping[str, bool]
    collectives: Sequence[Sequence[ir.Members]] = ((), ())  # the labels of the rank's forward, and of its backward

    @classmethod
    def of(cls, program: ir.Program, split: Split, options: Options) -> PlanRecord:
        needs_footprint = options.shares_budget and options.memory_budget is not None
        memory = footprint(program) if needs_footprint else None
        return cls(_plan_digest(program), find_fallbacks(program), memory, warning_for(program), split, program.answers)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> PlanRecord:
        memory = fields["footprint"] and Footprint(*fields["footprint"])
        fallbacks = [Fallback(**each) for each in fields["fallbacks"]]
        return cls(**{**fields, "fallbacks": fallbacks, "footprint": memory, "split": split_from_json(fields["split"])})
