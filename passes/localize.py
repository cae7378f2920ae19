"""Trace one rank's program: local shapes, this rank's offsets, and tensor code around each collective.

    before:  h = halo_exchange(x)       Halo(3)          after:  got = all_to_all(pack(x[..., -3:]), ...)
             y = convolution(h, w, padding=[3, 3])               h = cat([zeros, x, unpack(got)], 3)
                                                                 y = convolution(h, w, padding=[3, 0])

Each phase's collectives form a chain that ends in one of its outputs. Later passes run on each rank alone, and
the chain keeps them from dropping, moving or repeating a collective that the other ranks wait for.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.errors import PlanError
from spmd_compiler.local import complex_scatters, running_totals, storage_types, terms
from spmd_compiler.local.memory_order import dim_order, has_strides_of, in_order
from spmd_compiler.local.site import Site, Tile, identity_of
from spmd_compiler.passes.localize_buckets import reduce_bucket
from spmd_compiler.passes.localize_messages import Adapter, Messages
from spmd_compiler.passes.localize_tours import Share, Touring
from spmd_compiler.passes.snapshot_inputs import snapshot_inputs
from spmd_compiler.rules.factors import Lines
from spmd_compiler.rules.registry import REGISTRY, is_random
from spmd_compiler.sharding.placements import Layout, Partial, holds_terms, local_shape
from spmd_compiler.torch_private import node_meta, patches, pytree, schemas, tracing
from spmd_compiler.torch_private.schemas import Decompositions, Op
from spmd_compiler.transport import collectives
from spmd_compiler.transport.rings import on_whole_lines
from spmd_compiler.transport.transfers import in_sendable_type
from spmd_compiler.transport.wiring import Wiring

_VIEWS_BY_SHAPE = (
    torch.ops.aten.view.default,
    torch.ops.aten._unsafe_view.default,
    torch.ops.aten._reshape_alias.default,
)


def localize(
    program: ir.Program,
    coordinate: tuple[int, ...],
    wiring: Wiring,
    decompositions: Decompositions | None = None,
) -> fx.GraphModule:
    mode = tracing.fake_mode_of(program.graph)
    with mode:
        placeholders = program.graph.find_nodes(op="placeholder")
        inputs = [_static(_arriving(program, node, coordinate)) for node in placeholders]
    table = {**(decompositions or {}), **{op: _run_whole(op) for op in REGISTRY.local if op.namespace == "spmd"}}
    # An op that was left whole would meet torch's Python definition here, which may pick other pixels than ATen.
    with patches.redefining({op: None for op, definition in REGISTRY.composites.items() if not definition}):
        module = tracing.trace(lambda *args: _Rank(program, coordinate, wiring).run(args), inputs, mode, table)
    own = dict(zip(placeholders, module.graph.find_nodes(op="placeholder")))
    for old, new in own.items():
        ir.note(new, ir.info(old).origin)
    module.graph.eliminate_dead_code()
    if program.tangents:
        snapshot_inputs(module.graph, [own[x] for x in program.written_afterwards])
    return module


def _arriving(program: ir.Program, placeholder: fx.Node, coordinate: tuple[int, ...]) -> Any:
    value, edge = ir.value_of(placeholder), program.arrivals.get(placeholder)
    if edge is None:
        return value
    if edge.local_value is not None:
        return edge.local_value
    shape = local_shape(ir.type_of(value).shape, edge.layout, coordinate)
    return torch.empty_permuted(shape, dim_order(value), dtype=value.dtype, device=value.device)


def _static(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides, offset = ir.type_of(value).shape, tuple(map(int, value.stride())), int(value.storage_offset())
    if not offset:
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    storage = torch.empty(int(value.untyped_storage().size()) // value.itemsize, dtype=value.dtype, device=value.device)
    return storage.as_strided(shape, strides, offset)


def _run_whole(op: Op) -> Callable[..., Any]:
    """For our own ops in the branches of control flow, which are retraced but not partitioned."""

    def tile(value: Any) -> Tile | None:
        return Tile(tuple(value.shape), value.dtype, value.device, (), ()) if isinstance(value, torch.Tensor) else None

    def run(*args: Any, **kwargs: Any) -> Any:
        with tracing.untraced():
            results = pytree.tree_leaves(op(*args, **kwargs))
        bound = schemas.bind(op, args, kwargs)
        return REGISTRY.local[op](Site(op, bound, {k: tile(v) for k, v in bound.items()}, list(map(tile, results))))

    return run


class _Rank:
    def __init__(self, program: ir.Program, coordinate: tuple[int, ...], wiring: Wiring) -> None:
        self.program, self.coordinate, self.wiring = program, coordinate, wiring
        self.values: dict[fx.Node, Any] = {}
        self.chain_ends: dict[bool, torch.Tensor] = {}  # by whether in the backward
        self.written: dict[int, int] = {}  # storages of updated inputs: this rank's, and that in one process
        self.messages = Messages(
            program,
            coordinate,
            self.values,
            lambda node, axis: self._collective(node, wiring.groups[axis,]),
            self._evaluate,
        )

    def run(self, inputs: tuple[Any, ...]) -> list[Any]:
        graph, traced = self.program.graph, tracing.graph_being_traced()
        self.values.update(zip(graph.find_nodes(op="placeholder"), inputs))
        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        self.written = dict(self._storages(x) for each in writes if (x := each.all_input_nodes[0]).op == "placeholder")
        postponed: dict[fx.Node, None] = {}  # messages whose carrier is still to come, and what depends on them
        for node in [node for node in graph.nodes if node.op not in ("placeholder", "output")]:
            if self.messages.passengers.get(node) or _overlaps(node):
                with _tracing_for(node):
                    self.messages.start(node)
                for each in [*postponed, *[node] * (not _overlaps(node))]:
                    self._visit(each)
                postponed.clear()
            elif self.messages.is_early(node) or any(each in postponed for each in node.all_input_nodes):
                postponed[node] = None
            else:
                self._visit(node)
        return self._outputs(traced)

    def _visit(self, node: fx.Node) -> None:
        halo, value = next((x for x in node.all_input_nodes if _overlaps(x) and x not in self.values), None), None
        if halo:  # it is on its way
            with _tracing_for(node):
                value = self._convolve_while_waiting(halo, node)
            self._visit(halo)
        with _tracing_for(node):
            self.values[node] = value = self._evaluate(node) if value is None else value
            if self.written and ir.is_tensor(node) and isinstance(value, torch.Tensor):
                here, in_one_process = self._storages(node)
                if self.written.get(here, in_one_process) != in_one_process:
                    self.values[node] = value.clone()  # a copy that is a view here would follow the write

    def _convolve_while_waiting(self, halo: fx.Node, node: fx.Node) -> torch.Tensor | None:
        def convolve(x: torch.Tensor, bias: torch.Tensor | None, adapt: Adapter) -> torch.Tensor:
            _, weight, _, *geometry = ir.map_arguments(node, self.values.get)[0]
            return self._run_op(node, (x, weight, bias, *geometry), {}, adapt)

        return None if self._share(node).is_idle else self.messages.convolve_while_waiting(halo, node, convolve)

    def _share(self, node: fx.Node) -> Share:
        return Share(self.coordinate, ir.choice_of(node).layouts, ir.choice_of(node).work)

    def _storages(self, node: fx.Node) -> tuple[int, int]:
        """That of its value on this rank, and that in one process."""
        return tracing.storage_id(self.values[node]), tracing.storage_id(ir.value_of(node))

    def _evaluate(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self.program.module)
        args, kwargs = ir.map_arguments(node, self.values.__getitem__)
        if node.target is operator.getitem:
            return args[0](args[1]) if callable(args[0]) else args[0][args[1]]
        if node.target is ir.reduce_bucket:
            collective, narrow = functools.partial(self._collective, node), self.program.narrow_sum_type(node)
            return reduce_bucket(args[0], ir.value_of(node), self.program.mesh, self.wiring, collective, narrow)
        if step := ir.step_of(node):
            result, tile = self.messages.finish(node), self._tile(ir.value_of(node), step.target)
            self._check(node, [result], [tile])
            return _in_type_of(tile, result)
        return self._run_sending(node) if ir.sends_itself(node) else self._run_op(node, args, kwargs)

    def _run_sending(self, node: fx.Node) -> Any:
        choice, values, own = ir.choice_of(node), ir.result_values(node), self._share(node)
        made = [value for value in values if isinstance(value, torch.Tensor)]
        tiles = list(map(self._tile, made, choice.layouts[choice.operands :]))

        def compute(share: Share | None, operands: list[torch.Tensor]) -> list[torch.Tensor]:
            given = iter(operands)
            args, kwargs = ir.map_arguments(node, lambda x: next(given) if ir.is_tensor(x) else self.values[x])
            result = self._run_op(node, args, kwargs, share=share) if share else node.target(*args, **kwargs)  # type: ignore[operator]
            return [result] if ir.is_tensor(node) else [x for x, value in zip(result, values) if value is not None]

        def collective(axis: int) -> Callable[..., torch.Tensor]:
            return self._collective(node, self.wiring.groups[axis,])

        operands, (axis, how) = [self.values[x] for x in ir.operands_of(node)], choice.sends[0]
        if isinstance(how, Lines):
            shards: list[Any] = [layout[axis] for layout in choice.layouts]
            dtypes, rank = [x.dtype for x in made], self.coordinate[axis]
            results = on_whole_lines(lambda x: compute(None, [x]), operands[0], shards, dtypes, collective(axis), rank)
        else:
            merge = REGISTRY.merges.get(node.target, running_totals.add)
            touring = Touring(ir.decision_of(node).query.ports, compute, merge, collective)
            results = touring.run(own, operands, choice.sends)  # type: ignore[arg-type]
        self._check(node, results, tiles)
        typed = map(_in_type_of, tiles, results)
        return next(typed) if ir.is_tensor(node) else [None if value is None else next(typed) for value in values]

    def _tile(self, value: Any, layout: Layout, coordinate: tuple[int, ...] = ()) -> Tile:
        dtype = terms.widened(value.dtype) if holds_terms(layout) else value.dtype
        return Tile(ir.type_of(value).shape, dtype, value.device, layout, coordinate or self.coordinate)

    def _run_op(
        self, node: fx.Node, args: Any, kwargs: Any, part: Adapter | None = None, share: Share | None = None
    ) -> Any:
        """With `part`, it computes only some rows, by the kernel that `part` makes of the op's."""
        choice, op, values = ir.choice_of(node), node.target, ir.result_values(node)
        share, kernel = share or self._share(node), _kernel_of(node)

        def tile_of(value: Any, layouts: Iterator[Layout]) -> Tile | None:
            return self._tile(value, next(layouts), share.coordinate) if isinstance(value, torch.Tensor) else None

        layouts = iter(share.layouts[choice.operands :])
        results = [tile_of(value, layouts) for value in values]
        if share.is_idle:
            nothing = [tile and _nothing(tile) for tile in results]
            return nothing[0] if ir.is_tensor(node) else nothing
        widened = [value for value, tile in zip(values, results) if tile and tile.dtype != value.dtype]
        if isinstance(op, Op):
            # A GPU's fused attention and a user's op may have no float32 kernel.
            if widened and (op.namespace == "aten" or (op.namespace == "spmd" and widened[0].is_cpu)):
                kernel = terms.in_float32(op, kernel)
            elif storage_types.lacks_kernel(op, args, kwargs):
                kernel = storage_types.in_wider_type(op, values[0].dtype)
            elif storage_types.adds_booleans(op, args):
                kernel = storage_types.counting(op)
            elif op in complex_scatters.ON_PAIRS and values[0].is_complex():
                kernel = complex_scatters.ON_PAIRS[op]
        if part:
            kernel = part(kernel or op)
        if _is_never_split(node) or is_random(op) or not REGISTRY.rule_for(op):
            args, kwargs = ir.map_arguments(node, self._as_in_one_process)
        if op in REGISTRY.local and (share.spans or op.namespace == "spmd" or op is torch.ops.prims.iota.default):
            layouts = iter(share.layouts)
            tiles = schemas.bind(op, *ir.map_arguments(node, lambda x: tile_of(ir.value_of(x), layouts)))
            site = Site(op, schemas.bind(op, args, kwargs), tiles, results, kernel, ir.info(node).knowledge.reaches)
            result = REGISTRY.local[op](site)
        elif op in _VIEWS_BY_SHAPE:
            result = args[0].reshape(args[1])  # a gathered operand may have other strides
        else:
            result = (kernel or op)(*args, **kwargs)  # type: ignore[operator]
        if not part:
            self._check(node, list(result) if isinstance(result, list | tuple) else [result], results)
        if widened or op in REGISTRY.local:  # a Python number in a rank's own form may have promoted the type
            return _in_type_of(results[0], result) if ir.is_tensor(node) else list(map(_in_type_of, results, result))
        return result

    def _check(self, node: fx.Node, results: list[Any], tiles: list[Any]) -> None:
        for result, tile in zip(results, tiles):
            if tile and result is not None and tuple(result.shape) != tile.shape:
                raise PlanError(
                    f"{ir.op_name(node)} at {ir.source_line(node)} gives shape {tuple(result.shape)} on the "
                    f"rank at {self.coordinate}, where its rule promises {tile.shape}."
                )

    def _as_in_one_process(self, node: fx.Node) -> Any:
        """A whole value, in the memory order that it has in the single-device program."""
        value = self.values[node]
        if not ir.is_tensor(node) or _is_never_split(node):
            return value
        wanted = ir.value_of(node)
        if has_strides_of(value, wanted) and (
            ir.is_backward(node) or value.storage_offset() == wanted.storage_offset()
        ):
            return value
        return in_order(value, dim_order(wanted))

    def _collective(self, node: fx.Node, group: str) -> Callable[..., torch.Tensor]:
        backward = ir.is_backward(node)

        def run(op: Callable[..., torch.Tensor], x: torch.Tensor, *args: Any) -> torch.Tensor:
            if (narrow := self.program.narrow_sum_type(node)) and x.dtype != narrow:
                return run(op, x.to(narrow), *args).to(x.dtype)
            if self.wiring.staging and x.device.type != self.wiring.staging.type:
                return run(op, x.contiguous().to(self.wiring.staging), *args).to(x.device)
            # Reading a tangent is what holds a collective in the backward.
            start = [self.values[tangent] for tangent in self.program.tangents[:1] if backward]
            after = [self.chain_ends[backward]] if backward in self.chain_ends else start
            self.chain_ends[backward] = op(x.contiguous(), *args, group, after)
            return self.chain_ends[backward]

        return functools.partial(in_sendable_type, run)

    def _outputs(self, traced: fx.Graph) -> list[Any]:
        outputs, inputs = [], filter(ir.is_tensor, self.program.graph.find_nodes(op="placeholder"))
        owners = dict(map(self._storages, inputs))
        for position, node in enumerate(self.program.outputs):
            backward, last = position in self.program.gradients, next(iter(reversed(traced.nodes)), None)
            if self.program.is_one_op:
                value = self.values[node]
            elif position in self.program.departures:
                # Autograd takes it for a tensor of its own, so it must be no view of an input or another output.
                like = self.program.departures[position].local_value
                value = in_order(self.values[node], dim_order(ir.value_of(node) if like is None else like))
            else:
                value = self._as_in_one_process(node) if isinstance(node, fx.Node) else node
            if isinstance(value, torch.Tensor) and not (backward or self.program.is_one_op):
                # A rank's part of a copy can be a view. Whoever wrote the one later would change the other.
                shared = tracing.storage_id(ir.value_of(node))
                if owners.setdefault(tracing.storage_id(value), shared) != shared:
                    value = in_order(value, dim_order(value))
            if isinstance(value, torch.Tensor) and backward in self.chain_ends:
                value = collectives.keep(value, [self.chain_ends.pop(backward)])
            outputs.append(value)
            for new in _traced_after(traced, last):
                ir.note(new, ir.Origin(backward))
                node_meta.tag_phase(new, backward)
        # A graph that only updates its inputs ends its chain in the last update.
        for backward, end in self.chain_ends.items():
            _tie_to_last_write(traced, tracing.node_of(end), backward)
        return outputs


def _tie_to_last_write(graph: fx.Graph, end: fx.Node, backward: bool) -> None:
    writes = [node for node in graph.nodes if node.target is torch.ops.aten.copy_.default]
    for write in [node for node in writes if ir.is_backward(node) == backward][-1:]:
        source = write.all_input_nodes[-1]
        with graph.inserting_before(write):
            kept = graph.call_function(collectives.keep, (source, [end]))
        node_meta.copy_meta(kept, source)
        write.update_arg(1, kept)


def _in_type_of(tile: Tile | None, x: Any) -> Any:
    return x.to(tile.dtype) if tile and x is not None else x


def _nothing(tile: Tile) -> torch.Tensor:
    """What a rank with no share of an op's work contributes."""
    op = next((placement.op for placement in tile.layout if isinstance(placement, Partial)), "sum")
    return torch.full(tile.shape, identity_of(op, tile.dtype), dtype=tile.dtype, device=tile.device)


def _is_never_split(node: fx.Node) -> bool:
    return ir.info(node).limits.whole or ir.info(node).limits.opaque


def _kernel_of(node: fx.Node) -> Callable[..., Any] | None:
    if not (kernel := ir.info(node).kernel):
        return None
    return functools.partial(kernel.function, activated=kernel.activated) if kernel.activated else kernel.function


def _overlaps(node: fx.Node) -> bool:
    message = ir.info(node).communication
    return bool(message and message.overlaps)


@contextlib.contextmanager
def _tracing_for(source: fx.Node) -> Iterator[None]:
    graph = tracing.graph_being_traced()
    last = next(iter(reversed(graph.nodes)), None)
    yield
    for new in _traced_after(graph, last):
        _describe(new, source)


def _traced_after(graph: fx.Graph, last: fx.Node | None) -> Iterator[fx.Node]:
    return itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))


def _describe(new: fx.Node, source: fx.Node) -> None:
    """Tell Inductor's partitioner in which phase a node of the rank belongs, and whether to keep its result."""
    info = ir.info(source)
    # A kernel's backward rearranges an operand just as its forward did, so the forward need not keep the copy.
    is_copy = new.target is torch.ops.aten.clone.default or getattr(new.target, "is_view", False)
    if info.recomputed or (is_copy and info.kernel and not info.origin.backward):
        node_meta.tag_recomputed(new)
    node_meta.tag_phase(new, info.origin.backward)
    ir.inherit(new, source)
    # The partitioner rates a residual sum as high as its two terms, and might keep those instead.
    is_sum = new.target is source.target is torch.ops.aten.add.Tensor and not (info.recomputed or info.origin.backward)
    maker = source.all_input_nodes[0] if source.target is operator.getitem else source
    if is_sum or new.target in collectives.COLLECTIVES or ir.sends_itself(maker):
        node_meta.tag_saved(new)
