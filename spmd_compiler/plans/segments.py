"""One `Plan` for a call that is several graphs, with ops that run one at a time between them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from spmd_compiler import ir
from spmd_compiler.cost import memory
from spmd_compiler.cost.footprints import Footprint, floors, footprint, peak_in_turn
from spmd_compiler.cost.whole_tensors import LISTED_SHARE
from spmd_compiler.executors.dry_run import DryRunExecutor, GraphRun, OpRun
from spmd_compiler.plans.plan import Break, CacheFigures, MemorySample, Node, Segment
from spmd_compiler.plans.report import Plan
from spmd_compiler.plans.summary import summarize
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_dims

Stretch = Sequence[OpRun]


def segments_of(executor: DryRunExecutor) -> list[GraphRun | Stretch]:
    """Group the forward into graphs, and runs of ops between them."""
    forward = (run for run in executor.runs if isinstance(run, GraphRun) or not run.backward)
    segments: list[GraphRun | Stretch] = []
    for kind, group in itertools.groupby(forward, type):
        runs: list[Any] = list(group)
        segments += runs if kind is GraphRun else [runs]
    return segments


def summarize_runs(executor: DryRunExecutor) -> Plan:
    segments, summary_of = segments_of(executor), functools.cache(lambda holder: summarize(holder.program))
    parts: list[Plan] = []
    for number, segment in enumerate(segments, 1):
        if isinstance(segment, GraphRun):
            parts.append(_renamed(summary_of(segment), f"{number}:"))
        else:
            parts += [_of_op(summary_of(run.op), run, f"{number}:{at}:") for at, run in enumerate(segment, 1)]
    backward = (run for run in executor.runs if isinstance(run, OpRun) and run.backward)
    parts += [_of_op(summary_of(run.op), run, f"backward:{at}:") for at, run in enumerate(backward, 1)]
    footprints = [_footprint(segment, on_one_device=False) for segment in segments]
    programs = [run.program if isinstance(run, GraphRun) else run.op.program for run in executor.runs]
    caches, seconds = {id(each.cache): each.cache for each in programs}, sum(part.compute_seconds for part in parts)
    dims = chunk_dims(executor.input_layout) if executor.input_layout else [NO_DIM] * len(executor.mesh)
    return Plan(
        mesh=executor.mesh,
        input_shape=executor.input_shape,
        shard=tuple(None if dim == NO_DIM else dim for dim in dims),
        moves=tuple(move for part in parts for move in part.moves),
        machine=parts[0].machine,
        peak_bytes_per_rank=(peak := peak_in_turn(footprints)),
        peak_bytes_one_device=peak_in_turn([_footprint(segment, on_one_device=True) for segment in segments]),
        trained_bytes=executor.trained_bytes,
        trained_bytes_per_rank=executor.trained_bytes_per_rank,
        whole=tuple(each for part in parts for each in part.whole if each.bytes >= LISTED_SHARE * peak),
        compute_seconds=seconds,
        communication_seconds=sum(part.communication_seconds for part in parts),
        hidden_seconds=sum(part.hidden_seconds for part in parts),
        host_seconds=sum(part.host_seconds for part in parts),
        network_bytes_by_node=tuple(map(sum, zip(*(part.network_bytes_by_node for part in parts)))),
        balance=sum(part.balance * part.compute_seconds for part in parts) / seconds if seconds else 1.0,
        cache=CacheFigures(sum(each.hits for each in caches.values()), sum(each.misses for each in caches.values())),
        fallbacks=(*(each for part in parts for each in part.fallbacks), *executor.fallbacks),
        collectives=tuple(each for part in parts for each in part.collectives),
        sent_bytes_by_rank=tuple(map(sum, zip(*(part.sent_bytes_by_rank for part in parts)))),
        halos=tuple(each for part in parts for each in part.halos),
        nodes=tuple(node for part in parts for node in part.nodes),
        memory=_memory(segments, footprints, summary_of),
        segments=tuple(map(_described, segments)),
        breaks=tuple(
            Break(*pair) for pair in {ir.users_line(frames): cause for frames, cause in executor.breaks}.items()
        ),
    )


def _described(segment: GraphRun | Stretch) -> Segment:
    if not isinstance(segment, GraphRun):
        return Segment("eager", segment[0].line, len(segment))
    ops = sum(ir.is_op(node) and not ir.is_backward(node) for node in segment.program.graph.nodes)
    return Segment("graph", segment.place.line, ops)


def renamed_nodes(nodes: Sequence[Node], prefix: str) -> tuple[Node, ...]:
    return tuple(replace(x, name=prefix + x.name, inputs=tuple(prefix + name for name in x.inputs)) for x in nodes)


def _renamed(plan: Plan, prefix: str) -> Plan:
    named = {
        kind: tuple(replace(each, node=prefix + each.node) for each in getattr(plan, kind))
        for kind in ("moves", "fallbacks", "collectives", "halos", "whole")
    }
    named["collectives"] = tuple(replace(x, carrier=x.carrier and prefix + x.carrier) for x in named["collectives"])
    return replace(plan, nodes=renamed_nodes(plan.nodes, prefix), **named)  # type: ignore[arg-type]


def _of_op(plan: Plan, run: OpRun, prefix: str) -> Plan:
    phase, operands = "backward" if run.backward else "forward", len(run.op.request.layouts)
    given = {node.name for node in plan.nodes[:operands]}
    plan = replace(
        plan,
        nodes=tuple(replace(node, phase=phase, source=run.line) for node in plan.nodes[operands:]),
        collectives=tuple(replace(each, phase=phase) for each in plan.collectives),
        fallbacks=tuple(replace(each, source=run.line) for each in plan.fallbacks),
        whole=tuple(replace(each, source=run.line) for each in plan.whole if each.node not in given),
    )
    return _renamed(plan, prefix)


def _footprint(segment: GraphRun | Stretch, on_one_device: bool) -> Footprint:
    """Estimate a segment's memory. An op's backward is taken to need what its forward needs."""
    if isinstance(segment, GraphRun):
        return footprint(segment.program, on_one_device)
    size = memory.global_bytes if on_one_device else memory.stored_bytes
    weights = sum({key: size for run in segment for key, size in run.weights.items()}.values())
    kept = peak = 0
    for run in segment:
        program = run.op.program
        made = [size(node) * (each.view_of is None) for node, each in zip(program.outputs, run.op.outputs)]
        peak = max(peak, kept + memory.peak_bytes(program, on_one_device))
        kept += sum(itertools.compress(made, run.kept))
    return Footprint(peak + 2 * weights, weights, kept, weights)


def _memory(
    segments: Sequence[GraphRun | Stretch], footprints: Sequence[Footprint], summary_of: Callable[[GraphRun], Plan]
) -> tuple[MemorySample, ...]:
    forward: list[MemorySample] = []
    backward: list[MemorySample] = []
    for number, (segment, own, floor) in enumerate(zip(segments, footprints, floors(footprints)), 1):
        stretch = (MemorySample("", phase, own.peak) for phase in ("forward", "backward"))
        samples = summary_of(segment).memory if isinstance(segment, GraphRun) else stretch
        moved = [MemorySample(f"{number}:{each.node}", each.phase, floor + each.bytes) for each in samples]
        forward += [each for each in moved if each.phase == "forward"]
        backward[:0] = [each for each in moved if each.phase == "backward"]
    return (*forward, *backward)
