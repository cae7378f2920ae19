"""Searches for the cheapest way to shard a graph. The search is deterministic, so every rank finds the same.

Planning every mesh and split would take too long. So each dimension of the main input is planned once, on two ranks,
and these probes are extrapolated to rank the candidates. The best few are planned in full. Then the winner is tried
with moves: redistributions at the points where its shards get thin, as they do after much downsampling.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import sympy
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import overlap, timing, topology
from spmd_compiler.cost.memory import global_bytes, peak_bytes
from spmd_compiler.cost.whole_tensors import has_undivided_activation
from spmd_compiler.ir.fallbacks import find_fallbacks
from spmd_compiler.options.machines import Machine
from spmd_compiler.options.parse import MAX_AXES
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_dims
from spmd_compiler.sharding.placements import Halo, Shard
from spmd_compiler.sharding.routes import exchange_of
from spmd_compiler.torch_private import node_meta

PLANNED_IN_FULL = 3
CLOSE = 1.1  # estimates within this factor of the best may be in the wrong order
COLOURS = 4  # so few channels are not worth a probe
THIN_STAGES = 2  # that are tried on each axis
Price = tuple[float, ...]  # compared in order: fallbacks, memory beyond the machine's, seconds


@dataclass(frozen=True)
class Split:
    """The decisions from which propagation derives all layouts of a graph."""

    mesh: tuple[int, ...]
    dims: tuple[int, ...] | None = None  # of the main input, by mesh axis; None leaves all inputs as they arrive
    moves: tuple[tuple[str, tuple[int, ...]], ...] = ()  # values that are redistributed: a node's name, and its dims
    is_probe: bool = False  # on a mesh of its own, which the user's pins do not suit
    from_weight: bool = False  # whether `dims` are those of the trainable input instead


@dataclass(frozen=True)
class _Probe:
    """The work and the messages that result from splitting one dimension of the main input between two ranks."""

    work: dict[Hashable, tuple[float, int]]  # by the user's op: seconds on one device, and the extent that is split
    messages: Counter[str]
    bytes: Counter[str]
    fallbacks: float
    launches: int
    results: dict[Hashable, int]  # by the user's op in the forward: the bytes of its largest result on one device


@dataclass(frozen=True)
class _Outcome:
    """The result of planning a split in full."""

    price: Price
    moves: list[list[Split]]  # by axis: the same with a move, where one may pay


class Search:
    """Finds the best mesh and split for a main input of `shape`. `plan` makes the program of a candidate."""

    def __init__(self, plan: Callable[[Split], ir.Program], shape: tuple[int, ...], machine: Machine) -> None:
        self.plan, self.machine = plan, machine
        self._outcomes: dict[Split, _Outcome] = {}
        # Ties go to the earliest: the batch, then the long and the late dimensions.
        order = sorted(range(len(shape)), key=lambda dim: (dim != 0, dim == 1, -shape[dim], -dim))
        self.dims = [dim for dim in order if shape[dim] > (COLOURS if dim == 1 and len(shape) > 2 else 1)]
        self.dims = self.dims or [dim for dim in order if shape[dim] > 1]

    def best_mesh(self, ranks: int, axes: int | None = None) -> tuple[int, ...]:
        """Return the best mesh of `ranks`. `axes` is the number of axes that the user's pins require, if any."""
        ranked = self._ranked(self._splits_of(ranks, axes))
        if len(ranked) < 2 or not self.dims:
            return ranked[0].mesh if ranked else (ranks, *[1] * ((axes or 1) - 1))
        best = min(self._shortlist(ranked), key=self._price)
        if axes or any(self._price(best)[:-1]):
            # The probes see neither pins nor memory, nor the fallbacks that only several axes together cause.
            patterns = {tuple(size > 1 for size in split.mesh): split for split in reversed(ranked)}
            best = min([best, *patterns.values()], key=self._price)
        return best.mesh

    def leanest(self, ranks: int, axes: int | None = None) -> list[Split]:
        """Return the splits of `ranks`, from the one that is estimated to need least memory."""
        return sorted(self._splits_of(ranks, axes), key=self._estimate_bytes)

    def _estimate_bytes(self, split: Split) -> float:
        """Estimate from the probes the bytes of all results and messages on a rank."""
        cuts = [(self._probes[dim], ranks) for dim, ranks in zip(split.dims or (), split.mesh) if dim != NO_DIM]
        total = 0.0
        for key, size in self._probes[self.dims[0]].results.items():
            extents = ((probe.work.get(key, (0, 1))[1], ranks) for probe, ranks in cuts)
            total += size * math.prod(math.ceil(extent / ranks) / extent for extent, ranks in extents)
        for probe, ranks in cuts:
            total += (probe.bytes.total() + probe.bytes["halo"] * (ranks > 2)) * ranks / math.prod(split.mesh)
        return total

    def _splits_of(self, ranks: int, axes: int | None) -> Iterator[Split]:
        """Yield a split for each way to divide `ranks` among the main input's dimensions."""
        for factors in factorizations(ranks, len(self.dims)):
            cuts = sorted((dim, factor) for dim, factor in zip(self.dims, factors) if factor > 1)
            if 0 < len(cuts) <= (axes or MAX_AXES):
                cuts += [(NO_DIM, 1)] * ((axes or 0) - len(cuts))
                orders = dict.fromkeys(permutations(cuts)) if axes or self.machine.spans_nodes(ranks) else [(*cuts,)]
                splits = [Split(tuple(size for _, size in order), tuple(dim for dim, _ in order)) for order in orders]
                yield from splits if axes else [self._best_order(splits)]

    def _best_order(self, splits: list[Split]) -> Split:
        """Choose among splits that differ only in the order of their axes: by the network, or else by dimension."""
        splits = sorted(splits, key=lambda split: split.dims or ())
        return self._ranked(splits)[0] if self.machine.spans_nodes(math.prod(splits[0].mesh)) else splits[0]

    def best_split(self, mesh: tuple[int, ...]) -> Split:
        """Return the best assignment of dimensions to the axes of `mesh`, with any moves that pay."""
        active = [axis for axis, ranks in enumerate(mesh) if ranks > 1]
        if not active or not self.dims:
            return Split(mesh)
        candidates: dict[frozenset[tuple[int, int]], list[Split]] = {}
        for chosen in permutations([*self.dims, *[NO_DIM] * (len(active) - len(self.dims))], len(active)):
            division = frozenset((dim, mesh[axis]) for axis, dim in zip(active, chosen) if dim != NO_DIM)
            split = Split(mesh, tuple(dict(zip(active, chosen)).get(axis, NO_DIM) for axis in range(len(mesh))))
            candidates.setdefault(division, []).append(split)
        splits = list(map(self._best_order, candidates.values()))
        best = min(splits if len(active) == 1 else self._shortlist(self._ranked(splits)), key=self._price)
        for axis in active:
            best = min([best, *self._outcome(best).moves[axis]], key=self._price)
        return best

    def _ranked(self, splits: Iterable[Split]) -> list[Split]:
        splits = list(splits)
        return sorted(splits, key=lambda split: (self._estimate(split), len(split.mesh))) if splits[1:] else splits

    def _shortlist(self, ranked: list[Split]) -> list[Split]:
        """Return the best few splits by estimate, which are worth planning in full."""
        limit = CLOSE * self._estimate(ranked[0])[-1]
        return [split for split in ranked[:PLANNED_IN_FULL] if self._estimate(split)[-1] <= limit]

    def _price(self, split: Split) -> Price:
        return self._outcome(split).price

    def _outcome(self, split: Split) -> _Outcome:
        if split not in self._outcomes:
            program, machine = self.plan(split), self.machine
            excess = max(peak_bytes(program) - machine.memory, 0) if machine.memory else 0
            seconds = timing.compute_seconds(program, machine)[0] + timing.communication_seconds(program, machine)
            seconds -= overlap.hidden_seconds(program, machine)
            seconds = _beside(seconds, timing.host_seconds(program, machine))
            moves = [list(_moved(split, program, axis)) for axis in range(len(split.mesh))]
            self._outcomes[split] = _Outcome((_flaws(program), excess, _rounded(seconds)), moves)
        return self._outcomes[split]

    @functools.cached_property
    def _probes(self) -> dict[int, _Probe]:
        return {dim: _probe(self.plan(Split((2,), (dim,), is_probe=True)), self.machine) for dim in self.dims}

    @functools.cached_property
    def _work(self) -> Counter[tuple[int, ...]]:
        """The seconds of work on one device, grouped by the extent that each probe splits in those ops."""
        work: Counter[tuple[int, ...]] = Counter()
        for key, (seconds, _) in self._probes[self.dims[0]].work.items():
            work[tuple(probe.work.get(key, (0, 1))[1] for probe in self._probes.values())] += seconds  # type: ignore[assignment]
        return work

    def _estimate(self, split: Split) -> Price:
        """Estimate a split's fallbacks and seconds from the probes, without planning it."""
        cuts = [(dim, ranks) for dim, ranks in zip(split.dims or (), split.mesh) if dim != NO_DIM]
        # Where all links are alike, the order of the axes must decide nothing.
        division = dict(cuts if self.machine.spans_nodes(math.prod(split.mesh)) else sorted(cuts))
        sizes = [division.get(dim, 1) for dim in self.dims]
        seconds = sum(
            unsharded * math.prod(math.ceil(extent / ranks) / extent for extent, ranks in zip(extents, sizes))
            for extents, unsharded in self._work.items()
        )
        ungathered = total = math.prod(sizes)
        for dim, ranks in division.items():
            probe, ungathered = self._probes[dim], ungathered // ranks
            group = topology.Group.along(split.mesh, ((split.dims or ()).index(dim),))
            for kind, count in probe.messages.items():
                # What two ranks send, scaled to this axis, on a tensor that the other axes have cut.
                growth = {"halo": min(ranks - 1, 2), "all_to_all": 4 * (ranks - 1) / ranks**2, "all_reduce": 1}
                others = ungathered if kind == "all_gather" else total // ranks
                size = probe.bytes[kind] / count * growth.get(kind, 2 - 2 / ranks) / others
                seconds += count * topology.price(kind, group, self.machine).seconds(size, self.machine)
        rounds = sum(self._probes[dim].messages.total() for dim in division)
        seconds = _beside(seconds, timing.launch_seconds(self._probes[self.dims[0]].launches, rounds, self.machine))
        return sum(self._probes[dim].fallbacks for dim in division), _rounded(seconds)


def _flaws(program: ir.Program) -> float:
    """Count a program's fallbacks. A large activation that some axis does not divide counts as less than one."""
    return len(find_fallbacks(program)) + 0.1 * has_undivided_activation(program)


def _beside(device: float, host: float) -> float:
    """Return the seconds of a step in which device and host work at once. The faster one only breaks ties."""
    return max(device, host) + 1e-3 * min(device, host)


def _rounded(seconds: float) -> float:
    """Round a time, so that the order of a sum decides no tie."""
    return float(f"{seconds:.9g}")


def factorizations(number: int, parts: int) -> Iterator[tuple[int, ...]]:
    """Yield each way to write `number` as an ordered product of `parts` factors."""
    if parts == 1:
        yield (number,)
    for first in reversed(sympy.divisors(number)) if parts > 1 else ():
        yield from ((first, *rest) for rest in factorizations(number // first, parts - 1))


def _probe(program: ir.Program, machine: Machine) -> _Probe:
    parts: dict[Hashable, list[tuple[float, int]]] = {}
    results: dict[Hashable, int] = {}
    for node in filter(ir.is_op, program.graph.nodes):
        (bounds,) = ir.choice_of(node).work
        part = timing.one_device_seconds(node, machine), max(bounds[-1], 1) if bounds else 1
        parts.setdefault(key := (node_meta.sequence_number(node), ir.info(node).origin), []).append(part)
        if not ir.is_backward(node):
            results[key] = max(results.get(key, 0), global_bytes(node))
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for message in timing.messages(program):
        if message.node.target is not ir.reduce_bucket:  # the same on every mesh
            counts[message.kind] += 1
            sizes[message.kind] += message.bytes
    work = {key: (sum(seconds for seconds, _ in each), max(each)[1]) for key, each in parts.items()}
    return _Probe(work, counts, sizes, _flaws(program), timing.op_launches(program), results)


def _moved(split: Split, program: ir.Program, axis: int) -> Iterator[Split]:
    """Yield the splits that give `axis` another dimension, or none, from where its shards get thin."""
    for value in _thin_values(program, axis)[:THIN_STAGES]:
        shape, dims, ranks = ir.type_of(value).shape, chunk_dims(ir.layout_of(value)), split.mesh[axis]
        free = [dim for dim in range(len(shape)) if dim not in dims and shape[dim] > 1]
        roomiest = sorted(
            (dim for dim in free if dim != 1), key=lambda dim: (math.ceil(shape[dim] / ranks) / shape[dim], dim)
        )
        for dim in (*roomiest[:1], *(dim for dim in free if dim == 1), NO_DIM):
            move = value.name, (*dims[:axis], dim, *dims[axis + 1 :])
            yield replace(split, moves=tuple((dict(split.moves) | dict([move])).items()))


def _thin_values(program: ir.Program, axis: int) -> list[fx.Node]:
    """Find, at each resolution, the first value whose shards are empty, or no thicker than the halo that is read."""
    found: dict[int, fx.Node] = {}
    for node in program.graph.nodes:
        step = ir.step_of(node)
        if not step or ir.is_backward(node) or step.axis != axis or not isinstance(step.after, Halo):
            continue
        if isinstance(step.before, Shard) and (exchange := exchange_of(step.before, step.after)):
            value = node
            while ir.step_of(value):
                value = value.all_input_nodes[0]
            if ir.info(value).limits.movable and min(step.before.sizes) <= max(exchange.rows_received()):
                found.setdefault(step.before.period, value)
    return list(found.values())
