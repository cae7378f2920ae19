"""The records that we attach to a node, and the pass that writes each.

Records are frozen, because FX shares a node's metadata with its copies. To change one, `note` a new one.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from spmd_compiler.rules.strategies import Choice, Query
from spmd_compiler.sharding.index_ranges import IndexRanges
from spmd_compiler.sharding.placements import Layout
from spmd_compiler.sharding.routes import RouteStep

_KEY = "spmd"


@dataclass(frozen=True)
class Origin:
    """Where a node comes from. `canonicalize` writes it on every node, and later passes on those that they add."""

    backward: bool = False
    user_op: str | None = None  # the op that the user called, before torch decomposed it


@dataclass(frozen=True)
class Limits:
    """What the planner may do with a node. Written by `canonicalize`, except for `movable`."""

    replicated: bool = False  # whether its operands and results must be
    opaque: bool = False  # it reads raw storage, so no rule applies
    replays: fx.Node | None = None  # the view that it repeats on a replicated base
    movable: bool = False  # whether the search may change its sharding; written by `Planner`


@dataclass(frozen=True)
class Knowledge:
    """The index ranges of an op with tensor indices or a mask. Written by `find_reaches`."""

    index_ranges: IndexRanges = ()


@dataclass(frozen=True)
class Placed:
    """How a tensor is sharded. Written by `propagate`, and by the passes that add collectives."""

    produced: Layout  # of the node's own result
    reduced: Layout  # what that is converted to at once; `insert_collectives` adds the nodes that do so


@dataclass(frozen=True)
class SharedHalo:
    """The one halo of a value from which all its readers cut theirs. Written by `widen_halos`."""

    fetched: Layout
    unpadded: Layout


@dataclass(frozen=True)
class Decision:
    """The sharding strategy of one of the user's ops. Written by `propagate`."""

    query: Query
    choice: Choice


@dataclass(frozen=True)
class Communication:
    """The change of placement that a node makes. Written by `insert_collectives` and `bucket_gradients`."""

    step: RouteStep
    memory_order: tuple[int, ...] | None = None  # in which the data is sent; by `assign_memory_formats`
    swaps: bool = False  # whether two ranks swap partial results and both reduce them; by `choose_kernels`
    holds_shard: bool = False  # whether this halo is the only copy of its operand; by `store_in_halos`


@dataclass(frozen=True)
class Serves:
    """The message that each operand of a `start`, `kept_rows` or `sent_rows` belongs to. It says which rows to take."""

    messages: tuple[fx.Node, ...]


class WeightMessage(enum.Enum):
    """Marks a message of a large sharded parameter, and its nodes in a rank's graph. Written in `stream_weights.py`."""

    GATHER = "all_gather"  # of the parameter
    SCATTER = "reduce_scatter"  # of its gradient


@dataclass(frozen=True)
class KernelChoice:
    """The function that a rank calls in place of an op.

    Written by `choose_kernels`, `assign_memory_formats`, `separate_biases`, and the passes that store a value.
    """

    function: Callable[..., Any]
    workspace_bytes: int = 0
    activated: tuple[int, ...] = ()  # the arguments to which it applies a GELU as it reads them
    absorbed: bool = False  # whether it returns its operand unchanged, since its readers compute it
    stored: bool = False  # whether Inductor stores a result that it would otherwise fuse; `function` may be the op
    channels_last: bool = False  # whether its result is always channels-last
    adds_bias: bool = False  # whether it ends by adding a bias, which the backward adds again


Members = tuple[tuple[str, str, str], ...]


@dataclass(frozen=True)
class Label:
    """What a profile calls a collective in a rank's graph, and its wait. Written by `localize`."""

    members: Members  # the kind, module and line of each message that it sends, the leader's first
    number: int | None = None  # among the collectives of a compiled forward or backward


@dataclass(frozen=True)
class NodeInfo:
    origin: Origin = Origin()
    limits: Limits = Limits()
    knowledge: Knowledge = Knowledge()
    placed: Placed | None = None
    shared_halo: SharedHalo | None = None
    decision: Decision | None = None
    communication: Communication | None = None
    serves: Serves | None = None
    weight_message: WeightMessage | None = None
    kernel: KernelChoice | None = None
    label: Label | None = None
    recomputed: bool = False  # whether the backward computes it again; written by `rematerialize`


Record = (
    Origin
    | Limits
    | Knowledge
    | Placed
    | SharedHalo
    | Decision
    | Communication
    | Serves
    | WeightMessage
    | KernelChoice
    | Label
)
_FIELDS = {
    Origin: "origin",
    Limits: "limits",
    Knowledge: "knowledge",
    Placed: "placed",
    SharedHalo: "shared_halo",
    Decision: "decision",
    Communication: "communication",
    Serves: "serves",
    WeightMessage: "weight_message",
    KernelChoice: "kernel",
    Label: "label",
}
_NOTHING = NodeInfo()


def info(node: fx.Node) -> NodeInfo:
    return node.meta.get(_KEY, _NOTHING)


def note(node: fx.Node, *records: Record) -> None:
    """Attach records to a node. Each replaces the one of its type."""
    changes: dict[str, Any] = {_FIELDS[type(record)]: record for record in records}
    node.meta[_KEY] = NodeInfo(**vars(info(node)) | changes)


def copy_info(node: fx.Node, source: fx.Node) -> None:
    node.meta[_KEY] = info(source)


def set_recomputed(node: fx.Node, recomputed: bool) -> None:
    if recomputed != info(node).recomputed:
        node.meta[_KEY] = replace(info(node), recomputed=recomputed)
