"""Keep halos in the memory format of the convolutions around them. The bytes that are sent do not change.

    before:  h = halo_exchange(x)                   after:  h = halo_exchange(x)         joined channels-last
             y = convolution(h, w)                          y = convolution(h, w)        reads h without a copy

Inductor turns 2-D convolutions channels-last late, and only in the forward. Its backward follows because it reads what
the forward stored, but ours joins a halo anew. So the format is chosen here, for the whole model.
"""

import functools
import operator
from dataclasses import replace

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.kernels import depthwise, memory_formats
from spmd_compiler.local.memory_order import channels_last
from spmd_compiler.sharding.placements import Halo, RowPlacement, WideShard, is_half
from spmd_compiler.torch_private import inductor

aten = torch.ops.aten


def assign_memory_formats(program: ir.Program) -> None:
    if any(kernel.channels_last for node in program.graph.nodes if (kernel := ir.info(node).kernel)):
        _follow_chosen_kernels(program.graph)
    _follow_inductor(program)


def _follow_chosen_kernels(graph: fx.Graph) -> None:
    """Send halos channels-last, and store gradients that way where Inductor would turn them channels-first."""
    for node in graph.nodes:
        if not (ir.is_tensor(node) and (value := ir.value_of(node)).ndim in (4, 5)):
            continue
        if step := ir.step_of(node):
            if step.kind == "halo" and isinstance(step.before, RowPlacement) and step.before.dim > 1:
                _send_channels_last(node)
        elif value.is_cpu and value.dtype == torch.float32:
            if node.target is aten.add.Tensor and ir.is_backward(node) and len(node.users) > 1:
                ir.note(node, ir.KernelChoice(memory_formats.stored_sum, stored=True))
            elif node.target is aten.max_pool2d_with_indices_backward.default and value.ndim == 4:
                ir.note(node, ir.KernelChoice(memory_formats.max_pool_backward, stored=True))


def _follow_inductor(program: ir.Program) -> None:
    """Give ATen's convolutions, and their halos, the format that Inductor would choose for the unsharded model."""
    forwards, backwards = (
        [node for node in program.graph.find_nodes(op="call_function", target=op) if not ir.info(node).kernel]
        for op in (aten.convolution.default, aten.convolution_backward.default)
    )
    converted = {node for node in forwards + backwards if _is_image(node.all_input_nodes[0])}
    forward = [node for node in program.graph.nodes if not ir.is_backward(node) and not ir.step_of(node)]
    if converted and not inductor.prefers_channels_last(forward, is_inference=not program.tangents):
        converted = set()
    converted |= _volumes_for_tensor_cores(forwards + backwards)
    for node in converted:
        for halo in [*_halos_before(node), *_halos_after(node)]:
            if ir.value_of(halo).shape[1] > 1 or _is_image(halo):
                _send_channels_last(halo)
    for node in converted.intersection(forwards):
        ir.note(node, ir.KernelChoice(memory_formats.convolve_channels_last, channels_last=True))
    for node in backwards:
        # Two calls let `schedule` send the input's gradient while the weight's is computed.
        apart = any(step.communicates for halo in _halos_after(node) if (step := ir.step_of(halo)))
        _, x, weight, _, *geometry, _ = ir.map_arguments(node, ir.value_of)[0]
        if apart or node in converted or depthwise.is_slow_in_cudnn(x, weight, geometry):
            kernel = functools.partial(memory_formats.convolve_backward, channels_last=node in converted, apart=apart)
            ir.note(node, ir.KernelChoice(kernel, channels_last=node in converted))


def _send_channels_last(halo: fx.Node) -> None:
    communication = ir.info(halo).communication
    assert communication
    ir.note(halo, replace(communication, memory_order=channels_last(ir.value_of(halo).ndim)))


def _is_image(node: fx.Node) -> bool:
    return ir.value_of(node).device.type in ("cpu", "cuda") and ir.value_of(node).ndim == 4


def _volumes_for_tensor_cores(convolutions: list[fx.Node]) -> set[fx.Node]:
    """Return the 3-D convolutions, if all are dense and in half precision on a GPU.

    Inductor leaves them channels-first. cuDNN then transposes every operand and result, as a weight's gradient does.
    """
    volumes = {node: x for node in convolutions if (x := ir.value_of(node.all_input_nodes[0])).ndim == 5}
    groups = {node.args[8 if node.target is aten.convolution.default else 9] for node in volumes}
    if groups != {1} or not all(x.is_cuda and is_half(x.dtype) for x in volumes.values()):
        return set()
    # One channel lies alike in both formats, and Inductor then gives the result channels-first.
    return {node for node, x in volumes.items() if x.shape[1] > 1 or ir.is_backward(node)}


def _halos_before(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that make the op's windows, whether they fetch them or cut them from wider ones."""
    steps = ((source, ir.step_of(source)) for source in node.all_input_nodes)
    halos = [
        source for source, step in steps if step and (step.kind == "halo" or isinstance(step.before, WideShard | Halo))
    ]
    return [each for halo in halos for each in (halo, *_halos_before(halo))]


def _halos_after(node: fx.Node) -> list[fx.Node]:
    results = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0] or [node]
    halos = [user for result in results for user in result.users if user.target is ir.halo_exchange]
    return [each for halo in halos for each in (halo, *_halos_after(halo))]
