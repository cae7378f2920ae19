"""On a slow link, compute most of a convolution while its halo is in flight.

    before:  h = halo_exchange(x)           after:  s = start([x])
             y = convolution(h, w, b)               i = convolve_interior(x, w, b)       the rows that read only x
                                                    h = halo_exchange(x, wait(s, 0))
                                                    y = convolution(h, w, b, interior=i) only the boundary regions

The boundary regions cost two more calls, so the pass acts only where the cost model says that it hides more than that.
"""

import functools

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import timing


def split_interior(program: ir.Program) -> None:
    for message in list(timing.messages(program)):
        if message.is_coalesced or not (convolution := timing.convolution_reading(message.node)):
            continue
        gain = functools.partial(timing.seconds_gained_by_overlap, message.node, program.mesh, program.machine)
        if program.decide("overlap", message.node, gain):
            _split(message.node, convolution)


def _split(halo: fx.Node, convolution: fx.Node) -> None:
    wait = ir.split_message(halo)
    interior = ir.insert(convolution, ir.convolve_interior, halo.args[0], *convolution.args[1:3])
    convolution.update_kwarg("interior", interior)
    convolution.prepend(halo)
    min(wait.users).prepend(wait)
