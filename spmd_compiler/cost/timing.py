"""The cost model: the seconds that a partitioned step takes on a machine. `overlap` finds those hidden."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import topology
from spmd_compiler.cost.op_kinds import Kind, is_fused_halo, kind_of, operations, uses_tf32
from spmd_compiler.options.machines import Machine
from spmd_compiler.rules.block_strategies import block_traffic
from spmd_compiler.rules.factors import RingSchedule
from spmd_compiler.rules.strategies import Choice
from spmd_compiler.sharding.placements import (
    SUM,
    Bounds,
    Halo,
    Layout,
    Overlap,
    Partial,
    TensorType,
    WideShard,
    held_dtype,
    holds_partial_results,
    is_half,
    largest_shape,
    own_shard,
    with_placement,
)
from spmd_compiler.sharding.routes import (
    RouteStep,
    exchange_of,
    packed_type,
    sent_bytes_by_rank,
    sent_itemsize,
    step_bytes,
)

GPU_CALL_SECONDS, CPU_CALL_SECONDS = 20e-6, 300e-6  # estimates, for a thin convolution with the join of its operand
FUSED_OPS = 4  # that typically share one pass over memory
# A library call comes with a loop that prepares its operands or takes up its result. A large reduction has two stages,
# and a collective is packed and unpacked. Other pointwise ops are fused into those.
LAUNCHES = {Kind.KERNEL: 2, Kind.REDUCTION: 2}
LAUNCHES_OF_ROUND = 2


@dataclass(frozen=True)
class PlannedMessage:
    """What one node of a program sends to other ranks."""

    node: fx.Node
    sender: fx.Node  # where its collective starts: at the node itself, or at a `start`
    kind: str
    axes: tuple[int, ...]
    bytes: int  # that the busiest rank hands over for other ranks
    is_coalesced: bool = False  # whether it is one of several in an all-to-all
    leader: fx.Node | None = None  # of that all-to-all, unless it is the leader itself
    growth: float = 1  # the factor by which coalescing or a narrower type has changed its bytes
    rounds: int = 1  # among which its bytes are divided, if an op sends them itself
    skips_ranks: bool = False  # whether a ring's shards go to any rank, and not to the next


def messages(program: ir.Program) -> Iterator[PlannedMessage]:
    """Yield the program's messages, in the order in which they start."""
    for node in program.graph.nodes:
        if node.target is ir.reduce_bucket:
            parts, narrow = map(ir.type_of, ir.operands_of(node)), program.narrow_sum_type(node)
            size = sum(math.prod(x.shape) * (narrow.itemsize if narrow else sent_itemsize(x, (SUM,), 0)) for x in parts)
            yield PlannedMessage(node, node, "all_reduce", tuple(range(len(program.mesh))), size)
        elif payload := ir.payload_of(node):
            yield from _members(program, node, payload)
        elif ir.sends_itself(node):
            yield from own_messages(node, program.mesh)


def _members(program: ir.Program, sender: fx.Node, payload: ir.Payload) -> Iterator[PlannedMessage]:
    *others, leader = payload
    for node, growth in zip(payload, _growth(payload, program.mesh) if others else [1.0]):
        step = ir.step_of(node)
        assert step and step.kind
        if narrow := program.narrow_sum_type(node):
            growth = narrow.itemsize / 4
        size = round(growth * step_bytes(ir.type_of(node), step, program.mesh))
        yield PlannedMessage(
            node, sender, step.kind, (step.axis,), size, bool(others), None if node is leader else leader, growth
        )


def own_messages(op: fx.Node, mesh: tuple[int, ...]) -> Iterator[PlannedMessage]:
    """Yield the messages of an op that communicates while it computes. An inner ring runs at each outer step."""
    specs, choice, repeats = ir.decision_of(op).query.specs, ir.choice_of(op), 1
    sizes = [local_bytes(TensorType(spec.shape, spec.dtype), layout) for spec, layout in zip(specs, choice.layouts)]
    for axis, how in choice.sends:
        hops = mesh[axis] - 1
        if isinstance(how, RingSchedule) and how.blocks:
            whole = []  # on the axis; results are sent as float32
            for spec, layout in zip(specs, choice.layouts):
                width = max(spec.dtype.itemsize, 4 * (spec.index >= choice.operands))
                whole.append(width * math.prod(largest_shape(spec.shape, with_placement(layout, axis, SUM))))
            sent = block_traffic(how, tuple(whole), choice.operands)
            yield PlannedMessage(op, op, "ring", (axis,), sum(sent), rounds=max(len(sent), 1), skips_ranks=True)
        elif isinstance(how, RingSchedule):
            # Results are sent as float32, and in messages of their own.
            held = [held_dtype(spec.dtype, layout).itemsize for spec, layout in zip(specs, choice.layouts)]
            widths = [max(4 // held[at], 1) if at >= choice.operands else 1 for at in how.sent_tensors]
            size = sum(sizes[at] * width for at, width in zip(how.sent_tensors, widths))
            buffers = len({(at >= choice.operands, specs[at].dtype) for at in how.sent_tensors})
            yield PlannedMessage(op, op, "ring", (axis,), repeats * hops * size, rounds=repeats * hops * buffers)
            repeats *= mesh[axis]
        else:
            yield PlannedMessage(op, op, "all_to_all", (axis,), sum(sizes) * hops // mesh[axis], rounds=len(sizes))


def _growth(payload: ir.Payload, mesh: tuple[int, ...]) -> list[float]:
    """Return the factor by which each message grows in a coalesced collective.

    A halo may send several tensors, a sum goes to each rank, and either may be sent in a wider type.
    """
    steps = {node: step for node in payload if (step := ir.step_of(node))}

    def sent_type(tensor: fx.Node, step: RouteStep) -> torch.dtype:
        dtype = held_dtype(ir.value_of(tensor).dtype, step.source)
        return torch.promote_types(dtype, torch.float32) if isinstance(step.before, Partial) else dtype

    packed = packed_type(sent_type(each, step) for node, step in steps.items() for each in payload[node])
    return [
        sum(max(sent_type(each, step).itemsize, packed.itemsize) for each in payload[node])
        * (mesh[step.axis] - 1 if step.kind == "all_reduce" else 1)
        / sent_itemsize(ir.type_of(node), step.source, step.axis)
        for node, step in steps.items()
    ]


def coalescing_seconds(payload: ir.Payload, mesh: tuple[int, ...], machine: Machine) -> float:
    """Return how much longer the bytes of these messages need to cross their links, if they are coalesced."""
    seconds = 0.0
    for node, growth in zip(payload, _growth(payload, mesh)):
        step, tensor = ir.step_of(node), ir.type_of(node)
        assert step and step.kind
        kinds = _coalesced_kind(step.kind), step.kind
        together, alone = (topology.step_price(kind, tensor, step, mesh, machine).wire for kind in kinds)
        seconds += step_bytes(tensor, step, mesh) * max(growth * together - alone, 0)
    return seconds


def round_seconds(program: ir.Program, axis: int, kind: str, host_share: float) -> float:
    """Return what a step gains by one round less: a latency, and that share of the host's time for it."""
    latency = topology.price(kind, topology.Group.along(program.mesh, (axis,)), program.machine).latency
    return latency + host_share * launch_seconds(0, 1, program.machine)


def host_share(program: ir.Program, rounds: int) -> float:
    """Return how much of a further second on the host would lengthen the step.

    All of it does if the host is the slower. Short of that, a device still waits where its kernels are short.
    """
    host = launch_seconds(op_launches(program), rounds, program.machine)
    return host and (host / max(host, compute_seconds(program, program.machine)[0])) ** 4


def _coalesced_kind(kind: str) -> str:
    """Price a coalesced reduction as an all-to-all, since each rank sends its partial result to all others."""
    return kind if kind == "halo" else "all_to_all"


def price_of(message: PlannedMessage, mesh: tuple[int, ...], machine: Machine) -> topology.Price:
    if message.node.target is ir.reduce_bucket:
        return topology.bucket_price(math.prod(mesh), machine)
    kind = _coalesced_kind(message.kind) if message.is_coalesced else message.kind
    if step := ir.step_of(message.node):
        return topology.step_price(kind, ir.type_of(message.node), step, mesh, machine)
    return topology.price(
        topology.POINT_TO_POINT if message.skips_ranks else kind, topology.Group.along(mesh, message.axes), machine
    )


def seconds_of(message: PlannedMessage, price: topology.Price, machine: Machine) -> float:
    """Return a message's time. In a coalesced collective, only the leader pays the latency."""
    further_rounds = -1 if message.leader else message.rounds - 1
    return price.seconds(message.bytes, machine) + further_rounds * price.latency


def communication_seconds(program: ir.Program, machine: Machine) -> float:
    return sum(seconds_of(each, price_of(each, program.mesh, machine), machine) for each in messages(program))


def network_bytes_by_node(program: ir.Program, machine: Machine) -> list[int]:
    """Return what each node sends to others in one step. A machine without nodes has none."""
    total = np.zeros(math.ceil(math.prod(program.mesh) / (machine.ranks_per_node or math.inf)))
    for each in messages(program) if len(total) > 1 else ():
        if (by_node := price_of(each, program.mesh, machine).by_node) is not None:
            total += each.bytes * by_node
    return np.rint(total).astype(np.int64).tolist()


def bytes_by_rank(program: ir.Program) -> list[int]:
    """Return what each rank hands over for others in one step, in the mesh's row-major order."""
    total = np.zeros(program.mesh, np.int64)
    for each in messages(program):
        step = ir.step_of(each.node)
        own = sent_bytes_by_rank(ir.type_of(each.node), step, program.mesh) if step else each.bytes
        total += np.rint(each.growth * own).astype(np.int64)
    return total.ravel().tolist()


def one_device_seconds(node: fx.Node, machine: Machine) -> float:
    """Return an op's time on one device: the slower of its arithmetic and its memory traffic."""
    kind = kind_of(node)
    results = [ir.type_of(value) for value in ir.result_values(node) if isinstance(value, torch.Tensor)]
    if kind is Kind.VIEW or not results:
        return 0
    traffic = sum(tensor.nbytes for tensor in (*map(ir.type_of, ir.operands_of(node)), *results))
    if kind is not Kind.KERNEL:
        return traffic / FUSED_OPS / machine.memory_bandwidth
    return max(operations(node) / machine.rate(results[0].dtype, uses_tf32(node)), traffic / machine.memory_bandwidth)


def compute_seconds(program: ir.Program, machine: Machine) -> tuple[float, float]:
    """Return the time of a step in which ranks wait for the slowest at every op, and a rank's mean working time."""
    by_division: Counter[tuple[Bounds | None, ...]] = Counter()
    copying = slowest = 0.0
    for node in program.graph.nodes:
        if ir.is_op(node):
            seconds = one_device_seconds(node, machine) * (2 if ir.info(node).recomputed else 1)
            seconds *= redundancy(ir.choice_of(node))
            by_division[ir.choice_of(node).work] += seconds  # type: ignore[assignment]
            slowest += seconds * ir.choice_of(node).share
            copying += 2 * wide_copy_bytes(node, machine) / machine.memory_bandwidth
        elif _is_copied(node):
            copying += local_bytes(ir.type_of(node), ir.layout_of(node)) / machine.memory_bandwidth
        elif node.target is ir.convolve_interior:
            copying += boundary_seconds(min(node.users), machine)
    slowest, mean = slowest + copying, copying
    for work, seconds in by_division.items():
        divided = [bounds for bounds in work if bounds]
        mean += seconds * math.prod(bool(bounds[-1]) / (len(bounds) - 1) for bounds in divided)
    return slowest, mean


def _is_copied(node: fx.Node) -> bool:
    """Tell whether the node joins a window, or cuts rows from a wide shard for a library call.

    The copy counts once for a window, whatever its axes. There is none if a loop writes the shard straight into it.
    """
    if node.target is ir.halo_exchange:
        message = ir.info(node).communication
        if message and message.holds_shard and kind_of(ir.halos_up_to(node)[0].all_input_nodes[0]) is Kind.FUSED:
            return False
        is_free = kind_of(node) is Kind.VIEW or is_fused_halo(node)
        return not is_free and all(user.target is not ir.halo_exchange for user in node.users)
    step = ir.step_of(node)
    if not (step and isinstance(step.before, WideShard) and any(kind_of(user) is Kind.KERNEL for user in node.users)):
        return False
    return is_stored_for(node.all_input_nodes[0], node)


def is_stored_for(value: fx.Node, reader: fx.Node) -> bool:
    """Tell whether a value is in memory apart from this reader. If not, a loop computes only the reader's rows."""
    others = (user for user in value.users if user is not reader and ir.is_backward(user) == ir.is_backward(reader))
    return kind_of(value) is Kind.KERNEL or any(kind_of(user) is Kind.KERNEL for user in others)


def redundancy(choice: Choice) -> float:
    """Return the factor by which wide halos multiply an op's work on the rank that has most."""
    return math.prod(map(axis_redundancy, zip(*choice.layouts[choice.operands :])))


def axis_redundancy(results: Iterable[object]) -> float:
    """Return the `redundancy` on one axis, from the placements of the op's results."""
    held = (x.complete if isinstance(x, Overlap) else x for x in results)
    return next((max(x.sizes) / max(own_shard(x).sizes) for x in held if isinstance(x, WideShard)), 1.0)


def local_seconds(node: fx.Node, machine: Machine) -> float:
    """Return an op's time on the rank that has most of it."""
    return one_device_seconds(node, machine) * ir.choice_of(node).share * redundancy(ir.choice_of(node))


def interior_seconds(convolution: fx.Node, machine: Machine) -> float:
    """Return the time for the rows of a convolution that read no halo slice, on the rank that has fewest."""
    step = ir.step_of(convolution.all_input_nodes[0])
    exchange = exchange_of(step.before, step.after) if step else None
    assert exchange
    shares = [
        len(exchange.own_span(rank)) / sum(len(piece.rows) for piece in pieces)
        for rank, pieces in enumerate(exchange.pieces)
        if pieces
    ]
    # Each row from elsewhere also spoils about one of the rank's own.
    return local_seconds(convolution, machine) * max(2 * min(shares, default=0) - 1, 0)


def boundary_seconds(convolution: fx.Node, machine: Machine) -> float:
    """Return the cost of computing the boundary regions apart: two calls, and a pass over the result."""
    traffic = 2 * ir.type_of(convolution.all_input_nodes[1]).nbytes
    traffic += local_bytes(ir.type_of(convolution), ir.layout_of(convolution))
    return 2 * (GPU_CALL_SECONDS if machine.has_gpus else CPU_CALL_SECONDS) + traffic / machine.memory_bandwidth


def convolution_reading(halo: fx.Node) -> fx.Node | None:
    """Return the halo's first reader, if it is an ordinary convolution that slides over one run of rows."""
    step = ir.step_of(halo)
    if not (step and isinstance(step.after, Halo) and all(len(rows) < 2 for rows in step.after.rows)):
        return None
    reader = min(halo.users)
    if reader.target is not torch.ops.aten.convolution.default or ir.is_backward(reader) != ir.is_backward(halo):
        return None
    weight, is_transposed = reader.args[1], reader.args[6]
    return None if is_transposed or weight is halo or holds_partial_results(ir.layout_of(reader)) else reader


def seconds_gained_by_overlap(message: fx.Node, mesh: tuple[int, ...], machine: Machine) -> float:
    """Return what it gains to compute the interior of a convolution while its halo is in flight, or 0."""
    if not ((step := ir.step_of(message)) and (convolution := convolution_reading(message))):
        return 0
    # Latency is mostly the rank's own work of starting and waiting, which nothing hides.
    tensor = ir.type_of(message)
    in_flight = step_bytes(tensor, step, mesh) * topology.step_price("halo", tensor, step, mesh, machine).wire
    return max(min(in_flight, interior_seconds(convolution, machine)) - boundary_seconds(convolution, machine), 0)


def op_launches(program: ir.Program) -> int:
    ops = filter(ir.is_op, program.graph.nodes)
    return sum(LAUNCHES.get(kind_of(node), 0) * (1 + ir.info(node).recomputed) for node in ops)


def launch_seconds(launches: int, rounds: int, machine: Machine) -> float:
    return (launches + rounds * LAUNCHES_OF_ROUND) * machine.launch_overhead + rounds * machine.message_overhead


def host_seconds(program: ir.Program, machine: Machine) -> float:
    """Return the time that a rank's host needs to launch a step. Its GPU works meanwhile, so the slower one counts."""
    if not (machine.launch_overhead or machine.message_overhead):
        return 0.0
    rounds = sum(each.rounds for each in messages(program) if not each.leader)
    return launch_seconds(op_launches(program), rounds, machine)


def local_bytes(tensor: TensorType, layout: Layout) -> int:
    """Return a tensor's bytes on the rank that holds most of it."""
    return math.prod(largest_shape(tensor.shape, layout)) * held_dtype(tensor.dtype, layout).itemsize


def wide_copy_bytes(node: fx.Node, machine: Machine) -> int:
    """Return the copies of its operands that a library call needs, to give partial results of half precision."""
    if not (ir.is_op(node) and kind_of(node) is Kind.KERNEL):
        return 0
    choice, specs = ir.choice_of(node), ir.decision_of(node).query.specs
    is_wide = [held_dtype(spec.dtype, layout) != spec.dtype for spec, layout in zip(specs, choice.layouts)]
    if not any(is_wide[choice.operands :]):
        return 0
    operands = zip(specs[: choice.operands], choice.layouts, is_wide)
    narrow = [(spec, layout) for spec, layout, wide in operands if is_half(spec.dtype) and not wide]
    size = sum(local_bytes(TensorType(spec.shape, spec.dtype), layout) for spec, layout in narrow)
    if not machine.has_gpus or node.target is torch.ops.aten.convolution.default or not operations(node):
        return 2 * size
    if node.target is not torch.ops.aten.convolution_backward.default:  # products and attention copy nothing
        return 0
    if node.args[10][0] and is_wide[choice.operands]:  # type: ignore[index]
        return 2 * size
    # The weight's gradient takes its operands channels-last. Images are so already, and a 1x1 kernel takes any order.
    return size if specs[2].ndim != 4 and math.prod(specs[2].shape[2:]) > 1 else 0
