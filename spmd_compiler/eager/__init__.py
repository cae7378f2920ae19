"""`Sharded`, the tensor subclass that the user's code sees inside a call, and how single ops run on it.

A `Sharded` tensor (tensor.py) has the global shape and strides, and no memory. Autograd runs above it, so each rank
records the backward of a single process. Its `spmd_value` (values.py) holds this rank's shard and its layout.

An op outside a graph, such as `y = x.sin()`, takes this path:

1. torch_function.py: above autograd, plain operands are checked, and wrapped if they require grad.
2. torch_dispatch.py: below it, the op is separated from its tensors (op_calls.py). A view op ends here, as a lazy view.
3. executor.py: the mesh executor reads the operands' shards, and looks up a program for this op and these layouts.
   An in-place op gives its operand's base a new shard (writes.py).
4. op_programs.py: the first time, the op becomes a graph of its own, which is planned by the usual passes.
5. The executor runs the program: on real ranks, on simulated ones or as a dry run (the package `executors`).

The other files serve special cases: functions that are no ATen ops (special_functions.py), `.data` and addresses
(memory.py), `torch.zeros` and its like (factories.py), inputs of the user's own tensor subclass (tensor_types.py),
and `type(x)` (builtin_type.py, type_calls.py). calls.py holds the state of the current call. structures.py finds
tensors in the user's objects, and reachable_code.py the user's functions.

It may import planner and all that it may.
"""

from spmd_compiler.eager import torch_dispatch, torch_function

torch_function.install()
torch_dispatch.install()
