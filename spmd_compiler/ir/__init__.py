"""The graph as the passes see it. `records.py` lists what a node can carry, and which pass writes it.

It may import torch_private, options, sharding and rules.
"""

from spmd_compiler.ir.nodes import (
    PROVENANCE,
    choice_of,
    device_of,
    halo_exchange,
    is_backward,
    is_op,
    is_tensor,
    layout_of,
    map_arguments,
    op_name,
    operands_of,
    provenance,
    redistribute,
    reduce_bucket,
    result_values,
    results_of,
    step_of,
    type_of,
)
from spmd_compiler.ir.program import Program, outputs_of
from spmd_compiler.ir.source_lines import module_path, source_line

__all__ = [
    "PROVENANCE",
    "Program",
    "choice_of",
    "device_of",
    "halo_exchange",
    "is_backward",
    "is_op",
    "is_tensor",
    "layout_of",
    "map_arguments",
    "module_path",
    "op_name",
    "operands_of",
    "outputs_of",
    "provenance",
    "redistribute",
    "reduce_bucket",
    "result_values",
    "results_of",
    "source_line",
    "step_of",
    "type_of",
]
