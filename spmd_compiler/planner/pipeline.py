"""The order of the passes. Up to `verify` they give the same result on every rank."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import fx

from spmd_compiler import ir, rules
from spmd_compiler.cost.memory import peak_bytes
from spmd_compiler.options.parse import Options
from spmd_compiler.passes.assign_memory_formats import assign_memory_formats
from spmd_compiler.passes.bucket_gradients import bucket_gradients
from spmd_compiler.passes.bucket_weights import bucket_weights
from spmd_compiler.passes.canonicalize import canonicalize
from spmd_compiler.passes.choose_kernels import choose_kernels, choose_swaps
from spmd_compiler.passes.find_reaches import find_reaches
from spmd_compiler.passes.fold_padding import fold_padding
from spmd_compiler.passes.insert_collectives import insert_collectives
from spmd_compiler.passes.merge_rounds import merge_rounds
from spmd_compiler.passes.propagate import propagate
from spmd_compiler.passes.rematerialize import rematerialize
from spmd_compiler.passes.schedule import prefetch_weights
from spmd_compiler.passes.separate_biases import separate_biases
from spmd_compiler.passes.shard_weights import shard_weights
from spmd_compiler.passes.split_interior import split_interior
from spmd_compiler.passes.store_broadcasts import store_broadcasts
from spmd_compiler.passes.store_in_halos import store_in_halos
from spmd_compiler.passes.store_stencil_operands import store_stencil_operands
from spmd_compiler.passes.stream_weights import mark_weight_messages, stream_weights
from spmd_compiler.passes.verify import verify
from spmd_compiler.passes.widen_halos import widen_halos
from spmd_compiler.planner.inputs import InputRoles, has_dimensions
from spmd_compiler.planner.pass_runner import run_passes, timed
from spmd_compiler.planner.pins import find_pins, pinned_dims
from spmd_compiler.planner.search import Search, Split
from spmd_compiler.rules.registry import is_random
from spmd_compiler.rules.strategies import StrategyCache
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_layout
from spmd_compiler.sharding.index_ranges import IndexRanges
from spmd_compiler.sharding.placements import Layout, reduced_layout
from spmd_compiler.torch_private import autograd, patches
from spmd_compiler.torch_private.schemas import Decompositions

PASSES = (
    "canonicalize",
    "fold_padding",
    "find_reaches",
    "shard_weights",
    "propagate",
    "widen_halos",
    "insert_collectives",
    "mark_weight_messages",
    "bucket_gradients",
    "choose_kernels",
    "assign_memory_formats",
    "separate_biases",
    "store_broadcasts",
    "store_stencil_operands",
    "merge_rounds",
    "split_interior",
    "store_in_halos",
    "rematerialize",
    "stream_weights",
    "prefetch_weights",
    "bucket_weights",
    "verify",
)
_UP_TO_BUCKETS = PASSES[: PASSES.index("bucket_gradients") + 1]  # enough to know what a split sends
PROBED_RANKS, CLEARLY_LESS = 4, 0.75  # in the comparison of two starts


def tracing() -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Return the context in which AOTAutograd must trace. Call what it yields once the joint graph exists."""
    return patches.redefining(rules.REGISTRY.composites)


def decompositions(options: Options) -> Decompositions:
    return rules.REGISTRY.decompositions(options.eager_random)


class Planner:
    """Makes programs from one joint graph, for any mesh and split, and leaves that graph unchanged."""

    def __init__(
        self, joint: fx.GraphModule, roles: InputRoles, options: Options, *, memoize: bool = True, aliases: bool = True
    ) -> None:
        """Without `aliases`, outputs are planned as copies, whatever memory they share in the graph."""
        self.aliases = aliases
        self._index_ranges: dict[str, IndexRanges] = {}
        self.joint, self.roles, self.options, self.memoize = joint, roles, options, memoize
        self.machine = options.machine_on(ir.device_of(map(ir.value_of, joint.graph.nodes)))
        self._search_from = functools.cache(self._new_search)

    def _main_input(self, joint: fx.GraphModule, from_weight: bool) -> fx.Node | None:
        position = self.roles.trainable_input if from_weight else self.roles.main
        placeholders = joint.graph.find_nodes(op="placeholder") if position is not None else ()
        return next((node for node in placeholders if autograd.input_index(node) == position), None)

    def _shape_of(self, from_weight: bool) -> tuple[int, ...]:
        main = self._main_input(self.joint, from_weight)
        return ir.type_of(main).shape if main else ()

    def _new_search(self, from_weight: bool) -> Search | None:
        if self.options.shard is not None or 0 in (shape := self._shape_of(from_weight)):
            return None
        return Search(lambda split: self._candidate(replace(split, from_weight=from_weight)), shape, self.machine)

    @functools.cached_property
    def _starts_from_weight(self) -> bool:
        """Whether to start from a trainable input: if there is no other, or if it is as large and saves more memory."""
        if self.roles.trainable_input is None or self.roles.main is None:
            return self.roles.trainable_input is not None
        data, weight = map(self._search_from, (False, True))
        if not (data and weight and weight.dims) or math.prod(self._shape_of(True)) < math.prod(self._shape_of(False)):
            return False

        def peak(search: Search, from_weight: bool) -> int:
            splits = [Split((PROBED_RANKS,), (dim,), (), True, from_weight) for dim in search.dims[:2] or [NO_DIM]]
            return min(peak_bytes(self._run(split, _UP_TO_BUCKETS)) for split in splits)

        return peak(weight, True) < CLEARLY_LESS * peak(data, False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the input from which the split starts."""
        return self._shape_of(self._starts_from_weight)

    @property
    def search(self) -> Search | None:
        return self._search_from(self._starts_from_weight)

    def choose_mesh(self, ranks: int) -> tuple[int, ...]:
        """Return the mesh that the options give, or else the best one of `ranks`."""
        shape = self.options.mesh_shape(ranks)
        if not (self.search and self.options.leaves_mesh_open):
            return shape
        with timed(f"Choosing a mesh of {shape[0]} ranks"):
            return self.search.best_mesh(shape[0], next(map(len, find_pins(self.joint.graph).values()), None))

    def choose_split(self, mesh: tuple[int, ...]) -> Split:
        """Return the split that the option `shard` gives, or else the best one on `mesh`."""
        if self.search:
            return replace(self.search.best_split(mesh), from_weight=self._starts_from_weight)
        shard = self.options.shard
        if shard is None or 0 in self.shape or not has_dimensions(self.shape, shard):
            return Split(mesh)
        return Split(mesh, tuple(dim % len(self.shape) for dim in shard), from_weight=self._starts_from_weight)

    def partition(self, mesh: tuple[int, ...]) -> ir.Program:
        """Make the program for the best split on `mesh`, with layouts and explicit collectives."""
        with timed(f"Choosing a split for the mesh {mesh}"):
            split = self.choose_split(mesh)
        return self.run(split)

    def run(self, split: Split, until: str = PASSES[-1], answers: Mapping[str, bool] | None = None) -> ir.Program:
        """Make the program for a split, with the passes up to and including `until`, and any given `answers`."""
        with timed(f"Planning a graph of {len(self.joint.graph.nodes)} nodes for the mesh {split.mesh}"):
            return self._run(split, PASSES[: PASSES.index(until) + 1], True, answers)

    def _candidate(self, split: Split) -> ir.Program:
        """Make enough of a program for the search to put a price on it."""
        if split.is_probe:
            return self._run(split, _UP_TO_BUCKETS)
        if not self.machine.memory:
            return self._run(split, (*_UP_TO_BUCKETS, "merge_rounds", "split_interior"))
        program = self._run(split, PASSES[: PASSES.index("rematerialize")])
        rematerialize(program)  # without the budget, which would refuse the candidate instead of pricing it
        return program

    def _run(
        self, split: Split, names: Sequence[str], is_chosen: bool = False, answers: Mapping[str, bool] | None = None
    ) -> ir.Program:
        options = self.options
        # Wider halos take memory, and gain too little to decide between splits.
        halo_depth = None if is_chosen and not options.memory_budget else 1
        passes: dict[str, Callable[[ir.Program], object]] = {
            "canonicalize": functools.partial(self._canonicalize_and_pin, split=split),
            "fold_padding": fold_padding,
            "find_reaches": functools.partial(find_reaches, found=self._index_ranges),
            "shard_weights": shard_weights if options.sharded_weights and not split.is_probe else lambda _: None,
            "propagate": functools.partial(propagate, sharded_io=options.sharded_io),
            "widen_halos": functools.partial(widen_halos, depth=options.halo_depth or halo_depth),
            "insert_collectives": insert_collectives,
            "mark_weight_messages": mark_weight_messages,
            "bucket_gradients": bucket_gradients,
            "choose_kernels": choose_kernels if options.kernels else choose_swaps,
            "assign_memory_formats": assign_memory_formats,
            "separate_biases": separate_biases,
            "store_broadcasts": store_broadcasts,
            "store_stencil_operands": store_stencil_operands,
            "merge_rounds": merge_rounds,
            "split_interior": split_interior,
            "store_in_halos": store_in_halos,
            "rematerialize": lambda program: rematerialize(program, options.memory_budget, options.shares_budget),
            "stream_weights": stream_weights,
            "prefetch_weights": prefetch_weights,
            "bucket_weights": bucket_weights,
            "verify": verify,
        }
        program = self._new_program(split)
        program.answers.update(answers or {})
        run_passes({name: passes[name] for name in names}, program, logged=is_chosen)
        return program

    def _new_program(self, split: Split) -> ir.Program:
        joint = autograd.copy_module(self.joint)
        placeholders = joint.graph.find_nodes(op="placeholder")
        program = ir.Program(
            joint,
            split.mesh,
            StrategyCache(split.mesh, enabled=self.memoize),
            tangents=[node for node in placeholders if autograd.is_tangent(node)],
            gradients=autograd.differentiated_inputs(joint.graph),
            weights={node for node in placeholders if autograd.input_index(node) in self.roles.weights},
            main=self._main_input(joint, split.from_weight),
            parameters={node for node in placeholders if autograd.input_index(node) in self.roles.parameters},
            machine=self.machine,
            gradient_dtype=self.options.gradient_dtype,
            input_names={node.name: self.roles.names.get(autograd.input_index(node), "") for node in placeholders},
        )
        for node in placeholders:
            index = self.roles.constant_indices.get(autograd.input_index(node))  # type: ignore[arg-type]
            if index and (x := index.tensor()) is not None:
                program.constant_indices[node] = x
        program.written_afterwards = autograd.inputs_written_afterwards(joint.graph)
        program.written_afterwards += [x for x in placeholders if autograd.input_index(x) in self.roles.written]
        return program

    def _canonicalize_and_pin(self, program: ir.Program, split: Split) -> None:
        canonicalize(program, self.options.eager_random, self.aliases)
        if split.is_probe:  # these are layouts on the real mesh
            program.input_layouts.clear()
            program.output_layouts.clear()
        names = {node.name: node for node in program.graph.nodes}
        for node in names.values():
            # A move names its node, so it cannot be one that later passes add: their names may change.
            ir.note(node, replace(ir.info(node).limits, movable=node.op == "call_function"))
        if program.main and split.dims:
            program.pins[program.main] = chunk_layout(ir.type_of(program.main).shape, split.dims, split.mesh)
        theirs = {} if split.is_probe else pinned_dims(program)
        for node, dims in ({names[name]: dims for name, dims in split.moves if name in names} | theirs).items():
            program.pins[node] = chunk_layout(ir.type_of(node).shape, dims, split.mesh)
            ir.note(node, replace(ir.info(node).limits, movable=node not in theirs))


def output_layouts(program: ir.Program) -> dict[int, Layout]:
    """Return the layouts in which `propagate` has left the tensor outputs, by their place among Dynamo's."""
    outputs = zip(autograd.output_numbers(program.graph), program.outputs)
    values = {number: node for number, node in outputs if number is not None and ir.is_tensor(node)}
    return {number: reduced_layout(ir.reduced_layout_of(x)) for number, x in values.items()}


def random_nodes(program: ir.Program) -> set[str]:
    """Name the random ops that only `fallback_random` keeps from being sharded."""
    sharded = {op for op in rules.REGISTRY.decompositions() if is_random(op)}
    return {node.name for node in program.graph.nodes if node.target in sharded}
