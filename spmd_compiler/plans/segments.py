"""One `Plan` for a call that is several graphs, with ops that run one at a time between them."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from spmd_compiler import ir
from spmd_compiler.cost import memory
from spmd_compiler.cost.optimizers import StepMemory
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.executors.dry_run import DryRunExecutor, GraphRun, OpRun
from spmd_compiler.executors.live_tensors import Bytes
from spmd_compiler.plans.plan import Break, CacheFigures, MemorySample, Node, Segment
from spmd_compiler.plans.report import Plan
from spmd_compiler.plans.summary import summarize, with_optimizer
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


def summarize_runs(executor: DryRunExecutor, optimizer: str = "none") -> Plan:
    segments, summary_of = segments_of(executor), functools.cache(lambda holder: summarize(holder.program))
    parts: list[Plan] = []
    for number, segment in enumerate(segments, 1):
        if isinstance(segment, GraphRun):
            parts.append(_renamed(summary_of(segment), f"{number}:"))
        else:
            parts += [_of_op(summary_of(run.op), run, f"{number}:{at}:") for at, run in enumerate(segment, 1)]
    backward = (run for run in executor.runs if isinstance(run, OpRun) and run.backward)
    parts += [_of_op(summary_of(run.op), run, f"backward:{at}:") for at, run in enumerate(backward, 1)]
    samples, on_one_device = _memory(executor)
    own, one_device = _step_memory(executor, samples, False), _step_memory(executor, on_one_device, True)
    programs = [run.program if isinstance(run, GraphRun) else run.op.program for run in executor.runs]
    caches, seconds = {id(each.cache): each.cache for each in programs}, sum(part.compute_seconds for part in parts)
    dims = chunk_dims(executor.input_layout) if executor.input_layout else [NO_DIM] * len(executor.mesh)
    plan = Plan(
        mesh=executor.mesh,
        input_shape=executor.input_shape,
        shard=tuple(None if dim == NO_DIM else dim for dim in dims),
        moves=tuple(move for part in parts for move in part.moves),
        machine=parts[0].machine,
        peak_bytes_per_rank=own.peak,
        peak_bytes_one_device=one_device.peak,
        trained_bytes=sum(one_device.trained),
        trained_bytes_per_rank=sum(own.trained),
        whole=tuple(each for part in parts for each in part.whole),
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
        memory=tuple(samples),
        segments=tuple(map(_described, segments)),
        breaks=tuple(
            Break(*pair) for pair in {ir.users_line(frames): cause for frames, cause in executor.breaks}.items()
        ),
    )
    return with_optimizer(plan, own, one_device, optimizer)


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


def _memory(executor: DryRunExecutor) -> tuple[list[MemorySample], list[MemorySample]]:
    """Return the live bytes in each graph and op and where a plain tensor is made: on a rank, and on one device."""
    numbers: dict[GraphRun | OpRun, int] = {}
    for number, segment in enumerate(segments_of(executor), 1):
        numbers |= dict.fromkeys([segment] if isinstance(segment, GraphRun) else segment, number)
    timeline, bytes_of_op, prefix = functools.cache(_timeline), functools.cache(_bytes_of_op), "1:"
    found: tuple[list[MemorySample], list[MemorySample]] = [], []
    for run, backward, held in executor.moments:
        phase = "backward" if backward else "forward"
        prefix = f"{numbers[run]}:" if run in numbers else "backward:" if backward else prefix
        for on_one_device, samples in zip((False, True), found):
            if isinstance(run, GraphRun):
                points = timeline(run, on_one_device)[backward]
            else:
                points = [("", bytes_of_op(run.op)[on_one_device] if run else 0)]
            for name, live in points:
                if not samples or held[on_one_device] + live != samples[-1].bytes:
                    samples.append(MemorySample(prefix + name, phase, held[on_one_device] + live))
    return found


def _step_memory(executor: DryRunExecutor, samples: Sequence[MemorySample], on_one_device: bool) -> StepMemory:
    weights = sum(each[on_one_device] for each in executor.weights.values())
    trained = tuple(each[on_one_device] for each in executor.trained.values())
    others = max(executor.at_end[on_one_device] - weights - sum(trained), 0)
    return StepMemory(max((each.bytes for each in samples), default=0), weights, trained, others)


def step_memory_of_runs(executor: DryRunExecutor) -> StepMemory:
    return _step_memory(executor, _memory(executor)[0], False)


def _timeline(run: GraphRun, on_one_device: bool) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
    """Return a graph's nodes with their live bytes, in the forward and in the backward."""
    points = memory.one_device_timeline(run.program) if on_one_device else memory.timeline(run.program)
    turn = next((at for at, (node, _) in enumerate(points) if ir.is_backward(node)), len(points))
    named = [(node.name, live) for node, live in points]
    return named[:turn], named[turn:]


def _bytes_of_op(op: OpProgram) -> Bytes:
    """Return what an op needs beside its operands. A single device runs it as one kernel, and writes in place."""
    signature = op.request.signature
    made = [] if signature.call.op.is_view else op.program.outputs[: len(op.outputs) - len(signature.written)]
    is_free = signature.call.op.is_view and not op.communicates
    return Bytes(0 if is_free else memory.unfused_bytes(op.program), sum(map(memory.global_bytes, made)))
