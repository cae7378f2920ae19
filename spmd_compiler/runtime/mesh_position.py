"""A rank's coordinate in a mesh, with its process groups there."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch.distributed as dist

from spmd_compiler.transport.wiring import Wiring

Groups = dict[tuple[int, ...], dist.ProcessGroup]
"""By the mesh axes that they span."""


@dataclass(frozen=True)
class MeshPosition:
    shape: tuple[int, ...]
    coordinate: tuple[int, ...]
    groups: Groups
    wiring: Wiring = field(default_factory=lambda: Wiring({}))
    gradient_group: dist.ProcessGroup | None = None
    node_groups: tuple[dist.ProcessGroup, ...] = ()

    @property
    def every_group(self) -> list[dist.ProcessGroup]:
        return list(dict.fromkeys([*self.groups.values(), *filter(None, [self.gradient_group]), *self.node_groups]))
