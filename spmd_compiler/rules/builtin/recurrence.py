"""Recurrent layers, one time step after another, so that their batch stays sharded.

The kernels of oneDNN and cuDNN hand their backward a workspace whose size is not known before they run.
"""

from functools import partial
from typing import Any

import torch

from spmd_compiler.rules.registry import Cost, Family
from spmd_compiler.torch_private import schemas, tracing
from spmd_compiler.torch_private.schemas import Op

aten = torch.ops.aten
RECURRENCE = Family("recurrence", Cost.LIBRARY_CALL)


def _step_by_step(op: Op, x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """Run ATen's own loop. Torch's decomposition leaves out the dropout between layers."""
    dtype = None
    if x.is_cpu and torch.is_autocast_enabled("cpu") and op is aten.lstm.input:
        dtype = tracing.torch_result(partial(tracing.torch_composite, op), x, *args)[0].dtype
    elif x.is_cuda and torch.is_autocast_enabled("cuda") and torch.backends.cudnn.enabled and x.dtype != torch.float64:
        dtype = torch.float16  # whatever the type of the autocast
    with tracing.without_backend("mkldnn" if x.is_cpu else "cudnn"):
        return tuple(result.to(dtype or result.dtype) for result in tracing.torch_composite(op, x, *args))


for _op in schemas.functional_overloads([aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu]):
    RECURRENCE.composite(_op)(partial(_step_by_step, _op))
