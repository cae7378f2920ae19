"""The choice of which Triton kernels Inductor launches together, as one combo kernel.

Inductor's own choice joins kernels of any size from all over a graph. That allocates large results long before their
use, with no limit in torch 2.11, and makes a large kernel share its block size and registers. The kernels that sharding
adds are all small: they pack messages, merge statistics and fill buckets. So only small ones are joined here.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch._inductor.config

SMALL = 1 << 20  # elements that a kernel loops over. An H100 needs less time for those than the host for a launch.
MAX_EARLY = 4 * SMALL  # elements of all kernels that are moved earlier at one time; it bounds the extra memory
MAX_MEMBERS = 16


def small_kernel_settings() -> dict[str, Any]:
    """Return the Inductor options for combo kernels. Its check of peak memory, which torch 2.11 lacks, is left off."""
    check = "combo_kernel_peak_memory_pct_threshold"
    return {"combo_kernels": True, **({check: None} if hasattr(torch._inductor.config, check) else {})}


@contextlib.contextmanager
def combining_small_kernels() -> Iterator[None]:
    """Replace Inductor's grouping of combo kernels, which raises peak memory, with `_groups`."""
    from torch._inductor.scheduler import ForeachKernelSchedulerNode as Combo

    before = Combo.group_algorithm_for_combo_kernels
    Combo.set_group_algorithm_for_combo_kernels(_groups)
    try:
        yield
    finally:
        Combo.set_group_algorithm_for_combo_kernels(before)


def _groups(scheduler: Any) -> list[list[Any]]:
    """Group each small kernel with the later small kernels of its kind whose operands are ready by then."""
    from torch._inductor.scheduler import ForeachKernelSchedulerNode as Combo
    from torch._inductor.utils import is_wait

    nodes = scheduler.nodes
    allowed = {node for group in Combo._default_group_nodes_for_combo_kernels(scheduler) for node in group}
    candidates = Combo.combinable_nodes([node for node in nodes if node in allowed])
    pending = {node: size for node in candidates if (size := _size(node)) <= SMALL}
    unwritten = {name for node in nodes for name in node.get_buffer_names()}

    def is_ready(node: Any) -> bool:
        return not any(each.name in unwritten for each in node.unmet_dependencies)

    groups: list[list[Any]] = []
    early: dict[Any, float] = {}
    for node, following in itertools.pairwise(nodes):
        group = [node]
        early.pop(node, None)
        if pending.pop(node, None) is not None:
            if is_wait(following.node) and is_ready(following):  # so small a kernel cannot hide a message's latency
                unwritten.difference_update(following.get_buffer_names())
            room: float = MAX_EARLY - sum(early.values())
            for other, size in pending.items():
                if size <= room and len(group) < MAX_MEMBERS and _kind(other) == _kind(node) and is_ready(other):
                    group.append(other)
                    room -= size
            early.update((other, pending.pop(other)) for other in group[1:])
            groups.append(group)
        unwritten.difference_update(name for each in group for name in each.get_buffer_names())
    return groups


def _size(node: Any) -> float:
    """Count the elements that a kernel loops over. Return infinity if it cannot be combined, as a scan or a sort."""
    from torch._inductor import ir

    count: Any = math.prod(node.group[1])
    is_plain = all(
        isinstance(getattr(each.node, "data", None), ir.Pointwise | ir.Reduction) for each in node.get_nodes()
    )
    return int(count) if is_plain and count.is_number else math.inf


def _kind(node: Any) -> object:
    """Return a key that is equal for kernels that may be combined. Reductions share block sizes, so need one shape."""
    return node.group if node.is_reduction() else node.get_device()
