"""Finds which rules and kinds of exchange a case's plans use, so that a soak can list those that it missed."""

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import is_fused_halo, is_movement
from spmd_compiler.rules import REGISTRY
from spmd_compiler.rules.factors import RingSchedule
from spmd_compiler.sharding.placements import Halo, Partial
from spmd_compiler.torch_private import schemas

HALO_OR_RING = [
    *(f"aten.{name}" for name in ("index", "index_put", "gather", "scatter_add")),
    *(name + end for name in ("aten.grid_sampler_2d", "spmd.attention") for end in ("", "_backward")),
]
EXCHANGES = {
    "slice from Replicate to Shard",
    "slice from Replicate to Halo",
    "mask from Replicate to Partial(sum)",
    "mask from Shard to Partial(sum)",
    "mask from Overlap to Partial(sum)",
    "halo from Shard to Halo",
    "halo from Shard to Shard",
    "halo from Overlap to Shard",
    "all_to_all from Shard to Shard",
    "all_gather from Shard to Replicate",
    "all_gather from Partial(moments) to Replicate",
    "all_gather from Partial(complex_prod) to Replicate",
    "broadcast from Partial(first) to Replicate",
    "reduce_scatter from Partial(sum) to Shard",
    *(f"all_reduce from Partial({op}) to Replicate" for op in ("sum", "max", "min", "prod")),
    "reduce_bucket",
    "slice from Halo to Shard",
    "slice from Replicate to WideShard",
    "slice from Halo to WideShard",
    "slice from Overlap to WideShard",
    *(f"slice from WideShard to {after}" for after in ("Shard", "Halo", "WideShard")),
    "halo slices sent early",
    "halo slices summed, and sent late",
    "a message sent late",
    "a halo hidden",
    "all_gather from Partial(top) to Replicate",
    "a weight gathered",
    *(f"a bucket of weights: {kind}" for kind in ("all_gather", "reduce_scatter")),
    "a weight gathered again",
    "whole lines",
    "rows joined in loops",
    "a stencil's operand stored",
    *(f"spmd.attention{end} {how}" for end in ("", "_backward") for how in ("in balanced blocks", "at the keys")),
    *(f"{op} {how}" for op in HALO_OR_RING for how in ("by a halo", "round a ring")),
}


def _name(op):
    return str(getattr(op, "overloadpacket", op))


def _way_of_sending(name, how):
    if not isinstance(how, RingSchedule):
        return "whole lines"
    if not how.blocks:
        return f"{name} round a ring"
    return f"{name} at the keys" if how.blocks.at_keys else f"{name} in balanced blocks"


def required():
    """Name every op that has a rule of its own, and every kind of exchange."""
    built_in = (op for op in REGISTRY.rules if op.namespace in ("aten", "prims", "spmd"))
    return {_name(op) for op in built_in if not schemas.is_composite(op)} | EXCHANGES


def nodes_of(programs):
    """Yield the nodes of the programs, once even if a program ran several times."""
    return (node for program in {id(each): each for each in programs}.values() for node in program.graph.nodes)


def coverage(programs):
    """Name the ops that ran sharded in the programs, and the kinds of exchange, as `required` does."""
    covered = set()
    for node in nodes_of(programs):
        if step := ir.step_of(node):
            before, after = (p if isinstance(p, Partial) else type(p).__name__ for p in (step.before, step.after))
            covered.add(f"{step.kind} from {before} to {after}")
            if step.communicates and is_fused_halo(node):
                covered.add("rows joined in loops")
            if ir.gathers_weight(node):
                covered.add("a weight gathered again" if ir.is_backward(node) else "a weight gathered")
        elif node.target is ir.start:
            members = list(ir.payload_of(node))
            if mark := ir.info(node).weight_message:
                covered.add(f"a bucket of weights: {mark.value}")
                continue
            covered.update(
                "halo slices sent early" if each > members[-1] else "a message sent late" for each in members[:-1]
            )
        elif node.target is ir.add_slices:
            covered.add("halo slices summed, and sent late")
        elif node.target is ir.convolve_interior:
            covered.add("a halo hidden")
        elif node.target is ir.reduce_bucket:
            covered.add("reduce_bucket")
        elif ir.is_op(node) and any(work and work[-1] > 1 for work in ir.choice_of(node).work):
            name, choice = _name(node.target), ir.choice_of(node)
            covered.add(name)
            if is_movement(node) and ir.info(node).kernel:
                covered.add("a stencil's operand stored")
            covered.update(_way_of_sending(name, how) for _, how in choice.sends)
            if name in HALO_OR_RING and any(isinstance(each, Halo) for layout in choice.layouts for each in layout):
                covered.add(f"{name} by a halo")
    return covered


def count_ops(programs):
    return sum(map(ir.is_op, nodes_of(programs)))
