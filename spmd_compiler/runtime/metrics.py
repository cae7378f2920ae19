"""Makes torchmetrics and MONAI's metrics count each sample once.

Both gather their states from all ranks, and take each rank for one with samples of its own. The ranks of a mesh share
theirs, so only the first of each mesh may count.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.signatures import Signature
from spmd_compiler.runtime.world import join_world
from spmd_compiler.torch_private import distributed, pytree

_latest: RankChecker | None = None  # of the mesh that this rank has last worked on


def note_mesh(checker: RankChecker) -> None:
    """Note that the ranks of this mesh share their samples from now on."""
    global _latest
    _latest = checker
    for name, patch in (("torchmetrics.metric", _patch_torchmetrics), ("monai.metrics.metric", _patch_monai)):
        if name in sys.modules:
            patch(sys.modules[name])


def whole(x: Any) -> Any:
    """Return a DTensor as a plain copy, which a collective may overwrite."""
    return x.full_tensor().as_subclass(torch.Tensor).clone() if isinstance(x, DTensor) else x


def _ranks_that_count(states: Sequence[Any]) -> list[int] | None:
    """Return each mesh's first rank. Return None if a mesh's states differ, as when each rank adds its own shard."""
    if _latest is None or _latest.peers.group is not torch.distributed.group.WORLD or distributed.is_fake_world():
        return None
    sums = [sum(_checksum(x) for x in pytree.tree_leaves(state) if torch.is_tensor(x)) for state in states]

    def choose(signatures: dict[int, Signature]) -> list[int] | None:
        pairs = [(each["sums"], signatures[each["first"]]["sums"]) for each in signatures.values()]
        are_equal = all(len(own) == len(first) and np.allclose(own, first, 1e-6, 0, True) for own, first in pairs)
        return sorted({each["first"] for each in signatures.values()}) if are_equal else None

    signature = {"call": "a metric's sync", "first": _latest.peers.members[0], "sums": sums}
    return join_world().checker_of(None).exchange(signature, choose)


def _checksum(x: torch.Tensor) -> float:
    if isinstance(x, DTensor):
        return 0.0  # it is one tensor for all its ranks
    values = x.detach().to_dense().flatten().cpu().to(torch.complex128 if x.is_complex() else torch.float64).abs()
    return values.nan_to_num(1, 2).dot(torch.linspace(1, 2, len(values), dtype=torch.float64, device="cpu")).item()


@functools.cache
def _patch_torchmetrics(module: Any) -> None:
    original = module.Metric.sync

    @functools.wraps(original)
    def sync(
        metric: Any,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        is_default = dist_sync_fn is None and process_group is None and metric.process_group is None
        will_sync = should_sync and (distributed_available or metric.distributed_available_fn)()
        if is_default and will_sync and (ranks := _ranks_that_count(list(metric.metric_state.values()))):

            def dist_sync_fn(state: torch.Tensor, group: Any) -> list[torch.Tensor]:
                parts = module.gather_all_tensors(whole(state)) if len(ranks) > 1 else {ranks[0]: state}
                return [parts[rank] for rank in ranks]

        original(metric, dist_sync_fn, process_group, should_sync, distributed_available)

    module.Metric.sync = sync


@functools.cache
def _patch_monai(module: Any) -> None:
    original = module.evenly_divisible_all_gather

    def gather(data: torch.Tensor, concat: bool) -> torch.Tensor:
        if not (ranks := _ranks_that_count([data])):
            return original(data, concat)
        parts = original(whole(data), concat=False) if len(ranks) > 1 else whole(data)
        return torch.cat([parts[rank] for rank in ranks]) if isinstance(parts, list) else parts

    module.evenly_divisible_all_gather = gather
