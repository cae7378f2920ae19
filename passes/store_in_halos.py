"""Store a shard only inside its padded buffer (shard plus halo), so that it is not written and kept twice.

    before:  y = relu(x)                        after:  y = relu(x)               never stored
             h = halo_exchange(y)                       h = halo_exchange(y)
             z = add(convolution(h, w), y)              v = redistribute(h)       a view of the rank's own rows
                                                        z = add(convolution(h, w), v)

The pass acts only before a convolution, whose operand is in memory anyway, and only if the shard's other readers are
fused loops, which read any strides.
"""

from dataclasses import replace

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.sharding.routes import RouteStep
from spmd_compiler.torch_private import autograd

aten = torch.ops.aten
ALIASES = (aten.detach.default, aten.alias.default)


def store_in_halos(program: ir.Program) -> None:
    graph = program.graph
    places = {node: place for place, node in enumerate(graph.nodes)}
    for halo in graph.find_nodes(op="call_function", target=ir.halo_exchange):
        is_stored = any(user.target is aten.convolution.default for user in halo.users)
        if not (is_stored and ir.fetches_halo(halo)) or ir.is_backward(halo):
            continue
        if any("interior" in user.kwargs for user in halo.users):  # that convolution reads the shard itself
            continue
        halos = ir.halos_up_to(halo)
        shard, steps = halos[0].all_input_nodes[0], filter(None, map(ir.step_of, reversed(halos)))
        back = [RouteStep(step.axis, step.target, step.source) for step in steps]
        is_checkpointed = any(autograd.checkpoint_of(each) is not None for each in (shard, halo))
        if not (all(step.kind for step in back) and _owns_memory(shard)) or is_checkpointed:
            continue
        readers = [reader for reader in _readers(shard) if reader is not halos[0] and reader.target is not ir.start]
        if not all(_is_loop(reader) and places[reader] > places[halo] for reader in readers):
            continue
        view = halo
        for step in back if readers else ():
            view = ir.insert_step(step, view, before=view.next, name="own_rows")
            ir.inherit(view, halo)
            places[view] = places[halo]
        for reader in readers:
            for operand in reader.all_input_nodes:
                if _without_aliases(operand) is shard:
                    reader.replace_input_with(operand, view)
        _erase_unused_aliases(shard)
        if message := ir.info(halo).communication:
            ir.note(halo, replace(message, holds_shard=True))


def _owns_memory(value: fx.Node) -> bool:
    """Tell whether nothing else keeps its memory alive."""
    if value.target is aten.permute.default:
        return len((base := value.all_input_nodes[0]).users) == 1 and _owns_memory(base)
    return kind_of(value) not in (Kind.GIVEN, Kind.VIEW) and not ir.step_of(value)


def _readers(value: fx.Node) -> list[fx.Node]:
    return [each for user in value.users for each in (_readers(user) if user.target in ALIASES else [user])]


def _without_aliases(value: fx.Node) -> fx.Node:
    return _without_aliases(value.all_input_nodes[0]) if value.target in ALIASES else value


def _erase_unused_aliases(value: fx.Node) -> None:
    for user in [user for user in value.users if user.target in ALIASES]:
        _erase_unused_aliases(user)
        if not user.users:
            user.graph.erase_node(user)


def _is_loop(node: fx.Node) -> bool:
    if node.target is ir.map_slices:
        return True
    limits = ir.info(node).limits
    return ir.is_op(node) and kind_of(node) in (Kind.FUSED, Kind.REDUCTION) and not (limits.replicated or limits.opaque)
