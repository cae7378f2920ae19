"""Let a convolution pad for itself, where the model pads its input with zeros first, as video decoders do.

    before:  p = pad(x, [1, 1, 1, 1])            after:  y = convolution(x, w, padding=[1, 1])
             y = convolution(p, w)

The padded copy goes, and the halo becomes the convolution's own, which later passes can hide or fill in place.
A padded value that anything else reads stays, and so does one that a backward reads.
"""

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.local.own_ops import per_dim

aten = torch.ops.aten


def fold_padding(program: ir.Program) -> None:
    for node in program.graph.find_nodes(op="call_function", target=aten.convolution.default):
        while not node.args[6] and (pad := node.all_input_nodes[0]) not in program.pins and _is_foldable(pad, node):
            x, dim, (start, *_), _ = pad.args  # type: ignore[misc]
            padding = per_dim(node.args[4], ir.value_of(node).ndim - 2)  # type: ignore[arg-type]
            padding[dim - 2] -= start  # type: ignore[operator]
            node.update_arg(0, x)
            node.update_arg(4, padding)
            program.graph.erase_node(pad)


def _is_foldable(pad: fx.Node, convolution: fx.Node) -> bool:
    """Tell whether the node adds equally many zeros at both ends of a dimension that the convolution slides over."""
    if pad.target is not torch.ops.spmd.read_rows.default or len(pad.users) > 1 or pad in convolution.args[1:]:
        return False
    (dim, spans, fill), value = pad.args[1:], ir.value_of(pad.all_input_nodes[0])
    assert isinstance(dim, int) and isinstance(spans, list)
    if value.ndim != ir.value_of(convolution.all_input_nodes[1]).ndim or dim < 2 or fill != 0 or not value.numel():
        return False
    return len(spans) == 3 and spans[0] < 0 and list(spans[1:]) == [value.shape[dim] - spans[0], 1]
