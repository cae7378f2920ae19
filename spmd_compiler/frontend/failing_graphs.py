"""Keeps the writes that come before an op that raises inside a graph, as for an index that is out of range.

A compiled graph writes its inputs in no fixed order, and mostly at its end. So if it raises on all ranks, the inputs
get their old values back, and the graph runs again op by op, up to the same error.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.eager.executor import Executor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.aliasing import running_statistics
from spmd_compiler.frontend.constant_indices import called_name
from spmd_compiler.torch_private import dynamo

# Ops that raise for some values. On a GPU, those of the second kind make it unusable, which loses all writes.
_CHECKED_ON_HOST = re.compile("linalg|cholesky|inverse|solve")
_CHECKED_BY_KERNEL = re.compile("assert|binary_cross_entropy$|multinomial|bernoulli|^normal$")
_CHECK_INTEGERS = re.compile("[gs]etitem|index|gather|scatter|embedding|take|one_hot|nll|entropy|div|mod|rem")


def may_raise(node: fx.Node) -> bool:
    name, namespace = called_name(node), getattr(node.target, "__module__", None) or ""
    is_custom = namespace.startswith("torch._ops.") and not namespace.endswith(("aten", "prims", "higher_order"))
    if is_custom or _CHECKED_ON_HOST.search(name):
        return True
    operands = [x for x in map(dynamo.traced_value, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    has_integers = any(x.dtype in (torch.int32, torch.int64) for x in operands)
    is_checked = _CHECKED_BY_KERNEL.search(name) or (has_integers and _CHECK_INTEGERS.search(name))
    return bool(is_checked) and all(x.is_cpu for x in operands)


def written_inputs(module: fx.GraphModule) -> list[int]:
    values = enumerate(map(dynamo.traced_value, module.graph.find_nodes(op="placeholder")))
    written = {at for at, x in values if isinstance(x, torch.Tensor) and dynamo.was_written(x)}
    return sorted(written.union(running_statistics(module.graph)))


def inputs_at_risk(module: fx.GraphModule) -> list[int]:
    """Return the positions of the inputs that a Dynamo graph writes, if any of its ops may raise."""
    return written_inputs(module) if any(may_raise(node) for node in dynamo.nodes_in(module)) else []


def keeping_writes(
    compiled: Callable[[], Any], op_by_op: Callable[[], Any], written: Sequence[torch.Tensor], executor: Executor
) -> Any:
    """Return `compiled()`. If that raises, restore the tensors `written`, and let `op_by_op` raise."""
    plain = [x for x in written if not isinstance(x, Sharded)]  # the others are written after the graph
    before, is_common = [x.detach().clone() for x in plain], executor.watch_failures()
    try:
        return compiled()
    except Exception as error:
        if (
            isinstance(error, SpmdError | torch.OutOfMemoryError)
            or dynamo.is_control_flow(error)
            or not is_common(error)
        ):
            raise
        for x, old in zip(plain, before):
            x.data.copy_(old)
        op_by_op()
        raise
