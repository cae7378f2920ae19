"""Compiles and runs a graph that takes and returns plain tensors, as under `torch.compile(backend="spmd")`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager import sizes
from spmd_compiler.eager.calls import Call
from spmd_compiler.eager.executor import Executor
from spmd_compiler.eager.sizes import Sizes, Values
from spmd_compiler.frontend import inputs
from spmd_compiler.frontend.boundary import Boundary
from spmd_compiler.frontend.constant_indices import guard_contents, read_again
from spmd_compiler.frontend.failing_graphs import written_inputs
from spmd_compiler.frontend.graph_plans import plan_gathering_graph
from spmd_compiler.frontend.graphs import Graph
from spmd_compiler.frontend.plain_stages import PlainStages
from spmd_compiler.frontend.planned_indices import PlannedIndices
from spmd_compiler.frontend.recall import Recall
from spmd_compiler.planner import cache
from spmd_compiler.planner.decisions import Decisions
from spmd_compiler.planner.graph_plan import GraphPlan, Place
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.runtime.call_stack import in_one_chunk
from spmd_compiler.torch_private import dynamo, subclasses, tracing

Run = Callable[..., Sequence[Any]]


class GatheringGraph(Graph):
    """A graph with replicated inputs, which gathers its outputs itself. Create and compile it inside a Dynamo backend.

    Only there does AOTAutograd know which inputs alias each other, and which Python floats change between calls. So
    a graph with fixed sizes is compiled at once, and Dynamo's guards say when to compile again. One with symbolic sizes
    has neither aliases nor floats left, and is planned when it runs, for each size.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], executor: Executor) -> None:
        self.is_plain = all(map(_is_plain, examples)) and not dynamo.has_inlined_hooks(module)
        super().__init__(module, examples, may_vary=executor.is_live and self.is_plain)
        self.executor = executor

    def compile(self, examples: Sequence[Any]) -> Run:
        executor, shapes = self.executor, [getattr(x, "shape", None) for x in examples]
        has_history = executor.is_live and self.roles.index_positions
        history = (cache.code_digest(self.module), cache.lines_digest(self.module), *shapes) if has_history else None
        read_again([examples[at] for at in self.roles.index_positions])
        roles = self._roles_for(executor, examples, history)
        guard_contents(self.module, roles.constant_indices)
        self.stages = stages = PlainStages(self.module, examples, is_symbolic=self.is_symbolic)
        written = frozenset(stages.functional.returned if stages.is_functional else ())
        self.roles, self.sizes = dataclasses.replace(roles, written=written), Sizes(self.module)
        is_apart = bool(self.sizes) or self._can_leave_dynamo(examples)
        self.place = Place(not dynamo.is_part_of_broken_graph(self.module), self.line, True, needs_dynamo=not is_apart)
        if self.sizes:
            self.runs: dict[Values, tuple[Run, Recall]] = {}
            run: Run = self._run_at_its_size
            stages.forget_examples()
        else:
            run, recall = self._compile_at((), examples)
            dynamo.recompile_unless(recall.is_current, "the decisions for other sizes are unchanged")
        if REGISTRY.user_rules:
            dynamo.recompile_unless(REGISTRY.watch_user_rules(), "the rules from register_rule are unchanged")
        indices = PlannedIndices(roles, examples, self.module, self.line)
        if not (self.at_risk or indices.copies):
            return run

        def guarded(*args: Any) -> Any:
            have_changed, op_by_op = indices.watch(args), functools.partial(self._op_by_op, args)
            results = self._guarded(lambda: run(*indices.in_place_of(args)), op_by_op, args, executor)
            return op_by_op() if have_changed() else results

        return guarded

    def _can_leave_dynamo(self, examples: Sequence[Any]) -> bool:
        """Return whether ranks could share this graph's program, for which it must be traced on fakes of our own."""
        if not (self.is_plain and self.executor.may_share_programs(ir.device_of(examples))):
            return False
        storages = [tracing.storage_id(x) for x in examples if isinstance(x, torch.Tensor)]
        written = (examples[at] for at in written_inputs(self.module))
        is_entangled = any(x.requires_grad or storages.count(tracing.storage_id(x)) > 1 for x in written)
        return not (is_entangled or sizes.has_symbols(self.module))

    def _op_by_op(self, args: Sequence[Any]) -> Any:
        return Boundary((args, {}), []).run(Call(self.executor), self.module.forward, op_by_op=True)

    def _run_at_its_size(self, *args: Any) -> Sequence[Any]:
        if tracing.any_fake(args):  # DDP's graph splitter runs graphs on fake tensors
            return self.module(*args)
        if self.stages.functional.writes_an_alias(args):
            return self._op_by_op(args)
        if (values := self.sizes.values_in(args)) not in self.runs or not self.runs[values][1].is_current():
            with self.executor.sharing_failure():
                if self.roles.main is not None and self.place.is_whole_call:
                    inputs.check_shard(args[self.roles.main].shape, self.executor.options.shard)
                self.runs[values] = self._compile_at(values, args)
        return self.runs[values][0](*args)

    @in_one_chunk
    def _compile_at(self, values: Values, args: Sequence[Any]) -> tuple[Run, Recall]:
        executor, recall = self.executor, Recall(self.executor, self.outline, args, self.roles)
        tracked = [isinstance(x, torch.Tensor) and x.requires_grad for x in args]

        def plan_at(values: Values, given: Sequence[Any], decisions: Decisions | None) -> tuple[GraphPlan, Any]:
            module, numbers = self.stages.module, {}
            if not self.place.needs_dynamo:
                module = dynamo.copy_dynamo_graph(module)
                numbers = self.sizes.specialize(module, values)
                given = subclasses.fakes_of(self.sizes.without_integers(given), tracked)
            return plan_gathering_graph(module, given, self.roles, self.place, executor, decisions), numbers

        def at_other_sizes(decisions: Decisions) -> Iterator[Iterator[Callable[[], GraphPlan]]]:
            def plan_of(other: Values) -> GraphPlan:
                return plan_at(other, self.sizes.inputs_at(other, args), decisions)[0]

            groups = self.sizes.others(values, decisions.split.mesh)
            return ((functools.partial(plan_of, other) for other in group) for group in groups)

        with executor.compiling(self.line):
            plan, numbers = plan_at(values, args, recall.decisions)
            plan.at_other_sizes, plan.programs = at_other_sizes if self.sizes else None, self.programs
            ranks = executor.on_mesh(plan.mesh)
            compiled = ranks.compile(plan, args, {})
        recall.note(plan, compiled)
        main = None if self.roles.main is None else (self.roles.main, tuple(args[self.roles.main].shape))
        run = functools.partial(self.sizes.run, recall.confirming(compiled.run), numbers)
        return self.stages.around(run, executor.options, ranks, main), recall


def _is_plain(x: Any) -> bool:
    """Return whether `fakes_of` keeps all that AOTAutograd would see of an input."""
    if not isinstance(x, torch.Tensor):
        return True
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided and not subclasses.is_lazy(x)
