"""Which links a message crosses, and how long it takes on them. Ranks fill the nodes in the mesh's row-major order."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from spmd_compiler.options.machines import Machine
from spmd_compiler.sharding.placements import Overlap, Shard, TensorType
from spmd_compiler.sharding.routes import RouteStep, exchange_of, gathers_pairwise, ring_passes, sent_bytes_by_rank

POINT_TO_POINT = "point_to_point"  # in each step a rank has one peer, but not its neighbour
BETWEEN_NEIGHBOURS = ("halo", "ring", POINT_TO_POINT)
# From NCCL's src/graph/paths.cc: the bytes a second that it expects of a channel, and the peers that can share one.
CHANNEL_BANDWIDTH, PEERS_PER_CHANNEL, CHANNELS = 14e9, 8, 32


@dataclass(frozen=True)
class Group:
    """The ranks that share a message: `size` of them, `stride` apart. Such groups make up all `ranks`."""

    size: int
    stride: int
    ranks: int

    @classmethod
    def along(cls, mesh: tuple[int, ...], axes: tuple[int, ...]) -> Group:
        """Return the group that spans these mesh axes, which must follow each other."""
        return cls(math.prod(mesh[axis] for axis in axes), math.prod(mesh[axes[-1] + 1 :]), math.prod(mesh))

    @property
    def places(self) -> np.ndarray:
        """Each rank's position in its group."""
        return np.arange(self.ranks) // self.stride % self.size


@dataclass(frozen=True, eq=False)
class Price:
    latency: float
    wire: float  # seconds for each byte that the busiest rank hands over
    by_node: np.ndarray | None = None  # for each such byte, those that each node sends to others

    def seconds(self, size: float, machine: Machine) -> float:
        """Return the time to pack, send and unpack `size` bytes."""
        return self.latency + size * self.wire + 4 * size / machine.memory_bandwidth


@lru_cache(maxsize=4096)
def price(kind: str, group: Group, machine: Machine) -> Price:
    """Price a message in which all ranks send equally much. A halo is taken to go to both neighbours."""
    if not _crosses(group, machine):
        return Price(_latency(kind, group, machine), ring_passes(kind, group.size) / machine.link_bandwidth)
    sent = np.full(group.ranks, ring_passes(kind, group.size))
    return _priced(kind, group, machine, sent, _share_leaving(kind, group, machine), _share_of_peer(kind, group))


def step_price(kind: str, tensor: TensorType, step: RouteStep, mesh: tuple[int, ...], machine: Machine) -> Price:
    """Price a change of placement that is sent as `kind`, with each rank's true bytes and peers."""
    group = Group.along(mesh, (step.axis,))
    return _step_price(kind, tensor, step, mesh, machine) if _crosses(group, machine) else price(kind, group, machine)


@lru_cache(maxsize=1024)
def _step_price(kind: str, tensor: TensorType, step: RouteStep, mesh: tuple[int, ...], machine: Machine) -> Price:
    group, sent = Group.along(mesh, (step.axis,)), sent_bytes_by_rank(tensor, step, mesh).ravel()
    if kind == "all_gather" and isinstance(step.before, Shard) and gathers_pairwise(step.before):
        kind = "all_to_all"
    if kind == "halo":
        shares = _shares_of_rows(step, group, machine)
    else:
        shares = _share_leaving(kind, group, machine), _share_of_peer(kind, group)
    return _priced(kind, group, machine, ring_passes(kind, group.size) * sent / max(sent.max(), 1), *shares)


@lru_cache(maxsize=256)
def bucket_price(ranks: int, machine: Machine) -> Price:
    """Price a sum over all ranks. NCCL's rings use every link of a node; on gloo we reduce within it first."""
    if machine.has_gpus or not (size := machine.equal_nodes(ranks)):
        return price("all_reduce", Group(ranks, 1, ranks), machine)
    within = price("all_reduce", Group(size, 1, ranks), machine)  # as a reduce-scatter and an all-gather
    between = price("all_reduce", Group(ranks // size, size, ranks), machine)
    assert between.by_node is not None
    return Price(2 * within.latency + between.latency, within.wire + between.wire / size, between.by_node / size)


def _priced(kind: str, group: Group, machine: Machine, sent: np.ndarray, leaving: np.ndarray, of_peer: float) -> Price:
    """Price a message between nodes. A node's ranks share its links, and one rank's message takes only one."""
    assert machine.ranks_per_node and machine.network_bandwidth
    outgoing = sent * leaving
    by_node = np.add.reduceat(outgoing, np.arange(0, group.ranks, machine.ranks_per_node))
    between = max(by_node.max() / (machine.network_links or 1), outgoing.max()) / machine.network_bandwidth
    wire = max(between, (sent - outgoing).max() / machine.link_bandwidth)
    if machine.has_gpus:
        wire = max(wire, of_peer / (channels_per_peer(group.size, machine.network_bandwidth) * CHANNEL_BANDWIDTH))
    return Price(_latency(kind, group, machine), float(wire), by_node)


def channels_per_peer(ranks: int, network_bandwidth: float) -> int:
    """Count NCCL's channels for a send, if the communicator spans nodes. Every peer gets as few as the worst.

    It takes enough to fill a link of the network, and then halves them until all peers could send at once.
    """
    channels = 1 << (math.ceil(network_bandwidth / CHANNEL_BANDWIDTH) - 1).bit_length()
    while channels > 1 and channels * math.ceil(ranks / PEERS_PER_CHANNEL) > CHANNELS:
        channels //= 2
    return channels


def _share_of_peer(kind: str, group: Group) -> float:
    """Return one peer's share of what the busiest rank sends point to point. Collectives use all channels."""
    peers = {"ring": 1, POINT_TO_POINT: 1, "halo": min(group.size - 1, 2), "all_to_all": group.size - 1}.get(kind)
    return 1 / peers if peers else 0


def _latency(kind: str, group: Group, machine: Machine) -> float:
    """Return a latency that grows as the depth of a tree, except where a rank posts to its neighbours alone."""
    near = _fewest_together(group, machine.ranks_per_node)
    far = machine.latency if machine.network_latency is None else machine.network_latency
    if machine.posts_to_peers(group.ranks) and kind in BETWEEN_NEIGHBOURS:
        return far if near < group.size else machine.latency
    return machine.latency * math.log2(near) + far * math.log2(group.size / near)


def _crosses(group: Group, machine: Machine) -> bool:
    return _fewest_together(group, machine.ranks_per_node) < group.size


@lru_cache(maxsize=4096)
def _fewest_together(group: Group, per_node: int | None) -> int:
    return int(_together(group, per_node).min()) if per_node else group.size


def _together(group: Group, per_node: int) -> np.ndarray:
    """Count, for each rank, the ranks of its group that are in its node."""
    places, seats = group.places, np.arange(group.ranks) % per_node
    before = np.minimum(places, seats // group.stride)
    return before + 1 + np.minimum(group.size - 1 - places, (per_node - 1 - seats) // group.stride)


def _is_elsewhere(group: Group, per_node: int, distance: int | np.ndarray) -> np.ndarray:
    """Tell, for each rank, whether the one so many places further is in another node."""
    ranks = np.arange(group.ranks)
    return (ranks + distance * group.stride) // per_node != ranks // per_node


def _share_leaving(kind: str, group: Group, machine: Machine) -> np.ndarray:
    """Return, for each rank, the share of what it sends that leaves its node."""
    per_node = machine.ranks_per_node
    assert per_node
    places, together = group.places, _together(group, per_node)
    if kind in ("all_to_all", POINT_TO_POINT):
        return (group.size - together) / (group.size - 1)
    if kind == "halo":
        sides = (_is_elsewhere(group, per_node, way) & (places != end) for way, end in ((-1, 0), (1, group.size - 1)))
        return sum(side / min(group.size - 1, 2) for side in sides)  # type: ignore[return-value]
    if machine.has_gpus and kind != "ring":  # NCCL runs several rings, and each leaves the node from another rank
        return (together < group.size) / together
    return 1.0 * _is_elsewhere(group, per_node, (places + 1) % group.size - places)


def _shares_of_rows(step: RouteStep, group: Group, machine: Machine) -> tuple[np.ndarray, float]:
    """Compute `_share_leaving` and `_share_of_peer` for a halo, whose peers may be anywhere on the axis."""
    exchange, per_node = exchange_of(step.before, step.after), machine.ranks_per_node
    assert exchange and per_node
    sent = np.zeros(group.size)
    by_pair: Counter[tuple[int, int]] = Counter()
    nearby: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(group.size))  # by distance: each sender's rows
    for reader, pieces in enumerate(exchange.pieces):
        for piece in pieces:
            if piece.owner is not None and piece.owner != reader:
                sender, peer = (reader, piece.owner) if isinstance(step.before, Overlap) else (piece.owner, reader)
                sent[sender] += len(piece.rows)
                by_pair[sender, peer] += len(piece.rows)
                if abs(peer - sender) * group.stride < per_node:
                    nearby[peer - sender][sender] += len(piece.rows)
    places = group.places
    staying = sum(rows[places] * ~_is_elsewhere(group, per_node, distance) for distance, rows in nearby.items())
    return 1 - staying / np.maximum(sent, 1)[places], max(by_pair.values(), default=0) / max(sent.max(), 1)
