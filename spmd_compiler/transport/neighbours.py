"""Messages to chosen peers alone. NCCL's all-to-all would post a send and a receive to every rank, even empty ones."""

from collections.abc import Sequence
from typing import Any

import torch

from spmd_compiler.local import own_ops
from spmd_compiler.torch_private import cuda_graphs, point_to_point


@own_ops.define("send_receive(Tensor x, int[] readers, int[] sent, int[] owners, int[] received, str group) -> Tensor")
def send_receive(
    x: torch.Tensor, readers: list[int], sent: list[int], owners: list[int], received: list[int], group: str
) -> torch.Tensor:
    """Send consecutive parts of `x` to `readers`. The result, once awaited, holds the parts from `owners`."""
    return x.new_empty(sum(received))


def _post(
    x: torch.Tensor, readers: list[int], sent: list[int], owners: list[int], received: list[int], group: str
) -> torch.Tensor:
    result = x.new_empty(sum(received))
    if readers or owners:
        point_to_point.post_messages(group, x, readers, sent, result, owners, received)
    return result


@own_ops.define("announce(Tensor x) -> Tensor")
def announce(x: torch.Tensor, *_: Any) -> torch.Tensor:
    """Tell the other ranks if no CUDA graph is recording this run. It precedes a graph's first collective."""
    return x.new_empty(0)


def _announce(x: torch.Tensor) -> torch.Tensor:
    cuda_graphs.announce_plain_run()
    return x.new_empty(0)


for _op, _kernel in ((send_receive, _post), (announce, _announce)):
    own_ops.implement(_op, _kernel)
    torch.fx.has_side_effect(_op)
RUNTIME_OPS = (send_receive, announce)


def with_peers(counts: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the ranks whose count is not zero, and those counts."""
    return [rank for rank, count in enumerate(counts) if count], [count for count in counts if count]
