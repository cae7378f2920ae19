"""A rank's live memory over a step, predicted from what Inductor stores, fuses and reuses."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of, moves_rows
from spmd_compiler.cost.timing import local_bytes, own_messages, wide_copy_bytes
from spmd_compiler.sharding.index_ranges import run_length
from spmd_compiler.sharding.placements import Halo, Overlap, largest_shape, row_count
from spmd_compiler.sharding.routes import step_bytes

aten = torch.ops.aten
CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
CASTS = aten._to_copy.default, torch.ops.prims.convert_element_type.default
# Inductor stores a value that reads more buffers than this, or on a CPU has one of these ops and several readers.
MAX_READS = 8
MAX_SHARED_READS = 7  # our setting: a norm reads five, of which four are tiny
ATTENTION = torch.ops.spmd.attention.default, torch.ops.spmd.attention_backward.default
SLOW_OPS = re.compile(r"(exp|log\d*|sigmoid|tanh|(silu|softplus|mish|elu)(_backward)?)\.default")


@dataclass(eq=False)
class _Run:
    """One evaluation of a node. A node that the backward repeats has two."""

    node: fx.Node
    kind: Kind
    inputs: list[_Run]
    position: int
    backward: bool
    sends: bool  # whether a collective runs here: a coalesced one counts at its leader
    stored: bool = False
    shares_exponential: bool = False
    readers: list[_Run] = field(default_factory=list)
    buffers: set[_Run] = field(default_factory=set)  # the stored values that reading this one reads
    last_use: int = 0

    @property
    def is_call(self) -> bool:
        """Whether it ends a stretch of loops."""
        return self.kind in (Kind.KERNEL, Kind.MESSAGE) or (self.sends and self.kind is not Kind.VIEW)

    @property
    def base(self) -> _Run:
        return self.inputs[0].base if self.kind is Kind.VIEW and self.inputs else self


def stored_bytes(node: fx.Node) -> int:
    return local_bytes(ir.type_of(node), ir.layout_of(node)) if ir.info(node).placed else 0


def _mask_of(op: fx.Node) -> fx.Node:
    return op.args[3 + ATTENTION.index(op.target)]  # type: ignore[return-value]


def _reads_in_blocks(op: fx.Node, operand: fx.Node) -> bool:
    """Tell whether `operand` is a banded attention mask, of which only the blocks on the band are computed."""
    if op.target not in ATTENTION or not ir.info(op).knowledge.index_ranges:
        return False
    mask = _mask_of(op)
    while mask is not operand and kind_of(mask) is Kind.VIEW:
        mask = mask.all_input_nodes[0]
    return mask is operand


def _band_bytes(op: fx.Node) -> int:
    """Return the bytes of a banded mask's blocks. Each has some of the rank's queries, with the keys that they see."""
    ((_, index_range),), mask = ir.info(op).knowledge.index_ranges, _mask_of(op)
    *others, queries, keys = largest_shape(ir.type_of(mask).shape, ir.layout_of(mask))
    start, run = index_range.extent // 2, min(run_length(queries), queries)
    seen = min(row_count(index_range.rows(max(start - run // 2, 0), start + run // 2 + 1)), keys)
    return math.prod(others) * queries * seen * ir.result_values(op)[0].itemsize


def _workspace(node: fx.Node) -> int:
    if node.target in ATTENTION and ir.info(node).knowledge.index_ranges:
        return _band_bytes(node)
    kernel = ir.info(node).kernel
    return kernel.workspace_bytes if kernel else 0


def _reordered_weight(node: fx.Node, on_cpu: bool) -> fx.Node | None:
    """Return the weight of a convolution that runs channels-last, if that weight lies otherwise in memory."""
    if node.target is not aten.convolution.default or not ((kernel := ir.info(node).kernel) and kernel.channels_last):
        return None
    weight: fx.Node = node.args[1]  # type: ignore[assignment]
    value = ir.value_of(weight)
    if on_cpu and list(value.shape[2:]) == node.args[3]:  # patches that do not overlap, which run as a product
        return None
    return weight if value.ndim == 4 and not value.is_contiguous(memory_format=torch.channels_last) else None


def trained_bytes(program: ir.Program, on_one_device: bool = False) -> int:
    """Return the bytes of the weights that get a gradient: on a rank, or on a single device."""
    return sum(map(global_bytes if on_one_device else stored_bytes, program.weights & {*program.gradients.values()}))


def stored_values(program: ir.Program) -> list[fx.Node]:
    """Return the tensors that are ever in memory."""
    by_node = _runs_of(program, kind_of)
    _timeline(program, by_node, stored_bytes, lambda _: 0)
    return list(dict.fromkeys(run.node for run in by_node.values() if run.stored and ir.is_tensor(run.node)))


def _scratch(program: ir.Program, node: fx.Node) -> int:
    if node.target is ir.reduce_bucket:  # the gradients are copied into it
        return sum(map(stored_bytes, node.all_input_nodes))
    if ir.sends_itself(node):  # one shard at hand and one on its way, and one step's results
        sent = next(own_messages(node, program.mesh))
        steps = -(-sent.rounds // 2) if sent.skips_ranks else program.mesh[sent.axes[0]] - 1
        results = sum(stored_bytes(result) for _, result in ir.results_of(node))
        return 2 * (sent.bytes // steps) + results
    step = ir.step_of(node)
    if not (step and step.communicates):
        return _workspace(node) + wide_copy_bytes(node, program.machine)
    size = step_bytes(ir.type_of(node), step, program.mesh)
    return size if step.kind == "all_reduce" else 2 * size


def timeline(program: ir.Program) -> list[tuple[fx.Node, int]]:
    """Return the bytes that are live at each node, in the order of execution. Weights, inputs and gradients count."""
    return _timeline(program, _runs_of(program, kind_of), stored_bytes, functools.partial(_scratch, program))


def peak_bytes(program: ir.Program, on_one_device: bool = False) -> int:
    points = one_device_timeline(program) if on_one_device else timeline(program)
    return max((live for _, live in points), default=0)


def unfused_bytes(program: ir.Program) -> int:
    """Return the most bytes beside its inputs that a program needs if it runs as ATen's kernels, one by one."""

    def kind(node: fx.Node) -> Kind:
        return Kind.KERNEL if (own := kind_of(node)) in (Kind.FUSED, Kind.REDUCTION) else own

    def scratch(node: fx.Node) -> int:
        is_packed = node.target in CONVOLUTIONS and not program.machine.has_gpus  # by oneDNN, into blocks of channels
        return stored_bytes(node.all_input_nodes[0]) if is_packed else _scratch(program, node)

    points = _timeline(program, _runs_of(program, kind), stored_bytes, scratch)
    inputs = sum(map(stored_bytes, program.graph.find_nodes(op="placeholder")))
    return max((live - inputs for _, live in points), default=0)


def global_bytes(node: fx.Node) -> int:
    return ir.type_of(node).nbytes if ir.is_tensor(node) else 0


def one_device_timeline(program: ir.Program) -> list[tuple[fx.Node, int]]:
    """Return the `timeline` of the same program on a single device."""

    def kind(node: fx.Node) -> Kind:
        return Kind.VIEW if ir.step_of(node) or node.target in (ir.kept_rows, ir.add_slices) else kind_of(node)

    def scratch(node: fx.Node) -> int:
        if not _workspace(node):
            return 0
        operand = ir.operands_of(node)[0]
        return _workspace(node) * global_bytes(operand) // max(stored_bytes(operand), 1)

    return _timeline(program, _runs_of(program, kind), global_bytes, scratch)


def _runs_of(program: ir.Program, kind: Callable[[fx.Node], Kind]) -> dict[tuple[fx.Node, bool], _Run]:
    """Return the runs in order, by node and by whether they are in the backward."""
    runs: dict[tuple[fx.Node, bool], _Run] = {}
    leaders = {list(payload)[-1] for payload in map(ir.payload_of, program.graph.nodes) if payload}

    def key(node: fx.Node, backward: bool) -> tuple[fx.Node, bool]:
        return node, ir.is_backward(node) or (backward and ir.info(node).recomputed)

    def run(root: fx.Node, backward: bool) -> None:
        pending = [root]
        while pending:
            node = pending[-1]
            sources = [key(source, backward) for source in ir.value_inputs(node)]
            if missing := [source for source, phase in sources if (source, phase) not in runs]:
                pending += reversed(missing)
            elif key(pending.pop(), backward) not in runs:
                inputs = [runs[each] for each in sources]
                sends = node in leaders and backward == ir.is_backward(node)  # a recomputed halo is only joined again
                runs[key(node, backward)] = _Run(node, kind(node), inputs, len(runs), backward, sends)
                # An op's results exist as soon as it has run.
                pending += [
                    user
                    for user in node.users
                    if user.target is operator.getitem and key(user, backward)[1] == backward
                ]

    nodes = [node for node in program.graph.nodes if node.op != "output" and not ir.is_auxiliary(node)]
    for backward in (False, True):
        for node in nodes:
            if ir.is_backward(node) == backward:
                run(node, backward)
    return runs


def _timeline(
    program: ir.Program,
    by_node: dict[tuple[fx.Node, bool], _Run],
    size: Callable[[fx.Node], int],
    scratch: Callable[[fx.Node], int],
) -> list[tuple[fx.Node, int]]:
    runs, on_cpu = list(by_node.values()), not program.machine.has_gpus
    results = [by_node[node, ir.is_backward(node)] for node in program.graph.output_node().all_input_nodes]
    _mark_needed(runs, results, size)
    _follow_reads(runs, on_cpu)
    _postpone_weight_gradients(runs)
    for run in (*(run for run in runs if run.kind is Kind.GIVEN), *(result.base for result in results)):
        run.last_use = len(runs)

    dying: dict[int, list[_Run]] = defaultdict(list)
    for run in runs:
        if run.stored:
            dying[run.last_use].append(run)
    changes = _weight_copies(runs, size, on_cpu)
    # A bucket exists once a loop writes a member into it: a sum, such as the gradient of a bias.
    for run in runs:
        if run.node.target is ir.reduce_bucket and len(run.inputs) > 1:
            sums = [x.base for x in run.inputs if x.base.kind is Kind.REDUCTION or len(ir.type_of(x.node).shape) == 1]
            changes[min(each.position for each in (*sums, run))] += scratch(run.node)
            changes[run.position + 1] -= scratch(run.node)
    live = freed = 0
    points: list[tuple[fx.Node, int]] = []
    turn = next((run for run in runs if run.backward and run.kind is not Kind.GIVEN), None)
    for run in runs:
        # On a CPU, all loops between two calls are one function, and Python frees their operands after it.
        if run.is_call or run is turn or not on_cpu:
            live, freed = live - freed, 0
        if run is turn and points:  # what waits for the backward, without the last op's workspace
            points.append((points[-1][0], live))
        born, dead = size(run.node) * run.stored, dying[run.position]
        # A pointwise result overwrites an operand that is no longer needed, unless the forward has kept it.
        spare = [size(each.node) for each in dead if each.backward == run.backward and each is not run]
        reused = born * (born in spare and run.kind is Kind.FUSED and not ir.step_of(run.node))
        live += born - reused + changes[run.position]
        if run.kind is not Kind.GIVEN:
            maker = run.node.all_input_nodes[0] if run.node.target is operator.getitem else run.node
            extra = 0 if maker.target is ir.reduce_bucket else scratch(maker if run.kind is Kind.KERNEL else run.node)
            points.append((run.node, live + extra))
        freed += sum(size(each.node) for each in dead) - reused
        if run.is_call:
            live, freed = live - freed, 0
    return points


def _weight_copies(runs: list[_Run], size: Callable[[fx.Node], int], on_cpu: bool) -> Counter[int]:
    """Return by how much the channels-last copies of weights change the live bytes, at each position.

    If there is a backward, Inductor makes them as the forward starts, and saves them in place of the weights.
    """

    def end(run: _Run) -> int:
        return max([run.position, *(each.position for each in run.readers if each.node.target is operator.getitem)])

    weights = {weight for run in runs if (weight := _reordered_weight(run.node, on_cpu))}
    copied = {x.all_input_nodes[0] if x.target in CASTS and ir.info(x).recomputed else x for x in weights}
    last_readers = {source.node: run for run in runs for source in run.inputs if source.node in copied}
    spans = [
        (0 if run.backward else run.position, end(run), size(x))
        for x, run in last_readers.items()
        if x.op == "placeholder"
    ]
    for run in runs:
        # Its gradient is copied back into the weight's order. On a CPU, oneDNN makes a packed one before that.
        if run.node.target is aten.convolution_backward.default and (read := ir.operands_of(run.node)[2]) in weights:
            spans.append((run.position, end(run), size(read) * (1 + on_cpu)))
    changes: Counter[int] = Counter()
    for first, last, nbytes in spans:
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    return changes


def _mark_needed(runs: list[_Run], results: list[_Run], size: Callable[[fx.Node], int]) -> None:
    """Mark the values that must be in memory."""
    for run in runs:
        kernel = ir.info(run.node).kernel
        run.stored = ir.is_tensor(run.node) and (
            run.kind not in (Kind.VIEW, Kind.FUSED) or bool(kernel and kernel.stored)
        )
        step = ir.step_of(run.node)
        for source in (source.base for source in run.inputs if run.kind is not Kind.VIEW):
            source.readers.append(run)
            # A broadcast of smaller values is cheaper to compute again than to store.
            is_large = any(size(each.base.node) * 2 >= size(source.node) for each in source.inputs)
            is_kept = run.backward > source.backward and (is_large or source.node.target is operator.getitem)
            is_added_to = bool(step and isinstance(step.before, Overlap)) and not moves_rows(run.node)
            is_read = run.kind in (Kind.KERNEL, Kind.MESSAGE) and not _reads_in_blocks(run.node, source.node)
            needed = is_read or is_kept or is_added_to
            source.stored |= needed and ir.is_tensor(source.node)
    for result in results:
        result.base.stored = True


def _follow_reads(runs: list[_Run], on_cpu: bool) -> None:
    """Add the values that Inductor chooses to store, and find the last use of each."""
    for run in runs:
        read = set().union(*(source.buffers for source in run.inputs))
        if run.kind is Kind.FUSED and ir.is_tensor(run.node):
            # An activation and its derivative share their exponential, which has the size of their operand.
            run.shares_exponential = on_cpu and sum(_is_slow(reader.node) for reader in run.readers) > 1
            is_slow = on_cpu and _is_slow(run.node) and not any(each.base.shares_exponential for each in run.inputs)
            is_shared = len(run.readers) > 1 and (len(read) > MAX_SHARED_READS or is_slow)
            is_joined = on_cpu and isinstance(getattr(ir.step_of(run.node), "after", None), Halo)
            is_joined = is_joined and not moves_rows(run.node)  # that is stored only if its readers need it
            run.stored |= run.shares_exponential or is_shared or is_joined or len(read) > MAX_READS
        run.buffers = {run} if run.stored else set() if run.node.target is ir.reduce_bucket else read
        run.buffers = run.buffers | (read if run.shares_exponential else set())
        run.last_use = run.position
        if run.stored or run.kind in (Kind.KERNEL, Kind.MESSAGE):
            for buffer in read:
                buffer.last_use = run.position


def _postpone_weight_gradients(runs: list[_Run]) -> None:
    """Keep a convolution's operands alive until the next message, during which it computes its weight's gradient."""
    calls = [run for run in runs if run.is_call and run.node.target is not operator.getitem]
    for run, following in itertools.pairwise(calls):
        if run.node.target is aten.convolution_backward.default and ir.step_of(following.node):
            for buffer in set().union(*(source.buffers for source in run.inputs)):
                buffer.last_use = max(buffer.last_use, following.position - 1)


def _is_slow(node: fx.Node) -> bool:
    return bool(SLOW_OPS.fullmatch(getattr(node.target, "__name__", "")))
