"""On a slow link, compute most of a convolution while its halo is in flight.

    before:  h = halo_exchange(x)           after:  s = start([x])
             y = convolution(h, w, b)               i = convolve_interior(x, w, b)       the rows that read only x
                                                    h = halo_exchange(x, wait(s, 0))
                                                    y = convolution(h, w, b, interior=i) only the boundary regions

The boundary regions cost two more calls, so the pass acts only where the cost model says that it hides more than that.
"""

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import timing
from spmd_compiler.sharding.placements import Halo, holds_partial_results


def split_interior(program: ir.Program) -> None:
    machine = program.machine
    for message in list(timing.messages(program)):
        if message.is_coalesced or not (convolution := _convolution_reading(message.node)):
            continue
        # Latency is mostly the rank's own work of starting and waiting, which nothing hides.
        in_flight = message.bytes * timing.price_of(message, program.mesh, machine).wire
        hidden = min(in_flight, timing.interior_seconds(convolution, machine))
        if hidden > timing.boundary_seconds(convolution, machine):
            _split(message.node, convolution)


def _convolution_reading(halo: fx.Node) -> fx.Node | None:
    """Return the halo's first reader, if it is an ordinary convolution that slides over one run of rows."""
    step = ir.step_of(halo)
    if not (step and isinstance(step.after, Halo) and all(len(rows) < 2 for rows in step.after.rows)):
        return None
    reader = min(halo.users)
    if reader.target is not torch.ops.aten.convolution.default or ir.is_backward(reader) != ir.is_backward(halo):
        return None
    weight, is_transposed = reader.args[1], reader.args[6]
    return None if is_transposed or weight is halo or holds_partial_results(ir.layout_of(reader)) else reader


def _split(halo: fx.Node, convolution: fx.Node) -> None:
    wait = ir.split_message(halo)
    interior = ir.insert(convolution, ir.convolve_interior, halo.args[0], *convolution.args[1:3])
    convolution.update_kwarg("interior", interior)
    convolution.prepend(halo)
    min(wait.users).prepend(wait)
