"""On a slow link, compute most of a convolution while its halo travels.

    before:  h = halo_exchange(x)            after:  h = halo_exchange(x)       only starts
             y = convolution(h, w)                   y = convolution(h, w)      first the rows that read x alone,
                                                                                then, with the strips, those at the rim

The rim costs further calls, so this is done only where the cost model says that it hides more than that.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from spmd_compiler import ir
from spmd_compiler.cost import overlap, timing
from spmd_compiler.sharding.placements import Halo, holds_terms


def split_interior(program: ir.Program) -> None:
    machine = program.machine
    for message in timing.messages(program):
        halo, communication = message.node, ir.info(message.node).communication
        if not communication or message.is_shared or not isinstance(window := communication.step.after, Halo):
            continue
        reader = min(halo.users)
        if reader.target is not torch.ops.aten.convolution.default or reader.args[6] or reader.args[1] is halo:
            continue
        is_sliding = not holds_terms(ir.layout_of(reader)) and all(len(rows) < 2 for rows in window.rows)
        if is_sliding and ir.is_backward(reader) == ir.is_backward(halo):
            # Latency is mostly the rank's own work of starting and waiting, which nothing hides.
            wire = message.bytes * timing.price_of(message, program.mesh, machine).wire
            hidden = min(wire, overlap.interior_seconds(reader, machine))
            if hidden > timing.rim_seconds(reader, machine):
                ir.note(halo, replace(communication, overlaps=True))
