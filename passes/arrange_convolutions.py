"""Keep a halo from slowing down the convolutions that ATen runs. The bytes that are sent do not change.

    before:  h = halo_exchange(x)                     after:  h = halo_exchange(x)         joined channels-last
             dh, dw = convolution_backward(dy, h)             dh, dw = ...                 two calls, dh first

Inductor turns 2-D convolutions channels-last late, and only in the forward. The backward follows because it
reads what the forward stored, but a halo is joined anew there. So its choice is made here, on the whole model.
"""

from __future__ import annotations

import functools
import operator

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.kernels import gpu
from spmd_compiler.local.memory_order import channels_last
from spmd_compiler.torch_private import inductor

aten = torch.ops.aten


def arrange_convolutions(program: ir.Program) -> None:
    forwards, backwards = (
        [node for node in program.graph.find_nodes(op="call_function", target=op) if not ir.info(node).kernel]
        for op in (aten.convolution.default, aten.convolution_backward.default)
    )
    turned = {node for node in forwards + backwards if _is_image(node.all_input_nodes[0])}
    forward = [node for node in program.graph.nodes if not ir.is_backward(node) and not ir.step_of(node)]
    if turned and not inductor.prefers_channels_last(forward, is_inference=not program.tangents):
        turned = set()
    for node in turned:
        for halo in [*_halos_before(node), *_halos_after(node)]:
            ir.set_wire_order(halo, channels_last(4))
    for node in turned.intersection(forwards):
        ir.note(node, ir.KernelChoice(gpu.convolve_channels_last))
    for node in backwards:
        apart = any(step.communicates for halo in _halos_after(node) if (step := ir.step_of(halo)))
        if apart or node in turned:
            form = functools.partial(gpu.convolve_backward, channels_last=node in turned, apart=apart)
            ir.note(node, ir.KernelChoice(form))


def _is_image(node: fx.Node) -> bool:
    return ir.value_of(node).device.type in ("cpu", "cuda") and ir.value_of(node).ndim == 4


def _halos_before(node: fx.Node) -> list[fx.Node]:
    halos = [source for source in node.all_input_nodes if source.target is ir.halo_exchange]
    return [each for halo in halos for each in (halo, *_halos_before(halo))]


def _halos_after(node: fx.Node) -> list[fx.Node]:
    results = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0] or [node]
    halos = [user for result in results for user in result.users if user.target is ir.halo_exchange]
    return [each for halo in halos for each in (halo, *_halos_after(halo))]
