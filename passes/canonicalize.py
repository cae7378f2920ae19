"""Make a joint graph ready for planning: static sizes, known phases, explicit aliases and one seed.

before:  mask = rand([2, 8, s0])             after:  seed = seed(cpu)
         size = sym_size(x, 2)                       mask = uniform(seed, 0, [2, 8, 61])
         y = view(x, [2, 8 * size])                  y = view(x, [2, 488])
"""

import functools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.errors import SpmdError
from spmd_compiler.local import edge_markers, own_ops
from spmd_compiler.rules.registry import is_random
from spmd_compiler.torch_private import node_meta, schemas, tracing
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
REPLICATED, OPAQUE = ir.Limits(replicated=True), ir.Limits(opaque=True)
MAX_POOLED = 1024  # elements
READ_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default)


def canonicalize(program: ir.Program, eager_random: bool = False, aliases: bool = True) -> None:
    _fold_sizes(program.graph)
    has_effect = functools.partial(_has_effect, eager_random=eager_random)
    program.graph.eliminate_dead_code(has_effect)
    _erase_markers(program)
    _mark_phases(program)
    _replay_aliases(program, aliases)
    _refuse_hidden_randomness(program.module)
    if not eager_random:
        seed_random_ops(program.graph)
    program.graph.eliminate_dead_code(has_effect)


def _has_effect(node: fx.Node, eager_random: bool) -> bool:
    """Tell whether a node must stay without users. An unused random op still advances eager mode's generator."""
    return eager_random if is_random(node.target) else node.is_impure()


def _constant(value: Any) -> Any:
    """Return the number behind a symbolic scalar, or None if it depends on tensor data."""
    if isinstance(value, torch.SymInt):
        tracing.specialize(value)
    expression = tracing.symbolic_expression(value)
    if expression.free_symbols:
        return None
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](expression)


def _fold_sizes(graph: fx.Graph) -> None:
    for node in graph.nodes:
        for value in ir.result_values(node):
            sizes = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else ()
            if any(isinstance(size, torch.SymInt) and _constant(size) is None for size in sizes):
                raise SpmdError(
                    f"The shape that {ir.op_name(node)} returns at {ir.source_line(node)} depends on tensor values, "
                    "so ranks cannot agree on a split. Use a mask with torch.where, or move this line out of the "
                    "compiled function."
                )
        value = ir.value_of(node)
        if isinstance(value, SYMBOLIC):
            value = _constant(value)
        if isinstance(value, int | float):
            for user in [user for user in node.users if user.op != "output"]:
                user.args, user.kwargs = ir.map_arguments(user, lambda x: value if x is node else x)  # noqa: B023


def _erase_markers(program: ir.Program) -> None:
    """Give sharded inputs and outputs their global shapes, so that the graph is the same on every rank."""
    graph, outputs = program.graph, program.outputs
    for position, marker in enumerate(outputs):
        if isinstance(marker, fx.Node) and marker.target is edge_markers.to_local:
            outputs[position] = marker.all_input_nodes[0]
            program.output_layouts[position] = ir.IOLayout(edge_markers.layout_of(marker), ir.value_of(marker))
    graph.output_node().args = (outputs,)
    for marker in graph.find_nodes(op="call_function", target=edge_markers.to_local):
        graph.erase_node(marker)
    for marker in graph.find_nodes(op="call_function", target=edge_markers.to_global):
        placeholder = marker.all_input_nodes[0]
        program.input_layouts.setdefault(
            placeholder, ir.IOLayout(edge_markers.layout_of(marker), ir.value_of(placeholder))
        )
        ir.set_value(placeholder, ir.value_of(marker))
        marker.replace_all_uses_with(placeholder)
        graph.erase_node(marker)


def _mark_phases(program: ir.Program) -> None:
    """Put a node in the backward if a tangent leads to it, or if autograd made it and the forward does not need it."""
    downstream = set(program.tangents)
    for node in program.graph.nodes:
        if not downstream.isdisjoint(node.all_input_nodes):
            downstream.add(node)
    needed = {value for position, value in enumerate(program.outputs) if position not in program.gradients}
    for node in reversed(program.graph.nodes):
        # An inference graph has no backward, whatever its tags say.
        is_autograds = bool(program.tangents) and node_meta.is_tagged_backward(node)
        backward = node in downstream or (node not in needed and is_autograds)
        user_op = str(node_meta.undecomposed_op(node) or ir.op_name(node)).removesuffix(".default")
        ir.note(node, ir.Origin(backward, user_op))
        if not backward and node.op != "output":
            needed.update(node.all_input_nodes)


def _replay_aliases(program: ir.Program, of_outputs: bool) -> None:
    """Give whoever depends on memory layout a view of the replicated base, as one process would have it.

    AOTAutograd rebuilds an output that aliases an input or another output from its strides and offset alone.
    """
    graph, outputs = program.graph, program.outputs
    exempt = {*program.gradients, *program.output_layouts}
    exposed = [node for at, node in enumerate(outputs) if of_outputs and at not in exempt and ir.is_tensor(node)]
    inputs = [node for node in graph.find_nodes(op="placeholder") if ir.is_tensor(node)]
    sharers = Counter(ir.storage_of(node) for node in {*exposed, *inputs})
    replays = {node: _replay(node, REPLICATED) for node in exposed if sharers[ir.storage_of(node)] > 1}
    graph.output_node().args = ([node if at in exempt else replays.get(node, node) for at, node in enumerate(outputs)],)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        ir.note(write, REPLICATED)  # an updated input or buffer leaves the graph replicated, like an output
    for node in [node for node in graph.nodes if node.target in READ_STORAGE]:
        node.update_arg(0, _replay(node.args[0], OPAQUE))
        ir.note(node, replace(ir.info(node).limits, opaque=True))


def _replay(view: fx.Node, limits: ir.Limits) -> fx.Node:
    """Copy the chain of views that leads to `view`, and give the copies `limits`."""
    base = view.args[0] if view.op == "call_function" and view.args else None
    if not (isinstance(base, fx.Node) and ir.is_tensor(base) and ir.storage_of(base) == ir.storage_of(view)):
        return view
    if schemas.is_mutable(view.target):
        return view
    replayed_base = _replay(base, limits)
    with view.graph.inserting_before(view):
        copy = view.graph.node_copy(view, lambda node: replayed_base if node is base else node)
    own = ir.info(view).limits
    ir.note(copy, ir.Limits(own.replicated or limits.replicated, own.opaque or limits.opaque, replays=view))
    return copy


def _refuse_hidden_randomness(module: fx.GraphModule) -> None:
    for branch in module.modules():
        for node in branch.graph.nodes if branch is not module and isinstance(branch, fx.GraphModule) else ():
            if is_random(node.target):
                raise SpmdError(
                    f"{ir.op_name(node)} at {ir.source_line(node)} draws random numbers inside a control flow op, "
                    "where ranks would get different ones. Draw them before the op, and pass them in."
                )


def _move_random_ops_to_gpu(graph: fx.Graph) -> None:
    """Move to the GPU a random op whose result only the GPU reads. Its seed would have to cross the GPUs and return."""
    for rand in graph.find_nodes(op="call_function", target=aten.rand.default):
        if not (ir.value_of(rand).is_cpu and (found := _on_the_way_to_a_gpu(rand))):
            continue
        moved, gpu = found
        for node in moved:
            value = ir.value_of(node)
            with value.fake_mode:
                ir.set_value(node, torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=gpu))
            if "device" in node.kwargs:
                node.update_kwarg("device", gpu)


def _on_the_way_to_a_gpu(rand: fx.Node) -> tuple[set[fx.Node], torch.device] | None:
    """Return the CPU nodes that are connected with a random op, if they have no input and all lead to one GPU."""
    nodes: set[fx.Node] = set()
    pending, gpus = [rand], set()
    while pending:
        if (node := pending.pop()) in nodes:
            continue
        if node.op != "call_function" or not ir.is_tensor(node) or schemas.is_mutable(node.target):
            return None
        if ir.value_of(node).is_cpu:
            nodes.add(node)
            pending += [*node.users, *node.all_input_nodes]
        else:
            gpus.add(ir.value_of(node).device)
    return (nodes, gpus.pop()) if len(gpus) == 1 else None


def seed_random_ops(graph: fx.Graph) -> dict[fx.Node, int]:
    """Give each random op its own range of one sequence, and return the starts. Small ones share a node."""
    if not graph.find_nodes(op="call_function", target=aten.rand.default):
        return {}
    graph.eliminate_dead_code(functools.partial(_has_effect, eager_random=False))
    _move_random_ops_to_gpu(graph)
    kinds: dict[tuple[torch.device, torch.dtype], list[fx.Node]] = defaultdict(list)
    for rand in graph.find_nodes(op="call_function", target=aten.rand.default):
        kinds[ir.value_of(rand).device, ir.value_of(rand).dtype].append(rand)
    first = next((node for node in graph.nodes if node.op != "placeholder"), None)

    def insert(rand: fx.Node | None, op: Op, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert an op as a part of `rand`, or else at the top of the graph."""
        with graph.inserting_before(rand or first), tracing.fake_mode_of(graph):
            node = graph.call_function(op, args, kwargs)
            ir.set_value(node, op(*fx.map_arg(args, ir.value_of), **kwargs))
        if rand:
            ir.inherit(node, rand)
        else:
            ir.note(node, ir.Origin(user_op="seed"))
        return node

    seeds, starts, start = {}, {}, 0
    for (device, dtype), rands in kinds.items():
        if device not in seeds:
            seeds[device] = insert(None, own_ops.seed, device)
        seed, sizes = seeds[device], {rand: math.prod(ir.type_of(rand).shape) for rand in rands}
        pooled, origin = sum(size for size in sizes.values() if size <= MAX_POOLED), start
        pool = insert(None, own_ops.uniform, seed, origin, [pooled], dtype)
        for rand in sorted(rands, key=lambda rand: sizes[rand] > MAX_POOLED):
            shape = list(ir.type_of(rand).shape)
            if sizes[rand] <= MAX_POOLED:
                numbers = insert(rand, aten.slice.Tensor, pool, 0, start - origin, start - origin + sizes[rand])
                ir.note(numbers, REPLICATED)
                rand.replace_all_uses_with(insert(rand, aten.view.default, numbers, shape))
            else:
                rand.replace_all_uses_with(insert(rand, own_ops.uniform, seed, start, shape, dtype))
            starts[rand], start = start, start + sizes[rand]
    return starts
