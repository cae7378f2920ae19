"""Gets one rank's program for a plan: from the caches, from another size or rank, or from Inductor.

Nothing here may communicate, since each rank skips other parts of it.
"""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors import inductor_forms
from spmd_compiler.executors.general.formulas import Arguments, Formulas
from spmd_compiler.executors.general.program import NotCached, Program
from spmd_compiler.executors.general.samples import Numbers, Sample
from spmd_compiler.executors.general.siblings import inner_axes, siblings
from spmd_compiler.executors.general.store import Found, Store
from spmd_compiler.executors.inductor import run_inductor
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.kernels import kernels_for
from spmd_compiler.kernels.kernel_set import SIZES_VARY
from spmd_compiler.passes.localize.labels import number_labels
from spmd_compiler.planner import cache, pipeline
from spmd_compiler.planner.decisions import Decisions
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.planner.inputs import describe_data
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.planner.plan_records import PlanRecord
from spmd_compiler.planner.rank_pipeline import localize_rank
from spmd_compiler.runtime import progress
from spmd_compiler.runtime.mesh_position import MeshPosition
from spmd_compiler.torch_private import autograd, dynamo, node_meta

Compiled = tuple[Callable[..., Any], PlanRecord]
MANY_COMPILATIONS = 8
_compilations: Counter[int] = Counter()
_warned_of_peak: set[frozenset[str]] = set()
_failed: set[str] = set()  # the structures for which no general program could be compiled


def may_share(mesh: tuple[int, ...], coordinate: tuple[int, ...], device: torch.device) -> bool:
    """Tell whether other ranks could run this rank's program. A GPU's holds the index of that GPU."""
    return device.type == "cpu" and bool(inner_axes(mesh, coordinate))


def compile_rank(plan: GraphPlan, position: MeshPosition, device: torch.device, store: Store) -> Compiled:
    """Get this rank's program, and warn of its fallbacks and its peak, whether or not a cache had it."""
    module, options = plan.module, plan.options
    if not options.shares_budget:  # between graph breaks, one function may serve many layers
        _warn_of_recompiling(module, describe_data(plan.examples, plan.roles))
    compiler = _RankCompiler(plan, position, device, store)
    compiled, record = compiler.general() or compiler.fixed()
    report_fallbacks(record.fallbacks, options.strict)
    if record.warning and (place := _lines_of(module)) not in _warned_of_peak:
        _warned_of_peak.add(place)
        warnings.warn(record.warning, stacklevel=2)
    if options.keep_freed_memory:
        kernels_for(device).keep_freed_memory()
    return compiled, record


class _RankCompiler:
    def __init__(self, plan: GraphPlan, position: MeshPosition, device: torch.device, store: Store) -> None:
        self.plan, self.position, self.device, self.store = plan, position, device, store
        self.shares = may_share(position.shape, position.coordinate, device) and not plan.place.needs_dynamo
        self.can_key = cache.can_key(plan.module)
        self.key = {
            **cache.plan_key(plan.module, plan.examples, plan.roles, plan.options),
            "Inductor's options": cache.digest(plan.options.inductor),
            "the mesh": cache.digest(position.shape),
            "the split": cache.digest(plan.split, plan.recalled and sorted(plan.recalled.answers.items())),
            "the rank": cache.digest(position.coordinate),
            "the process groups": cache.digest(position.comm_config),
        }
        # Records are filed by the model's file, so that a miss can be compared with those of its like.
        self.folder = f"records/{cache.digest(os.path.basename(plan.place.line.rpartition(':')[0]))}"
        self.name = f"{self.folder}/{cache.digest(self.key, cache.lines_digest(plan.module))}"

    def _planned(self, plan: GraphPlan, joint: fx.GraphModule) -> tuple[ir.Program, PlanRecord]:
        with progress.stage("planning"):
            planner = pipeline.Planner(joint, plan.roles, plan.options)
            split = plan.split or planner.choose_split(plan.mesh)
            program = planner.run(split, answers=plan.recalled.answers if plan.recalled else None)
            record = PlanRecord.of(program, split, plan.options)
        if plan.options.strict and plan is self.plan:
            report_fallbacks(record.fallbacks, strict=True)
        return program, record

    def _keep(self, kind: str, record: PlanRecord, **more: Any) -> None:
        if self.can_key:
            cache.store(f"{self.name}-{kind}", {"key": self.key, "record": dataclasses.asdict(record), **more})

    def _kept(self, kind: str) -> Any:
        return cache.load(f"{self.name}-{kind}") if self.can_key else None

    # A program for this size and rank alone

    def fixed(self) -> Compiled:
        """Run Inductor, with our passes as its custom passes, unless its cache has the result."""
        plan, position, records = self.plan, self.position, list[PlanRecord]()

        def rank_graph(joint: fx.Graph) -> fx.GraphModule:
            assert joint.owning_module is not None
            program, record = self._planned(plan, joint.owning_module)
            local = localize_rank(program, position.coordinate, position.comm_config, inductor_forms.decompositions())
            records.append(_with_labels(record, program, local))
            self._keep("fixed", records[0])
            return local

        def attempt(traces_anew: bool) -> Callable[..., Any]:
            key = cache.digest(self.key)
            with plan.compiling(), autograd.retracing() if traces_anew else contextlib.nullcontext():
                return self._inductor(plan.module, plan.examples, key, rank_graph)

        compiled = attempt(traces_anew=not self.can_key)
        if not records and (entry := self._kept("fixed")):
            return compiled, PlanRecord.from_json(entry["record"])
        return compiled if records else attempt(traces_anew=True), records[0]  # the program's record may be gone

    def _inductor(
        self, module: fx.GraphModule, examples: Sequence[Any], key: str, graph: Callable[[fx.Graph], fx.GraphModule]
    ) -> Callable[..., Any]:
        options, config, on_cpu = self.plan.options, self.position.comm_config, self.device.type == "cpu"
        return run_inductor(module, examples, key, graph, self._explain_miss, options, config, on_cpu)

    # A program that serves other sizes or ranks too

    def general(self) -> Compiled | None:
        """Return None if there is nothing to share, so that the graph needs a fixed program."""
        if not (self.shares or self.plan.at_other_sizes):
            return None
        if entry := self._kept("general"):
            if not (entry["program"] or self.plan.at_other_sizes):
                return None
            if entry["program"] and (run := self._reloaded(entry)):
                return run, PlanRecord.from_json(entry["record"])
        found, record = self._find()
        if not found:
            self._keep("general", record, program=None)
            return None
        self._keep("general", record, program=found[0].formulas.name, arguments=found[1].to_json())
        return functools.partial(found[0].run, found[1]), record

    def _reloaded(self, entry: Any) -> Callable[..., Any] | None:
        """Load the program that a record names, if the caches still have it."""
        arguments, fields = Arguments.from_json(entry["arguments"]), cache.load(entry["program"])
        with contextlib.suppress(NotCached):
            load = functools.partial(self._load, None)
            if program := fields and self.store.load(Formulas.from_json(fields), arguments, load):
                return functools.partial(program.run, arguments)
        return None

    def _find(self) -> tuple[Found | None, PlanRecord]:
        joint, program, record = self._traced(self.plan)
        local = self._localized(program, self.position.coordinate)
        record = _with_labels(record, program, local)
        if not (sample := self._sample(joint, local)) or sample.structure in _failed:
            return None, record

        def others() -> list[Numbers]:
            with progress.stage("comparing the plans of other sizes and ranks"):
                ranks = siblings(program, self.position.coordinate) if self.shares else []
                found = alike(self._sample(joint, self._localized(program, each)) for each in ranks)
                sizes = self.plan.at_other_sizes
                groups = sizes(Decisions((), record.split, record.answers)) if sizes else iter(())
                return found + next(filter(None, (alike(self._samples_of(plans)) for plans in groups)), [])

        def alike(samples: Iterator[Sample | None]) -> list[Numbers]:
            return [each.numbers for each in samples if each and each.structure == sample.structure]

        try:
            return self.store.find(sample, self.device, others, functools.partial(self._load, sample)), record
        except Exception as error:  # Inductor lacks some ops for symbolic sizes
            if isinstance(error, SpmdError | OSError | MemoryError):
                raise
            _failed.add(sample.structure)
            warnings.warn(
                f"The graph at {self.plan.place.line} cannot be compiled with symbolic sizes, so each size and rank "
                f"gets a program of its own. The cause: {dynamo.brief(error)}",
                stacklevel=2,
            )
            return None, record

    def _traced(self, plan: GraphPlan) -> tuple[fx.GraphModule, ir.Program, PlanRecord]:
        with plan.compiling():
            joint = joint_graph_of(plan.module, plan.examples, plan.options)
            return joint, *self._planned(plan, joint)

    def _localized(self, program: ir.Program, coordinate: tuple[int, ...]) -> fx.GraphModule:
        token = SIZES_VARY.set(self.plan.at_other_sizes is not None)
        try:
            return localize_rank(
                program, coordinate, dataclasses.replace(self.position.comm_config, relative=self.shares)
            )
        finally:
            SIZES_VARY.reset(token)

    def _sample(self, joint: fx.GraphModule, local: fx.GraphModule) -> Sample | None:
        if not Sample.can_take(local):
            return None
        plan, sizes_vary = self.plan, self.plan.at_other_sizes is not None
        grads = [isinstance(x, torch.Tensor) and x.requires_grad for x in plan.examples]
        # With fixed sizes, outputs may be views, which AOTAutograd learns from the code.
        code = None if sizes_vary else self.key["the model's code"]
        settings = cache.settings_key(plan.module, plan.options), plan.options.inductor, self.position.comm_config
        context = settings, grads, sorted(plan.roles.parameters), code
        return Sample(local, joint.graph, context, sizes_vary, plan.options.memory_budget is not None)

    def _samples_of(self, plans: Iterator[Callable[[], GraphPlan]]) -> Iterator[Sample | None]:
        for make_plan in plans:
            try:
                joint, program, _ = self._traced(make_plan())
                yield self._sample(joint, self._localized(program, self.position.coordinate))
            except Exception:  # the model, or the memory budget, may refuse a size that we have made up
                continue

    def _load(self, sample: Sample | None, formulas: Formulas, arguments: Arguments) -> Program:
        return Program(formulas, arguments, self.plan, sample, self._inductor)

    def _explain_miss(self) -> None:
        """If cache artifacts of this model have been loaded, say why none of their programs will do."""
        keys = [entry["key"] for entry in cache.entries_in(self.folder, [cache.LOADED])]
        if (differing := min(map(self._differences, keys), key=len, default=None)) is not None:
            causes = " and ".join(differing) or "Inductor's configuration, the hardware, or a file that is damaged"
            warnings.warn(
                f"The loaded cache artifacts have no program for this call, so it is compiled. What differs: {causes}. "
                "To start quickly, save them from a run like this one.",
                stacklevel=2,
            )

    def _differences(self, key: cache.Key) -> list[str]:
        differing = [name for name, value in self.key.items() if key.get(name) != value]
        if "the mesh" in differing or "the inputs' sizes or types" in differing:  # the graph's markers hold those too
            differing = [name for name in differing if name != "the model's code"]
        causes = [name for name in differing if name not in ("the split", "the rank", "the process groups")]
        return causes or differing


def _with_labels(record: PlanRecord, program: ir.Program, local: fx.GraphModule) -> PlanRecord:
    return dataclasses.replace(record, collectives=number_labels(local.graph, bool(program.tangents)))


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
