"""The base classes of all executors, with the logic of running one op on sharded values.

An executor stands for a group of ranks. For each mesh shape that they are arranged in, it has a mesh executor, which
plans and runs ops. The package `executors` implements both for real ranks, simulations and dry runs.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import gc
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from spmd_compiler import ir
from spmd_compiler.cost.footprints import Footprint
from spmd_compiler.eager import op_calls
from spmd_compiler.eager.op_calls import TENSOR, OpCall
from spmd_compiler.eager.op_programs import Operand, OpPlanner, OpProgram, Request, Signature, results_of
from spmd_compiler.eager.values import Base, Geometry, Input, LocalShard, Scalars, Value, View
from spmd_compiler.eager.writes import SHARED_DATA, TWO_NAMES, inputs_of_write, is_written_whole, store, with_geometry
from spmd_compiler.errors import SpmdError
from spmd_compiler.ir.fallbacks import Fallback, report_fallbacks
from spmd_compiler.local.memory_order import copy_into, in_order, permuted
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.decisions import Decisions, History
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.rules.registry import is_random
from spmd_compiler.sharding.chunk_layouts import chunk_dims, chunk_layout
from spmd_compiler.sharding.placements import REPLICATE, Layout, Partial, replicated, split_dims
from spmd_compiler.torch_private import patches, profiler, pytree, subclasses

aten = torch.ops.aten
MAX_SHAPES = 4096
RARE_COLLECTIONS = 100_000  # allocations. Compiling makes many objects, and each full collection walks all of torch.
IDENTITY, COPY = OpCall(aten.alias.default, (TENSOR,)), OpCall(aten.copy_.default, (TENSOR, TENSOR))


class CompiledGraph(NamedTuple):
    """A graph as an executor has compiled it. `run` maps local inputs to local outputs, with autograd."""

    run: Callable[..., Sequence[Any]]
    footprint: Footprint | None = None  # its memory, where the graphs of a call share a budget
    node_of: Callable[..., Any] = patches.compiled_node  # finds the autograd node of a run
    can_go_backward: Callable[[Any], bool] = patches.can_go_backward  # takes that node
    decisions: Decisions | None = None  # of its plan


class Executor(abc.ABC):
    """The executor: a group of ranks with its options, and the conversion between their tensors and the user's."""

    is_live = False  # whether this process is one rank of a real job. If not, its local tensors are the global ones.
    history: History | None = None  # without it, each size is planned on its own

    def __init__(self, options: Options, count: int) -> None:
        self.options, self.count = options, count
        self.mesh = options.mesh_shape(count)  # if the options leave it open, the one that was chosen last
        self.variants: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()  # by graph
        self.on_mesh = functools.cache(self.make_mesh_executor)

    @abc.abstractmethod
    def make_mesh_executor(self, mesh: tuple[int, ...]) -> MeshExecutor:
        """Make the mesh executor for a mesh of this shape. Callers use the cached form of this method."""

    @contextlib.contextmanager
    def compiling(self, line: str) -> Iterator[None]:
        """Enter this while the graph at a line is compiled. Real ranks tell each other of it, and the user."""
        # What a compile leaves is collected at its end. In the oldest generation, it would stall a later step.
        thresholds = gc.get_threshold()
        gc.set_threshold(thresholds[0] and max(thresholds[0], RARE_COLLECTIONS), RARE_COLLECTIONS)
        try:
            yield
        finally:
            if thresholds[0] and gc.isenabled():
                gc.collect(1)
            gc.set_threshold(*thresholds)

    def sharing_failure(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for compiling outside any call. If it raises on this rank alone, the others learn of it."""
        return contextlib.nullcontext()

    def may_share_programs(self, device: torch.device) -> bool:
        """Return whether some of the ranks may run one program."""
        return False

    def before_fragment(self) -> None:  # noqa: B027
        """Do what is due before a graph runs that is not the whole call."""

    def adopt(self, x: torch.Tensor) -> torch.Tensor:
        """Return a `Sharded` tensor for a DTensor, and any other tensor as it is."""
        return x

    def after_use(self, theirs: torch.Tensor, ours: Any, writes: int) -> bool:
        """Update an adopted DTensor after ops on `ours`, whose base had seen `writes` writes before them.

        Return False if `ours` was only a copy, so that the caller must write changes back itself.
        """
        return False

    def after_export(self, theirs: torch.Tensor, ours: Any) -> None:  # noqa: B027
        """Finish with an adopted DTensor once the call's results, which may be views of it, are exported."""

    @abc.abstractmethod
    def export(self, x: torch.Tensor) -> torch.Tensor:
        """Return a result of the call as a DTensor."""

    def export_state(self, x: torch.Tensor) -> torch.Tensor:
        """Return a tensor that the call has left on a module as a DTensor, with its memory and autograd history."""
        return self.export(x)

    @property
    def is_current(self) -> bool:
        """Whether its process group is still the default one."""
        return True

    @property
    def outside(self) -> Executor:
        """The executor for ops on the DTensors that this one has returned."""
        return self

    def on_any_ranks(self, is_allowed: bool, scalars: Scalars | None) -> contextlib.AbstractContextManager[None]:
        """Return a context in which, if `is_allowed`, ops that send nothing may run on only some ranks.

        Ranks compare `scalars` as soon as all must take part.
        """
        return contextlib.nullcontext()

    def check_scalars(self, scalars: Scalars | None) -> None:  # noqa: B027
        """Have ranks compare these in their next check."""

    def watch_failures(self) -> Callable[[BaseException], bool]:
        """Return a function that tells whether all ranks have an error from now on, so that they can still run ops."""
        return lambda _: True

    def require_same(self, what: str, value: object) -> None:  # noqa: B027
        """Have ranks compare a value before they do `what`."""

    def check_operands(self, tensors: Sequence[torch.Tensor], with_shards: bool) -> None:  # noqa: B027
        """Have ranks compare the plain operands of an op. `with_shards` says whether another operand is sharded."""

    def check_gradient(self, gradient: torch.Tensor) -> None:  # noqa: B027
        """Have ranks compare the plain gradient of a tensor that was gathered."""

    def note_step(self, scalars: Scalars | None) -> None:  # noqa: B027
        """Record that a parameter was updated on its local tensor, which all ranks must do alike."""

    @abc.abstractmethod
    def export_like(self, x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Return `x` with the type and the placements of `like`, a tensor of the user's."""


class MeshExecutor(abc.ABC):
    """The mesh executor: plans and runs ops on one mesh."""

    def __init__(
        self, executor: Executor, mesh: tuple[int, ...], members: Hashable = None, planner: OpPlanner | None = None
    ) -> None:
        self.executor, self.mesh, self.whole = executor, mesh, replicated(len(mesh))
        self.identity = mesh, members  # mesh executors of one identity can use each other's shards
        self.sends = 0  # how many ops have communicated
        # Op by op, nothing tells an `expand` in the backward how its result should be sharded. Only its shape does.
        self.layouts_by_shape: dict[tuple[int, ...], Layout] = {}
        self.planner = planner or OpPlanner(mesh, executor.options.eager_random, executor.options.machine_on)

    @abc.abstractmethod
    def held_shape(self, geometry: Geometry, layout: Layout) -> tuple[int, ...]:
        """Return the shape of this process's local tensor."""

    def cut_out(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        """Slice this process's shard out of a global tensor, for a layout that a DTensor can have."""
        return x

    @abc.abstractmethod
    def execute(self, op: OpProgram, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Run a planned op on local inputs, and return its local outputs."""

    @abc.abstractmethod
    def compile(self, plan: GraphPlan, args: Sequence[Any], parts: dict[int, LocalShard]) -> CompiledGraph:
        """Compile a graph. `args` are those of its first run, and `parts` the shards of the `Sharded` ones."""

    def report(self, fallbacks: list[Fallback], op: OpProgram | None = None) -> None:
        """Warn of ops that gather for want of a rule, or raise under `strict`."""
        report_fallbacks(fallbacks, self.executor.options.strict)

    def plan(self, request: Request) -> OpProgram:
        """Return the cached program for a request. An output that is larger than any input is sharded by shape."""
        op = self.planner.plan(request)
        if op.grown and not request.targets:
            known = ((at, self.layouts_by_shape.get(op.outputs[at].geometry.shape)) for at in op.grown)
            if targets := tuple((at, layout) for at, layout in known if layout):
                return self.planner.plan(request._replace(targets=targets))
        return op

    def remember(self, shape: tuple[int, ...], layout: Layout) -> None:
        """Record that a tensor of this shape was sharded so."""
        if layout != self.whole:
            if len(self.layouts_by_shape) >= MAX_SHAPES:
                self.layouts_by_shape.clear()
            self.layouts_by_shape[shape] = layout

    def layout_by_shape(self, shape: Sequence[int]) -> Layout | None:
        """Return the layout of the last image or volume of this shape. Matrices share shapes by chance."""
        return self.layouts_by_shape.get(tuple(shape)) if len(shape) > 2 else None

    def read(self, value: Input) -> LocalShard:
        """Return the current shard of a value, applying any pending layout and stale views. It may communicate."""
        if isinstance(value, torch.Tensor):
            return LocalShard(value, self.whole)
        if (base := value.base).memory is not None or base.copies:
            self._catch_up(base)
        stale = []
        while isinstance(value, View) and not value.is_current:
            stale.append(value)
            value = value.parent
        part = value.part
        assert part is not None
        if part.version != subclasses.version_of(part.tensor) and subclasses.backward_number() >= 0:
            raise SpmdError(
                f"A tensor of shape {value.geometry.shape} that the backward needs has been modified by an inplace "
                "operation. Change a clone of it instead."
            )
        if isinstance(value, Base) and value.cut:
            part = self.convert(value.geometry, part, value.cut)
            if not value.is_exposed:
                value.part, value.cut = part, None
        for view in reversed(stale):
            request = Request(Signature(view.call, (view.parent.geometry,)), (part.layout,))
            (part,) = self._run(self.plan(request), [part])
            view.part, view.writes = part, view.base.writes
        return part

    def _catch_up(self, base: Base) -> None:
        """Take in any write to a plain tensor that has the memory of `base` in one process."""
        if base.copies and any(each.is_written for each in base.copies) and subclasses.backward_number() < 0:
            self.join_copies(base)
        if not base.is_behind or subclasses.backward_number() >= 0:
            return
        if base.writes and not base.is_held:
            raise SpmdError(TWO_NAMES.format(shape=base.geometry.shape))
        base.memory_version = subclasses.version_of(self.expose(base))
        base.part = LocalShard(base.part.tensor, base.part.layout, base.part.agreed)

    def convert(self, geometry: Geometry, part: LocalShard, layout: Layout, agree: bool = False) -> LocalShard:
        """Redistribute a shard to `layout`. With `agree`, replicas get the first rank's bits, by a broadcast."""
        source = part.layout
        if agree and not part.agreed:
            placements = zip(source, self.mesh)
            source = tuple(Partial("first") if each == REPLICATE and n > 1 else each for each, n in placements)
        if source == layout:
            return part
        (result,) = self._run(self.plan(Request(Signature(IDENTITY, (geometry,)), (source,), ((0, layout),))), [part])
        result.agreed |= agree
        return result

    def read_uncut(self, value: Value) -> LocalShard:
        """Like `read`, but leave a base's pending layout pending."""
        if value.base.memory is not None or value.base.copies:
            self._catch_up(value.base)
        return value.part if isinstance(value, Base) else self.read(value)

    def gather(self, value: Value) -> torch.Tensor:
        """Return the global tensor, bitwise equal on every rank."""
        part = self.read_uncut(value)
        return self.convert(value.geometry, part, self.whole, agree=True).tensor

    def share(self, value: Value, agree: bool) -> LocalShard:
        """Return a value's shard for a DTensor to hold. From now on, writes go into the memory of its base's shard.

        The shard is cut as `torch.chunk` cuts. Without `agree`, replicas are taken to be bitwise equal already.
        """
        base = value.base
        self._catch_up(base)
        base.is_exposed = False
        part = self.read(value)
        layout = chunk_layout(value.geometry.shape, chunk_dims(part.layout), self.mesh)
        chunked = self.convert(value.geometry, part, layout, agree)
        chunked.agreed = True
        if value is base and chunked is not part:
            base.part, base.writes, base.is_shared = chunked, base.writes + base.is_shared, False
        elif isinstance(value, View) and layout == part.layout:
            value.part = chunked
        if not base.is_shared and not permuted(base.part.tensor, base.geometry.order).is_contiguous():
            base.part = LocalShard(in_order(base.part.tensor, base.geometry.order), base.part.layout, base.part.agreed)
        base.is_shared = True
        return base.part if value is base else chunked

    def expose(self, base: Base) -> torch.Tensor:
        """Move a base into a plain tensor, and return that. Ops still read it in shards, but gather what they write."""
        if base.is_held:
            return base.part.tensor
        layout = base.cut or base.part.layout
        with subclasses.with_default_keys(), torch.no_grad():
            if base.memory is None:
                base.memory = with_geometry(self.gather(base), base.geometry)
            elif base.writes:
                copy_into(base.memory.data, self.gather(base))
        base.part, base.storage = LocalShard(base.memory, self.whole, agreed=True), None
        base.memory_version = base.part.version
        base.cut, base.is_exposed = layout if split_dims(layout) else None, True
        return base.memory

    def join_copies(self, base: Base, reports: bool = True) -> None:
        """Expose a base, and give the plain tensors that hold copies of its views those very views."""
        held = [(each, x, each.is_written) for each in base.copies if (x := each.holder) is not None]
        base.copies = ()
        for each, holder, is_written in held:
            if base.is_shared:
                raise SpmdError(SHARED_DATA.format(assigned=each.line, line=ir.current_line()))
            if reports and not base.is_exposed:
                size = math.prod(base.geometry.shape) * base.geometry.dtype.itemsize
                self.report([Fallback("", "Tensor.data", each.line, size, "One side is written: assign a clone.")])
            with subclasses.with_default_keys(), torch.no_grad():
                view = op_calls.apply_views(self.expose(base).data, each.chain)
                holder.data = copy_into(view, holder) if is_written else view

    def _run(self, op: OpProgram, parts: list[LocalShard]) -> list[LocalShard]:
        """Execute a program, and wrap its outputs with their layouts."""
        if op.fallbacks:
            self.report([dataclasses.replace(each, source=ir.current_line()) for each in op.fallbacks], op)
        self.sends += op.communicates
        results = []
        with profiler.profiled(True):
            tensors = subclasses.call_without_grad(self.execute, op, [part.tensor for part in parts])
        for tensor, output in zip(tensors, op.outputs):
            agreed = output.agreed or (output.view_of is not None and parts[output.view_of].agreed)
            results.append(LocalShard(tensor, output.layout, agreed))
            self.remember(output.geometry.shape, output.layout)
        return results

    def apply(self, call: OpCall, operands: list[Input]) -> Any:
        """Run an op that is no view. In its result, each tensor is a new `Base`, or an `Operand` that it wrote."""
        inputs, uses = inputs_of_write(call, operands) if op_calls.may_write(call.op) else (operands, ())
        if uses:
            written = [x for x, use in zip(operands, uses) if use.is_written and not isinstance(x, torch.Tensor)]
            for x in written:
                if x.base.on_write is not None:
                    x.base.on_write()
                if x.base.copies:
                    self.join_copies(x.base)
            if any(map(is_written_whole, written)):
                return self._apply_gathered(call, operands)
        geometries = tuple([Geometry.of(x) if isinstance(x, torch.Tensor) else x.geometry for x in inputs])
        signature = Signature(call, geometries, uses, torch.get_default_dtype())
        results = None if op_calls.has_generator(call) else results_of(signature)
        if results is None or not (uses or results.new_tensors or results.leaves != (None,)):  # it has only an effect
            return self._apply_gathered(call, operands)
        is_constant = not (uses or results.new_tensors)
        return results.built(() if is_constant else self._apply_planned(signature, inputs, results.new_tensors))

    def _apply_planned(self, signature: Signature, inputs: list[Input], new_tensors: int) -> list[Base]:
        """Run an op's program, store what it writes, and return the first `new_tensors` outputs."""
        parts = list(map(self.read, inputs))
        written = [inputs[at] for at in signature.written] if signature.uses else ()
        targets: tuple[tuple[int, Layout], ...] = ()
        weights: tuple[int, ...] = ()
        for at, x in enumerate(written, new_tensors):
            if layout := self._fixed_layout(x):
                targets += ((at, layout),)
        for at, x in enumerate(inputs):
            if (type(x) is Base or type(x) is View) and x.base.is_weight and split_dims(parts[at].layout):
                weights += (at,)
        op = self.plan(Request(signature, tuple([part.layout for part in parts]), targets, weights))
        made = self._run(op, parts)
        for target, part in zip(written, made[new_tensors:]):
            if isinstance(target, Base) and target.is_held and not split_dims(part.layout):
                # The user can read these replicas at any time, so they must not drift apart.
                is_exact = all(each.agreed for each, x in zip(parts, inputs) if not isinstance(x, torch.Tensor))
                part = self.convert(target.geometry, part, self.whole, op.communicates or not is_exact)
            store(target, part)
        pairs = zip(op.outputs[:new_tensors], made)
        return [Base(output.geometry, part, self, None, 0, False, output.is_weight) for output, part in pairs]

    def _fixed_layout(self, target: Input) -> Layout | None:
        """Return the layout that a written tensor must keep because the user holds its memory, if any."""
        if isinstance(target, torch.Tensor):
            return self.whole
        return target.base.part.layout if target.base.is_held else None

    def _apply_gathered(self, call: OpCall, operands: list[Input]) -> Any:
        """Gather the operands and run torch's own op, for one that cannot be planned.

        Its shapes depend on values, or it has no shape function, takes a generator, runs only for its effect, or writes
        elements that share memory.
        """
        split = [x.geometry for x in operands if not isinstance(x, torch.Tensor) and split_dims(self.read(x).layout)]
        if split:
            size = sum(math.prod(each.shape) * each.dtype.itemsize for each in split)
            self.report([Fallback("", str(call.op).removesuffix(".default"), ir.current_line(), size, _remedy(call))])
        written = op_calls.written_positions(call)
        targets = {at: x for at in written if not isinstance(x := operands[at], torch.Tensor)}
        bases = {
            x.base: with_geometry(self.gather(x.base), x.base.geometry) for x in targets.values() if is_written_whole(x)
        }

        def gathered(at: int, x: Input) -> torch.Tensor:
            if not isinstance(x, torch.Tensor) and x.base in bases:
                return op_calls.apply_views(bases[x.base], x.chain)
            x = x if isinstance(x, torch.Tensor) else self.gather(x)
            return x.clone() if at in written else x

        tensors = [gathered(at, x) for at, x in enumerate(operands)]
        with profiler.profiled(True):
            result = call.run(tensors)

        def held(x: torch.Tensor) -> Base:
            geometry = Geometry.of(x)
            return Base(
                geometry, self.convert(geometry, LocalShard(x, self.whole), self.whole, is_random(call.op)), self
            )

        for at in written:
            if at not in targets or targets[at].base not in bases:
                self.apply(COPY, [operands[at], held(tensors[at])])
        for base, x in bases.items():
            part = held(in_order(x, base.geometry.order)).part
            store(base, self.convert(base.geometry.dense(), part, base.part.layout))
        returned = {id(tensors[at]): Operand(at) for at in written}
        return pytree.tree_map_only(
            torch.Tensor, lambda x: returned.get(id(x)) or (held(x) if x.layout == torch.strided else x), result
        )


def _remedy(call: OpCall) -> str:
    """Say how the user can avoid the gather for an op that cannot be planned."""
    if is_random(call.op):
        return "A generator's numbers cannot be drawn in shards: leave it out."
    if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(call.op.tags):
        return "The shape of its result depends on tensor values: use a mask with torch.where."
    if op_calls.may_write(call.op):
        return "If it writes a view whose elements share memory, as an expanded tensor's do, write a clone."
    return "Its results cannot be planned ahead: give it a shape function and a rule, or replace it."
