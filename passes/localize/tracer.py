"""Walk the program for one rank, and tag what is traced for Inductor's partitioner."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.local.memory_order import dim_order, in_order
from spmd_compiler.passes.localize import buckets, interior, labels, messages
from spmd_compiler.passes.localize.ops import as_in_one_process, run_op, run_sending_op
from spmd_compiler.passes.localize.rank import Rank
from spmd_compiler.torch_private import node_meta, tracing
from spmd_compiler.transport import collectives
from spmd_compiler.transport.comm_config import CommConfig

aten = torch.ops.aten
TRANSLATIONS: dict[object, Callable[..., Any]] = {
    ir.halo_exchange: messages.change_placement,
    ir.redistribute: messages.change_placement,
    ir.start: messages.start,
    ir.wait: messages.wait,
    ir.map_slices: messages.map_slices,
    ir.reshape_slices: messages.reshape_slices,
    ir.kept_rows: messages.kept_rows,
    ir.sent_rows: messages.sent_rows,
    ir.add_slices: messages.add_slices,
    ir.reduce_bucket: buckets.BucketSum,
    ir.convolve_interior: interior.convolve_interior,
}


class RankTracer:
    def __init__(self, program: ir.Program, coordinate: tuple[int, ...], comm_config: CommConfig) -> None:
        self.program, self.rank = program, Rank(program, coordinate, comm_config)
        self.values = self.rank.values

    def run(self, inputs: tuple[Any, ...]) -> list[Any]:
        graph = self.program.graph
        self.values.update(zip(graph.find_nodes(op="placeholder"), inputs))
        targets = [
            write.all_input_nodes[0] for write in graph.find_nodes(op="call_function", target=aten.copy_.default)
        ]
        written = dict(self._storages(x) for x in targets if x.op == "placeholder")
        for node in [node for node in graph.nodes if node.op not in ("placeholder", "output")]:
            with new_nodes() as traced:
                self.values[node] = value = self._translate(node)
                if written and ir.is_tensor(node) and isinstance(value, torch.Tensor):
                    here, in_one_process = self._storages(node)
                    if written.get(here, in_one_process) != in_one_process:
                        self.values[node] = value.clone()  # a copy that is a view on this rank would follow the write
            source = interior.convolution_of(node) if node.target is ir.convolve_interior else node
            for new in traced:
                _tag(new, source)
        return self._outputs()

    def _storages(self, node: fx.Node) -> tuple[int, int]:
        """Identify the storage of the node's value on this rank, and its storage in one process."""
        return tracing.storage_id(self.values[node]), ir.storage_of(node)

    def _translate(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self.program.module)
        args, kwargs = ir.map_arguments(node, self.values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target in TRANSLATIONS:
            return TRANSLATIONS[node.target](self.rank, node, *args, **kwargs)
        if "interior" in kwargs:
            return interior.convolve_boundary(self.rank, node, args, kwargs["interior"])
        return run_sending_op(self.rank, node) if ir.sends_itself(node) else run_op(self.rank, node, args, kwargs)

    def _outputs(self) -> list[Any]:
        """Return the outputs. In each phase, the first of them keeps that phase's chain of collectives alive."""
        outputs, chain_ends = [], self.rank.chain_ends
        owners = dict(map(self._storages, filter(ir.is_tensor, self.program.graph.find_nodes(op="placeholder"))))
        for position, node in enumerate(self.program.outputs):
            backward = position in self.program.gradients
            with new_nodes() as traced:
                value = self._in_output_order(position, node)
                if isinstance(value, torch.Tensor) and not (backward or self.program.is_one_op):
                    # A rank's shard of a copy can be a view. Whoever wrote the one later would change the other.
                    # The base decides, since the views of an op that a pass has replaced still name its old storage.
                    shared = ir.storage_of(ir.base_of(node))
                    if owners.setdefault(tracing.storage_id(value), shared) != shared:
                        value = in_order(value, dim_order(value))
                if isinstance(value, torch.Tensor) and backward in chain_ends:
                    value = collectives.keep(value, [chain_ends.pop(backward)])
            outputs.append(value)
            for new in traced:
                ir.note(new, ir.Origin(backward))
                node_meta.tag_phase(new, backward)
        # A graph that only updates its inputs ends its chain in the last update.
        for backward, end in chain_ends.items():
            _tie_to_last_write(tracing.node_of(end), backward)
        return outputs

    def _in_output_order(self, position: int, node: Any) -> Any:
        if self.program.is_one_op:
            return self.values[node]
        if position in self.program.output_layouts:
            # Autograd takes it for a tensor of its own, so it must be no view of an input or another output.
            like = self.program.output_layouts[position].local_value
            return in_order(self.values[node], dim_order(ir.value_of(node) if like is None else like))
        return as_in_one_process(self.rank, node) if isinstance(node, fx.Node) else node


def _tie_to_last_write(end: fx.Node, backward: bool) -> None:
    graph = end.graph
    writes = [node for node in graph.nodes if node.target is aten.copy_.default and ir.is_backward(node) == backward]
    if writes:
        source = writes[-1].all_input_nodes[-1]
        with graph.inserting_before(writes[-1]):
            kept = graph.call_function(collectives.keep, (source, [end]))
        node_meta.copy_meta(kept, source)
        writes[-1].update_arg(1, kept)


@contextlib.contextmanager
def new_nodes() -> Iterator[list[fx.Node]]:
    """Yield a list that, after the block, holds the nodes that were traced in it."""
    nodes, traced = tracing.graph_being_traced().nodes, list[fx.Node]()
    last = next(iter(reversed(nodes)), None)
    yield traced
    traced += itertools.takewhile(functools.partial(operator.is_not, last), reversed(nodes))


def _tag(new: fx.Node, source: fx.Node) -> None:
    """Tell Inductor's partitioner in which phase a node of the rank belongs, and whether to save its result."""
    info = ir.info(source)
    # A kernel's backward rearranges an operand just as its forward did, so the forward need not save the copy.
    is_copy = new.target is aten.clone.default or getattr(new.target, "is_view", False)
    is_bias = new.target is aten.add.Tensor and info.kernel and info.kernel.adds_bias
    if info.recomputed or ((is_copy or is_bias) and info.kernel and not info.origin.backward):
        node_meta.tag_recomputed(new)
    node_meta.tag_phase(new, info.origin.backward)
    ir.inherit(new, source)
    if new.target in collectives.COLLECTIVES:
        ir.note(new, labels.label_of(source))
    if info.weight_message:
        ir.note(new, info.weight_message)
    # The partitioner rates a residual sum as high as its two operands, and might save those instead.
    is_sum = new.target is source.target is aten.add.Tensor and not (info.recomputed or info.origin.backward)
    maker = source.all_input_nodes[0] if source.target is operator.getitem else source
    if is_sum or new.target in collectives.COLLECTIVES or ir.sends_itself(maker):
        node_meta.tag_saved(new)
    # Where a shard is empty, a collective reads no input. The partitioner would copy it into that rank's backward
    # along with any reader that it never drops, such as attention.
    if new.target in collectives.COLLECTIVES and not info.origin.backward:
        node_meta.tag_forward_only(new)
