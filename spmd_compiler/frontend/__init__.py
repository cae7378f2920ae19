"""Turns the user's Python into graphs, and converts the tensors that enter and leave a call.

A call under `spmd_compiler.compile` takes this path:

1. compiled_module.py and runner.py pick the executor. For `explain` and `check`, recording.py does.
2. boundary.py wraps the inputs as `Sharded` tensors, and capture.py sends the function through Dynamo.
3. graphs.py has each graph planned (graph_plans.py), and compiled by the executor. Ops between graphs run in `eager`.
4. exports.py turns the results into DTensors or plain tensors.

Under `torch.compile(backend="spmd")`, backend.py enters at step 3, with plain tensors in and out.

It may import executors, runtime and all that those may.
"""
