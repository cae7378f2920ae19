"""Everything of ours that a node can carry, and which pass writes it.

Records are frozen, because FX shares a node's metadata with its copies. To change one, `note` a new one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from spmd_compiler.rules.strategies import Choice, Query
from spmd_compiler.sharding.placements import Layout
from spmd_compiler.sharding.reach import Reaches
from spmd_compiler.sharding.routes import RouteStep

_KEY = "spmd"
OF_WEIGHTS = "weights"  # the `user_op` of the messages that `mark_weight_messages` finds


@dataclass(frozen=True)
class Origin:
    """On every node. Written by `canonicalize`; later passes give it to the nodes that they add."""

    backward: bool = False
    user_op: str | None = None  # the op that the user called, before torch decomposed it


@dataclass(frozen=True)
class Limits:
    """What the planner may do with a node. Written by `canonicalize`, except for `movable`."""

    whole: bool = False  # its operands and results are never split
    opaque: bool = False  # it reads raw storage, so no rule applies
    replays: fx.Node | None = None  # the view that it repeats on a whole base
    movable: bool = False  # whether the search may change its split; written by `Planner`


@dataclass(frozen=True)
class Knowledge:
    """On ops with tensor indices or a mask. Written by `find_reaches`."""

    reaches: Reaches = ()


@dataclass(frozen=True)
class Placed:
    """On every tensor. Written by `propagate`, and by the passes that add collectives."""

    produced: Layout  # how the node's own result lies
    settled: Layout  # what that is turned into at once; `insert_collectives` adds the nodes that do so


@dataclass(frozen=True)
class Decision:
    """On every op of the user's. Written by `propagate`."""

    query: Query
    choice: Choice


@dataclass(frozen=True)
class Ride:
    """How a message travels in the all-to-all of another."""

    carrier: fx.Node
    sources: tuple[fx.Node, ...] = ()  # of a halo with an earlier carrier: the tensors whose strips are sent
    summed_through: tuple[fx.Node, ...] = ()  # if the carrier depends on this message: it, and the nodes between


@dataclass(frozen=True)
class Communication:
    """On every change of placement. Written by `insert_collectives` and `bucket_gradients`."""

    step: RouteStep
    wire_order: tuple[int, ...] | None = None  # of dimensions in memory; by `choose_kernels` or `arrange_convolutions`
    swaps: bool = False  # whether two ranks trade terms and both reduce them; by `choose_kernels`
    ride: Ride | None = None  # by `merge_rounds`
    overlaps: bool = False  # whether a convolution runs while this halo travels; by `split_interior`
    holds_shard: bool = False  # whether this halo is the only copy of its operand; by `store_in_halos`


@dataclass(frozen=True)
class KernelChoice:
    """On ops that a rank runs in another form. Written by `choose_kernels` and `arrange_convolutions`."""

    function: Callable[..., Any]
    workspace_bytes: int = 0
    activated: tuple[int, ...] = ()  # the arguments whose GELU it takes on the way
    absorbed: bool = False  # whether it hands its operand on, and its readers compute it
    stored: bool = False  # whether it has Inductor store a result that loops would otherwise compute


@dataclass(frozen=True)
class NodeInfo:
    origin: Origin = Origin()
    limits: Limits = Limits()
    knowledge: Knowledge = Knowledge()
    placed: Placed | None = None
    decision: Decision | None = None
    communication: Communication | None = None
    kernel: KernelChoice | None = None
    recomputed: bool = False  # whether the backward computes it again; written by `rematerialize`


Record = Origin | Limits | Knowledge | Placed | Decision | Communication | KernelChoice
_FIELDS = {
    Origin: "origin",
    Limits: "limits",
    Knowledge: "knowledge",
    Placed: "placed",
    Decision: "decision",
    Communication: "communication",
    KernelChoice: "kernel",
}
_NOTHING = NodeInfo()


def info(node: fx.Node) -> NodeInfo:
    return node.meta.get(_KEY, _NOTHING)


def note(node: fx.Node, *records: Record) -> None:
    """Each record replaces the one of its type."""
    changes: dict[str, Any] = {_FIELDS[type(record)]: record for record in records}
    node.meta[_KEY] = NodeInfo(**vars(info(node)) | changes)


def set_recomputed(node: fx.Node, recomputed: bool) -> None:
    if recomputed != info(node).recomputed:
        node.meta[_KEY] = replace(info(node), recomputed=recomputed)
