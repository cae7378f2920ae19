"""From a partitioned program to its `Plan`."""

import operator
from dataclasses import replace

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import memory, overlap, timing
from spmd_compiler.cost.optimizers import StepMemory
from spmd_compiler.cost.whole_tensors import LISTED_SHARE, find_whole
from spmd_compiler.ir.fallbacks import find_fallbacks
from spmd_compiler.plans.halo_formulas import halo_sizes
from spmd_compiler.plans.plan import CacheFigures, Collective, MemorySample, Move, Node
from spmd_compiler.plans.report import Plan
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_dims
from spmd_compiler.torch_private import node_meta


def summarize(program: ir.Program) -> Plan:
    main, machine = program.main, program.machine
    dims = chunk_dims(program.pins.get(main) or program.input_layout(main)) if main else [NO_DIM] * len(program.mesh)
    slowest, mean = timing.compute_seconds(program, machine)
    samples: list[MemorySample] = []
    backward = False
    for node, live in memory.timeline(program):
        backward |= ir.is_backward(node)
        if not samples or live != samples[-1].bytes:
            samples.append(MemorySample(node.name, "backward" if backward else "forward", live))
    peak = max((sample.bytes for sample in samples), default=0)
    return Plan(
        mesh=program.mesh,
        input_shape=ir.type_of(main).shape if main else (),
        shard=tuple(None if dim == NO_DIM else dim for dim in dims),
        moves=tuple(
            Move(node.name, ir.source_line(node), tuple(map(str, layout)), not ir.info(node).limits.movable)
            for node, layout in program.pins.items()
            if node is not main
        ),
        machine=machine,
        peak_bytes_per_rank=peak,
        peak_bytes_one_device=memory.peak_bytes(program, on_one_device=True),
        trained_bytes=memory.trained_bytes(program, on_one_device=True),
        trained_bytes_per_rank=memory.trained_bytes(program),
        whole=tuple(find_whole(program, peak)),
        compute_seconds=slowest,
        communication_seconds=timing.communication_seconds(program, machine),
        hidden_seconds=overlap.hidden_seconds(program, machine),
        network_bytes_by_node=tuple(timing.network_bytes_by_node(program, machine)),
        host_seconds=timing.host_seconds(program, machine),
        balance=mean / slowest if slowest else 1.0,
        cache=CacheFigures(program.cache.hits, program.cache.misses),
        fallbacks=tuple(find_fallbacks(program)),
        collectives=tuple(map(_collective, timing.messages(program))),
        sent_bytes_by_rank=tuple(timing.bytes_by_rank(program)),
        halos=tuple(halo_sizes(program)),
        nodes=describe_nodes(program.graph, program.input_names),
        memory=tuple(samples),
    )


def with_optimizer(plan: Plan, own: StepMemory, one_device: StepMemory, optimizer: str) -> Plan:
    """Give a plan the peaks of these steps, on a rank and on one device, with the optimizer's state and update."""
    state, peak = own.state(optimizer), own.peak_with(optimizer, plan.machine)
    added = state + own.peak - plan.peak_bytes_per_rank
    samples = [replace(sample, bytes=sample.bytes + added) for sample in plan.memory]
    if state:
        samples.append(MemorySample("optimizer", "backward", own.at_update(optimizer, plan.machine)))
    return replace(
        plan,
        optimizer_bytes=state,
        peak_bytes_per_rank=peak,
        peak_bytes_one_device=one_device.peak_with(optimizer, plan.machine),
        peak_bytes_with_adam=own.peak_with("adam", plan.machine),
        memory=tuple(samples),
        whole=tuple(each for each in plan.whole if each.bytes >= LISTED_SHARE * peak),
    )


def _phase(node: fx.Node) -> str:
    return "backward" if ir.is_backward(node) else "forward"


def _collective(message: timing.PlannedMessage) -> Collective:
    leader = message.leader.name if message.leader else None
    return Collective(message.node.name, message.kind, message.axes, message.bytes, _phase(message.node), leader)


def describe_nodes(graph: fx.Graph, input_names: dict[str, str], reduced: bool = False) -> tuple[Node, ...]:
    """Describe the tensors of a graph after any pass. `input_names` has what the user calls each placeholder.

    Until `insert_collectives` has run, the `reduced` layouts are those that a node's users find.
    """
    return tuple(_describe(node, input_names, reduced) for node in graph.nodes if ir.is_tensor(node))


def _describe(node: fx.Node, input_names: dict[str, str], reduced: bool) -> Node:
    """Describe a node. One result of an op with several is shown as that op, with the result's number."""
    maker, op, inputs = node, ir.op_name(node), ir.operands_of(node)
    if node.target is operator.getitem:
        maker, number = node.all_input_nodes[0], node.args[1]
        op, inputs = f"{ir.op_name(maker)}[{number}]", ir.operands_of(maker)
        inputs = [inputs[number]] if maker.target is ir.reduce_bucket else inputs  # type: ignore[index]
    tensor, placed = ir.type_of(node), ir.info(node).placed
    layout = () if placed is None else placed.reduced if reduced else placed.produced
    return Node(
        node.name,
        op,
        tuple(operand.name for operand in inputs),
        tensor.shape,
        str(tensor.dtype).removeprefix("torch."),
        tuple(map(str, layout)),
        _phase(node),
        input_names.get(node.name) or ir.module_path(maker),
        ir.source_line(maker) if node_meta.stack_trace(maker) else "",
        ir.info(node).recomputed,
    )
