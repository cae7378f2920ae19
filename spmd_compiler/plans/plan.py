"""A partitioned program as plain data, for people and tests to read."""

from dataclasses import dataclass, field

from spmd_compiler.cost.whole_tensors import Whole
from spmd_compiler.ir.fallbacks import Fallback
from spmd_compiler.options.machines import Machine
from spmd_compiler.plans.halo_formulas import HaloSize


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    placements: tuple[str, ...]  # one for each mesh axis
    phase: str  # "forward" or "backward"
    module: str
    source: str
    recomputed: bool


@dataclass(frozen=True)
class Collective:
    node: str
    kind: str  # "halo", "ring", "all_to_all", "all_gather", "all_reduce", "reduce_scatter" or "broadcast"
    axes: tuple[int, ...]
    bytes: int  # that the busiest rank hands over for other ranks
    phase: str
    carrier: str | None = None  # the leader of the coalesced collective that sends it, if that is another node


@dataclass(frozen=True)
class Move:
    """A value that the user or the cost model has placed."""

    node: str
    source: str
    placements: tuple[str, ...]
    pinned: bool  # by the user


@dataclass(frozen=True)
class MemorySample:
    node: str
    phase: str
    bytes: int


@dataclass(frozen=True)
class CacheFigures:
    hits: int
    misses: int


@dataclass(frozen=True)
class Segment:
    """A part of a call that is not one graph. The names of its nodes start with its number and a colon."""

    kind: str  # "graph", or "eager" for ops that run one at a time
    source: str  # where it starts
    ops: int


@dataclass(frozen=True)
class Break:
    source: str
    reason: str  # in Dynamo's words


@dataclass(frozen=True)
class PlanData:
    """The fields of a `Plan`, which report.py extends with its text."""

    mesh: tuple[int, ...]
    input_shape: tuple[int, ...]  # of the main input
    shard: tuple[int | None, ...]
    moves: tuple[Move, ...]
    machine: Machine
    peak_bytes_per_rank: int
    peak_bytes_one_device: int
    trained_bytes: int  # of the weights that get a gradient
    compute_seconds: float
    communication_seconds: float
    balance: float
    cache: CacheFigures
    fallbacks: tuple[Fallback, ...]
    collectives: tuple[Collective, ...]
    sent_bytes_by_rank: tuple[int, ...]
    halos: tuple[HaloSize, ...]
    nodes: tuple[Node, ...]
    memory: tuple[MemorySample, ...]
    segments: tuple[Segment, ...] = ()  # in the order of the forward; empty for a model that is one graph
    breaks: tuple[Break, ...] = ()
    whole: tuple[Whole, ...] = ()  # the tensors of which a rank holds all, if a tenth of its peak or more
    trained_bytes_per_rank: int = 0
    optimizer_bytes: int = 0  # of the optimizer's state on a rank, as far as the peaks include it
    hidden_seconds: float = 0.0  # of `communication_seconds`, those during which a rank computes
    exposed_seconds: float = field(init=False)  # the others
    network_bytes_by_node: tuple[int, ...] = ()  # that each sends to other nodes, if the machine has nodes
    host_seconds: float = 0.0  # to launch a step on a GPU, which works meanwhile
    peak_bytes_with_adam: int = 0  # on a rank, with Adam's state and update, whatever optimizer the other peaks count

    def __post_init__(self) -> None:
        object.__setattr__(self, "exposed_seconds", max(self.communication_seconds - self.hidden_seconds, 0.0))
