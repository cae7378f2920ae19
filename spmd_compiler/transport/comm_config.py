"""What a rank's program must know of the process groups that carry its messages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Nodes:
    """The groups with which gradients are summed within each node first."""

    size: int  # ranks in each
    within: str
    across: str  # of the ranks that have the same place in their nodes

    @classmethod
    def imagined(cls, ranks: int, size: int) -> Nodes:
        """Name the groups without creating them, each by an axis of the grid of nodes and their ranks."""
        return cls(size, f"1 of {ranks // size},{size}", f"0 of {ranks // size},{size}")


@dataclass(frozen=True)
class CommConfig:
    groups: Mapping[tuple[int, ...], str]  # by the mesh axes that they span: each axis, and all if there is one
    point_to_point: tuple[str, ...] = ()  # device types on which a rank posts only to the peers that it has data for
    # A second group of all ranks, for gradients. It exists only if NCCL starts kernels in the order of their launch.
    # Otherwise no two groups may have messages in flight at once.
    gradient_group: str | None = None
    staging: torch.device | None = None  # where all tensors go to be sent, if the groups send from one device alone
    captured: bool = False  # whether CUDA graphs may record the program
    nodes: Nodes | None = None  # never on NCCL, whose own all-reduce knows the nodes
    independent_groups: bool = False  # whether any may have messages in flight at once, as gloo's may
    relative: bool = False  # whether all-to-alls name no rank, so that inner ranks have one graph

    def over_network(self, nodes: Nodes | None) -> CommConfig:
        """Adapt to gloo between nodes, where its all-to-all often uses only one direction of a link at a time."""
        return replace(self, point_to_point=("cpu",), nodes=nodes, independent_groups=True)

    def serializes_groups(self, device: torch.device) -> bool:
        """Tell whether a message on this device must have arrived before one starts on another group."""
        return device.type in self.point_to_point and not (self.gradient_group or self.independent_groups)

    def gradient_groups(self, mesh: tuple[int, ...], device: torch.device) -> list[str]:
        """Return the groups over which a sum over the whole mesh runs, one after the other."""
        if self.gradient_group and device.type == "cuda":
            return [self.gradient_group]
        if (every_axis := tuple(range(len(mesh)))) in self.groups:
            return [self.groups[every_axis]]
        return [self.groups[axis,] for axis in every_axis if mesh[axis] > 1]

    @classmethod
    def imagined(cls, mesh: tuple[int, ...], for_gpus: bool) -> CommConfig:
        """Make a configuration without process groups. Each group is named by the axes that it spans."""
        every_axis = tuple(range(len(mesh)))
        groups = {axes: ",".join(map(str, axes)) for axes in [*((axis,) for axis in every_axis), every_axis]}
        return cls(groups, ("cpu", "cuda", "meta") if for_gpus else ())
