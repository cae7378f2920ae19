"""The simulated executor: one process runs every rank's program for each graph and op of a call.

As in a dry run, its "local" tensors have the global shape. The simulator cuts them up, and joins the results.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.executor import CompiledGraph, MeshExecutor
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.eager.values import LocalShard
from spmd_compiler.executors.dry_run import DryRunExecutor, DryRunMeshExecutor, GraphRun
from spmd_compiler.executors.simulator import Simulator
from spmd_compiler.ir.fallbacks import Fallback, find_fallbacks, report_fallbacks
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.planner.joint_graphs import Halves, replace_joint_graph
from spmd_compiler.torch_private import patches, subclasses


class SimulatedExecutor(DryRunExecutor):
    def make_mesh_executor(self, mesh: tuple[int, ...]) -> MeshExecutor:
        return _SimulatedMeshExecutor(self, mesh)


def report_unless_random(fallbacks: Sequence[Fallback], program: ir.Program | None, strict: bool) -> None:
    """Report fallbacks, except those of random ops that gather only in a simulation, to draw eager mode's numbers."""
    random = pipeline.random_nodes(program) if program else ()
    report_fallbacks([each for each in fallbacks if each.node not in random], strict)


class _SimulatedMeshExecutor(DryRunMeshExecutor):
    def __init__(self, executor: SimulatedExecutor, mesh: tuple[int, ...]) -> None:
        super().__init__(executor, mesh)
        self._simulators: weakref.WeakKeyDictionary[OpProgram, Simulator] = weakref.WeakKeyDictionary()

    def report(self, fallbacks: list[Fallback], op: OpProgram | None = None) -> None:
        super().report(fallbacks, op)
        report_unless_random(fallbacks, op.program if op else None, self.executor.options.strict)

    def compute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if op not in self._simulators:
            with subclasses.as_at_top_level():
                self._simulators[op] = Simulator(op.program)
        outputs = self._simulators[op].forward(*tensors)
        self._simulators[op].values = {}
        return outputs

    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, LocalShard]) -> CompiledGraph:
        made: list[tuple[GraphRun, Simulator]] = []

        def simulate(joint: fx.GraphModule) -> Halves:
            run = self.planned(plan, joint)
            report_unless_random(find_fallbacks(run.program), run.program, self.executor.options.strict)
            made.append((run, simulator := Simulator(run.program)))
            return simulator.forward, simulator.backward

        with plan.compiling():
            function = replace_joint_graph(plan.module, plan.examples, plan.options, simulate)
        ((run, simulator),) = made

        @contextlib.contextmanager
        def resuming(node: Any, *_: Any) -> Iterator[None]:
            """Give the simulator back the values of the forward that this backward belongs to."""
            simulator.values, simulator.versions = node.simulated
            yield

        def call(*args: Any) -> Any:
            results = function(*args)
            if node := patches.around_backward(results, args, resuming):
                node.simulated = simulator.values, simulator.versions
            return results

        def can_go_backward(node: Any) -> bool:
            return node is None or all(subclasses.version_of(x) == version for x, version in node.simulated[1])

        return self.recorded(run, call, plan, parts)._replace(can_go_backward=can_go_backward)
