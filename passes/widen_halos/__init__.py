"""Let one halo exchange serve several layers. A rank then computes some rows that its neighbours compute too.

    before:  y = convolution(x, w)     Shard(3), from a halo of 1 row     after:  WideShard(3), from a halo of 2 rows
             z = relu(y)               Shard(3)                                   WideShard(3)
             u = convolution(z, v)     Shard(3), from a halo of 1 row             Shard(3), from z as it is

The pass composes windows backwards, from the rows that a value's readers want to those that its op must read for them.
It changes only layouts. `insert_collectives` then finds that `z` needs no message, and cuts out the rank's own rows
for readers that must count each row once, such as a norm's statistics or a weight's gradient.

The backward is widened in the same way. An op that would add its boundary rows into a neighbour's reads a halo of its
operand instead, so every row of a gradient is complete, and is rounded once. The activations that it reads are widened
with it, back to the forward's exchanges.

`choose.py` decides which exchanges to merge, `axis.py` knows who holds and who wants which rows, and `ops.py` widens
one op by its rule.
"""

from dataclasses import replace

from spmd_compiler import ir
from spmd_compiler.passes.widen_halos.axis import AxisRows
from spmd_compiler.passes.widen_halos.choose import merge_exchanges
from spmd_compiler.sharding.placements import with_placement


def widen_halos(program: ir.Program, depth: int | None = None) -> None:
    """Merge up to `depth` exchanges into one, whatever that costs. Without a depth, merge those where it saves time."""
    if depth == 1:
        return
    axes = []
    for axis in range(len(program.mesh)):
        axes.append(rows := AxisRows(program.graph, axis))
        merge_exchanges(program, rows, depth)
        for op, placements in rows.widened.items():
            decision = ir.decision_of(op)
            layouts = tuple(with_placement(old, axis, new) for old, new in zip(decision.choice.layouts, placements))
            ir.note(op, replace(decision, choice=replace(decision.choice, layouts=layouts)))
            for number, result in ir.results_of(op):
                ir.note(result, ir.Placed(layouts[decision.choice.operands + number], ir.reduced_layout_of(result)))
    for value in {operand for rows in axes for op in rows.widened for operand in ir.operands_of(op)}:
        fetched, held = zip(*(rows.shared_halo(value) for rows in axes))
        if fetched != held:
            ir.note(value, ir.SharedHalo(fetched, held))
