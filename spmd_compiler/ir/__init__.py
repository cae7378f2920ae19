"""The graph as the passes see it. `records.py` lists what a node can carry, and `targets.py` the nodes that we add.

It may import torch_private, options, sharding and rules.
"""

# ruff: noqa: F401 (these names are the package's interface)
from spmd_compiler.ir.messages import (
    Payload,
    halos_from,
    halos_up_to,
    insert,
    insert_start,
    insert_step,
    insert_waits,
    payload_of,
    receive_from,
    received_by,
    served_by,
    split_message,
)
from spmd_compiler.ir.nodes import (
    ancestors,
    base_of,
    choice_of,
    decision_of,
    device_of,
    fetches_halo,
    first_slot_after,
    gathers_weight,
    inherit,
    is_auxiliary,
    is_backward,
    is_op,
    is_tensor,
    layout_of,
    line_of,
    map_arguments,
    module_path,
    op_name,
    operands_of,
    reduced_layout_of,
    result_values,
    results_of,
    sends_itself,
    source_line,
    step_of,
    storage_of,
    type_of,
    value_inputs,
)
from spmd_compiler.ir.program import IOLayout, Program, outputs_of
from spmd_compiler.ir.records import (
    Decision,
    KernelChoice,
    Knowledge,
    Label,
    Limits,
    Members,
    Origin,
    Placed,
    Serves,
    SharedHalo,
    WeightMessage,
    copy_info,
    info,
    note,
    set_recomputed,
)
from spmd_compiler.ir.targets import (
    add_slices,
    convolve_interior,
    halo_exchange,
    kept_rows,
    map_slices,
    redistribute,
    reduce_bucket,
    reshape_slices,
    sent_rows,
    start,
    wait,
)
from spmd_compiler.package import current_line, is_users_file, users_line
from spmd_compiler.torch_private.node_meta import set_value, value_of
