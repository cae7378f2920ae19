"""Plans a single op: traces it as a graph of its own, and runs on that the passes that plan whole graphs.

An in-place op is made functional: its program returns the new value of each base that it writes.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager import op_calls
from spmd_compiler.eager.op_calls import OpCall
from spmd_compiler.eager.values import Geometry
from spmd_compiler.errors import SpmdError
from spmd_compiler.ir.fallbacks import Fallback, find_fallbacks
from spmd_compiler.options.machines import Machine
from spmd_compiler.passes.canonicalize import canonicalize
from spmd_compiler.passes.choose_kernels import choose_swaps
from spmd_compiler.passes.insert_collectives import insert_collectives
from spmd_compiler.passes.propagate import propagate
from spmd_compiler.passes.verify import verify
from spmd_compiler.planner import pipeline
from spmd_compiler.rules.registry import REGISTRY, is_random
from spmd_compiler.rules.strategies import StrategyCache
from spmd_compiler.sharding.placements import REPLICATE, Layout, reduced_layout, replicated, split_dims
from spmd_compiler.torch_private import pytree, subclasses, tracing

MAX_PLANS = 8192
MachineOn = Callable[[torch.device], Machine]


class Use(NamedTuple):
    """Says how an operand of an in-place op is computed from an input of the op's program."""

    input: int
    chain: tuple[OpCall, ...]  # the views that lead to it from that input
    is_written: bool


class Signature(NamedTuple):
    """An op with the global shapes of its inputs: all that its results depend on, apart from layouts and values."""

    call: OpCall
    inputs: tuple[Geometry, ...]
    uses: tuple[Use, ...] = ()  # empty if the inputs are simply the operands
    default_dtype: torch.dtype | None = None

    @property
    def written(self) -> list[int]:
        """The positions of the inputs that the op writes."""
        return list(dict.fromkeys(use.input for use in self.uses if use.is_written))

    def operands(self, inputs: Any) -> list[Any]:
        """Compute the op's operands from the program's inputs."""
        return [op_calls.apply_views(inputs[use.input], use.chain) for use in self.uses] if self.uses else inputs


class Operand(NamedTuple):
    """Stands for a result that is one of the op's own operands, as that of an in-place op is."""

    position: int


class Results(NamedTuple):
    """An op's results, flattened, as shape inference predicts them."""

    leaves: tuple[Any, ...]  # a Geometry for each new tensor, an Operand, or a constant
    structure: Any
    are_lazy: bool  # whether any is a lazy conjugate or negation
    new_tensors: int
    is_flat_tuple: bool

    def built(self, tensors: Sequence[Any]) -> Any:
        """Return the op's result, with these in the place of its new tensors."""
        if len(self.leaves) == len(tensors) == 1 and self.structure.is_leaf():
            return tensors[0]
        remaining = iter(tensors)
        leaves = [next(remaining) if type(leaf) is Geometry else leaf for leaf in self.leaves]
        return tuple(leaves) if self.is_flat_tuple else pytree.tree_unflatten(leaves, self.structure)


@functools.lru_cache(maxsize=16384)
def results_of(signature: Signature) -> Results | None:
    """Infer an op's results on fake tensors. Return None if only running it can tell. Wrong operands raise."""
    with subclasses.as_at_top_level():
        mode = subclasses.static_fake_mode()
        inputs = [subclasses.strided_fake(mode, *each) for each in signature.inputs]
        with mode:
            operands = signature.operands(inputs)
            shapes = [x.shape for x in operands]
            try:
                leaves, structure = pytree.tree_flatten(signature.call.run(operands))
            except (*subclasses.NEEDS_VALUES, *subclasses.HAS_NO_SHAPE_FUNCTION):
                return None
    if shapes != [x.shape for x in operands]:
        raise SpmdError(f"{signature.call.op} at {ir.current_line()} resizes a tensor. Assign its result instead.")
    written = {id(operands[at]): Operand(at) for at, use in enumerate(signature.uses) if use.is_written}
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(x.layout != torch.strided for x in tensors):
        return None
    found = {id(x): written.get(id(x)) or Geometry.of(x, int(x.storage_offset())) for x in tensors}
    leaves = [found.get(id(leaf), leaf) for leaf in leaves]
    are_lazy, new_tensors = any(x.is_conj() or x.is_neg() for x in tensors), list(map(type, leaves)).count(Geometry)
    return Results(
        tuple(leaves), structure, are_lazy, new_tensors, structure == pytree.tree_structure((0,) * len(leaves))
    )


class Request(NamedTuple):
    """A signature with layouts: all that an op's program depends on, and so its cache key."""

    signature: Signature
    layouts: tuple[Layout, ...]  # by input
    targets: tuple[tuple[int, Layout], ...] = ()  # required layouts, by output. The rules choose the others.
    weights: tuple[int, ...] = ()  # the inputs that are sharded only to save memory, as a sharded parameter is


class Output(NamedTuple):
    """One tensor that an op's program returns."""

    geometry: Geometry
    layout: Layout
    agreed: bool  # whether its replicas come straight out of a collective, and so are bitwise equal
    view_of: int | None  # the input that it merely rearranges
    is_weight: bool  # whether it is sharded only because a weight is


@dataclass(eq=False)
class OpProgram:
    """A planned op. Its outputs are the op's new tensors, followed by the new values of the inputs that it writes."""

    request: Request
    program: ir.Program
    outputs: list[Output]
    grown: list[int]  # outputs that are replicated although they are larger than any operand
    fallbacks: list[Fallback]
    communicates: bool
    digest: int  # the same on every rank

    @functools.cached_property
    def is_meta(self) -> bool:
        return bool(self.outputs) and all(each.geometry.device.type == "meta" for each in self.outputs)

    @functools.cached_property
    def is_conversion(self) -> bool:
        """Whether it only redistributes its input."""
        return self.request.signature.call.op is torch.ops.aten.alias.default

    @functools.cached_property
    def name(self) -> str:
        op = self.request.signature.call.op
        return "a redistribution" if self.is_conversion else str(op).removesuffix(".default")


class OpPlanner:
    """Plans ops on one mesh, and memoizes their programs for as long as the user's rules stay the same."""

    def __init__(self, mesh: tuple[int, ...], eager_random: bool, machine_on: MachineOn) -> None:
        self.mesh, self.eager_random, self.machine_on = mesh, eager_random, machine_on
        self._forget()

    def _forget(self) -> None:
        self._cache = StrategyCache(self.mesh)
        self._planned = functools.lru_cache(MAX_PLANS)(self._plan_anew)
        self._rules: tuple[int, Callable[[], bool]] = len(REGISTRY.user_rules), REGISTRY.watch_user_rules()

    def _plan_anew(self, request: Request) -> OpProgram:
        op = plan_op(request, self._cache, self.eager_random, self.machine_on)
        self._rules = len(REGISTRY.user_rules), REGISTRY.watch_user_rules()
        return op

    def plan(self, request: Request) -> OpProgram:
        if REGISTRY.user_rules and not (len(REGISTRY.user_rules) == self._rules[0] and self._rules[1]()):
            self._forget()
        return self._planned(request)


def plan_op(request: Request, cache: StrategyCache, eager_random: bool, machine_on: MachineOn) -> OpProgram:
    """Trace and plan the op of `request`."""
    signature, whole = request.signature, replicated(len(cache.mesh))
    results = results_of(signature)
    assert results is not None
    expected = [leaf for leaf in results.leaves if isinstance(leaf, Geometry)]
    expected += [signature.inputs[at] for at in signature.written]
    with subclasses.as_at_top_level():
        module = _trace(request, eager_random)
        machine = machine_on(ir.device_of(map(ir.value_of, module.graph.nodes)))
        program = ir.Program(module, cache.mesh, cache, [], {}, set(), None, machine, {}, is_one_op=True)
        inputs = module.graph.find_nodes(op="placeholder")
        program.input_layouts.update(zip(inputs, map(ir.IOLayout, request.layouts)))
        program.parameters = {inputs[at] for at in request.weights}
        program.output_layouts.update(dict.fromkeys(range(len(expected)), ir.IOLayout(whole)))
        canonicalize(program, eager_random)
        stored = _place_outputs(program, request)
        insert_collectives(program)
        choose_swaps(program)
        verify(program)
    outputs = [_output(program, at, geometry, stored[at]) for at, geometry in enumerate(expected)]
    is_creation = signature.call.op.__name__.startswith("new_")
    largest = 0 if is_creation else max((math.prod(each.shape) for each in signature.inputs), default=0)
    grown = [at for at, each in enumerate(outputs) if each.layout == whole and math.prod(each.geometry.shape) > largest]
    communicates = any(step.communicates for step in map(ir.step_of, module.graph.nodes) if step)
    communicates |= any(map(ir.sends_itself, module.graph.nodes))
    types = [(each.shape, each.order, each.dtype) for each in signature.inputs]
    described = _without_devices(signature.call), types, signature.uses, *request[1:]
    digest = zlib.crc32(repr(described).encode())
    return OpProgram(request, program, outputs, grown, find_fallbacks(program), communicates, digest)


def _without_devices(call: OpCall) -> object:
    """Describe a call in a way that is equal on all ranks, though each has a GPU of its own."""
    return str(call.op), pytree.tree_map_only(torch.device, lambda device: device.type, (call.args, call.kwargs))


def outputs_of(signature: Signature, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Compute the outputs of the op's program from global tensors, in one process. In-place ops write `inputs`."""
    results, leaves = results_of(signature), pytree.tree_leaves(signature.call.run(signature.operands(inputs)))
    assert results is not None
    made = [x for x, leaf in zip(leaves, results.leaves) if isinstance(leaf, Geometry)]
    made = [x.resolve_conj().resolve_neg() for x in made] if results.are_lazy else made
    return [*made, *(inputs[at] for at in signature.written)]


def _trace(request: Request, eager_random: bool) -> fx.GraphModule:
    """Trace the op into a functional graph, decomposed into ops that have sharding rules."""
    signature, mode = request.signature, subclasses.static_fake_mode()

    def compute(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return outputs_of(signature, inputs)

    # With nothing sharded, ATen's own kernel is faster than the op's decomposition.
    op = signature.call.op
    keeps_op = not (any(map(split_dims, request.layouts)) or request.targets or is_random(op) or signature.uses)
    # Our forward of a norm keeps float32 statistics, which ATen's backward may not take.
    keeps_op &= not ("norm_backward" in op.__name__ and len({each.dtype for each in signature.inputs}) > 1)
    if op is torch.ops.aten.native_batch_norm_backward.default:
        # Its shape function promises the input's gradient even where that is not wanted, and its kernel gives none.
        *_, wanted = signature.call.arguments(signature.inputs)[0]
        keeps_op &= wanted[0]
    table = {} if keeps_op else REGISTRY.decompositions(eager_random)
    fakes = [subclasses.strided_fake(mode, *each) for each in signature.inputs]
    results = results_of(signature)
    is_simple = results and not (results.are_lazy or op_calls.may_write(op) or op in REGISTRY.composites)
    if is_simple and (module := tracing.trace_op(op, signature.call.arguments, fakes, mode, table)):
        return module
    with pipeline.tracing():
        function = subclasses.functionalized(compute) if op_calls.may_write(op) else compute
        return tracing.trace(lambda *inputs: function(*inputs), fakes, mode, table)


def _place_outputs(program: ir.Program, request: Request) -> list[bool]:
    """Choose the layouts of the outputs. Return for each whether it is sharded only because a weight is.

    An output keeps the layout that its op gives it. If that is replicated, it is sharded like an input of its shape.
    """
    stored = propagate(program)
    made = [reduced_layout(ir.reduced_layout_of(node)) for node in program.outputs]
    inputs = zip(request.signature.inputs, request.layouts)
    by_shape = {geometry.shape: layout for geometry, layout in inputs if split_dims(layout)}
    wanted = [
        layout if split_dims(layout) else by_shape.get(ir.type_of(node).shape, layout)
        for node, layout in zip(program.outputs, made)
    ]
    of_weights = {(request.signature.inputs[at].shape, request.layouts[at]) for at in request.weights}
    are_weights = [
        node in stored or (own != layout and (ir.type_of(node).shape, layout) in of_weights)
        for node, own, layout in zip(program.outputs, made, wanted)
    ]
    targets = dict(enumerate(wanted)) | dict(request.targets)
    program.output_layouts.update({at: ir.IOLayout(layout) for at, layout in targets.items()})
    if list(targets.values()) != made:
        propagate(program)
    return are_weights


def _output(program: ir.Program, position: int, expected: Geometry, is_weight: bool) -> Output:
    """Describe an output of the planned program."""
    node, layout = program.outputs[position], program.output_layout(position)
    traced = Geometry.of(ir.value_of(node))
    geometry = expected if (expected.shape, expected.dtype) == (traced.shape, traced.dtype) else traced
    copied = {axis for axis, ranks in enumerate(program.mesh) if ranks > 1 and layout[axis] == REPLICATE}
    # Walk back through views and redistributions. A collective along an axis makes the replicas on that axis equal.
    while (step := ir.step_of(node)) or getattr(node.target, "is_view", False):
        if step and step.communicates:
            copied.discard(step.axis)
        node = node.all_input_nodes[0]
    source = program.graph.find_nodes(op="placeholder").index(node) if node.op == "placeholder" else None
    return Output(geometry, layout, not copied, source, is_weight)
