"""A rank's coordinate in a mesh, with its process groups there."""

from dataclasses import dataclass, field

import torch.distributed as dist

from spmd_compiler.transport.comm_config import CommConfig

Groups = dict[tuple[int, ...], dist.ProcessGroup]
"""By the mesh axes that they span."""


@dataclass(frozen=True)
class MeshPosition:
    shape: tuple[int, ...]
    coordinate: tuple[int, ...]
    groups: Groups
    comm_config: CommConfig = field(default_factory=lambda: CommConfig({}))
    gradient_group: dist.ProcessGroup | None = None
    node_groups: tuple[dist.ProcessGroup, ...] = ()

    @property
    def every_group(self) -> list[dist.ProcessGroup]:
        return list(dict.fromkeys([*self.groups.values(), *filter(None, [self.gradient_group]), *self.node_groups]))
