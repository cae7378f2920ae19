"""Predict how much communication is hidden: order the program as `schedule` orders a rank's graph, and time that."""

import math
import operator
from collections import defaultdict

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost import timing
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.ir import tasks
from spmd_compiler.ir.tasks import Role, Task
from spmd_compiler.options.machines import Machine
from spmd_compiler.torch_private import schemas

aten = torch.ops.aten


def hidden_seconds(program: ir.Program, machine: Machine) -> float:
    """Return the part of `timing.communication_seconds` during which the rank computes."""
    work = ProgramTasks(program, machine)
    clock = total = waited = 0.0
    busy_until = [0.0, 0.0]  # messages queue, except that gradient buckets may have a queue of their own
    done_at: dict[Task, float] = {}
    for task in work.order:
        if task.role is Role.START:
            priced = [(each, timing.price_of(each, program.mesh, machine)) for each in work.messages[task.node]]
            seconds = sum(timing.seconds_of(each, price, machine) for each, price in priced)
            queue = task.node.target is ir.reduce_bucket and machine.posts_to_peers(math.prod(program.mesh))
            start = max(busy_until[queue], clock)
            # The two queues share the links, so each delays the other while both send.
            clash = min(sum(each.bytes * price.wire for each, price in priced), max(busy_until[not queue] - start, 0))
            done_at[task] = busy_until[queue] = start + seconds + clash
            busy_until[not queue] += clash
            total += seconds
        elif task.role is Role.WAIT:
            wait = max(done_at[task.reads[0]] - clock, 0)
            clock, waited = clock + wait, waited + wait
        else:
            clock += work.seconds.get(task, 0)
    return max(total - waited - max(max(busy_until) - clock, 0), 0)


class ProgramTasks:
    """The tasks that `localize` will trace for a program, in their scheduled `order`."""

    def __init__(self, program: ir.Program, machine: Machine) -> None:
        self.mesh, self.machine = program.mesh, machine
        self.messages: dict[fx.Node, list[timing.PlannedMessage]] = defaultdict(list)  # by the node that sends them
        for message in timing.messages(program):
            self.messages[message.sender].append(message)
        self.seconds: dict[Task, float] = {}  # of computation
        self._tasks: list[Task] = []
        self._results: dict[fx.Node, Task] = {}  # the task that completes each node
        nodes = [node for node in program.graph.nodes if node.op != "output"]
        for backward in (False, True):
            for node in nodes:
                if ir.is_backward(node) == backward:
                    self._add_node(node)
            self._add(Role.BARRIER, program.graph.output_node(), [])
        self.order = tasks.schedule(self._tasks)

    def _add(self, role: Role, node: fx.Node, reads: list[Task], seconds: float = 0) -> Task:
        task = Task(role, node, reads)
        self._tasks.append(task)
        self.seconds[task] = seconds
        return task

    def _add_start(self, node: fx.Node, reads: list[Task]) -> Task:
        start, (message, *others) = self._add(Role.START, node, reads), self.messages[node]
        start.collective = "all_to_all" if others or message.kind in ("halo", "ring") else message.kind
        return start

    def _add_node(self, node: fx.Node) -> None:
        if node in self._results:
            return
        reads = [self._results[source] for source in node.all_input_nodes]
        if node.op == "placeholder" or schemas.has_effects(node):
            last = self._add(Role.BARRIER, node, reads, self._seconds(node))
        elif ir.sends_itself(node):
            last = self._add_sending_op(node, reads)
        elif node in self.messages:
            last = self._add_start(node, reads)
            if ir.step_of(node):
                last = self._add(Role.CHEAP, node, [last])  # it unpacks what has arrived
        elif halo_operand := _gradient_sent_first(node):
            half = self._seconds(node) / 2
            self._results[halo_operand] = self._add(Role.CALL, node, reads, half)
            last = self._add(Role.CALL, node, reads, half)
        else:
            is_call = node.target is ir.convolve_interior or (
                tasks.is_library_call(node) and kind_of(node) is Kind.KERNEL
            )
            last = self._add(Role.CALL if is_call else Role.CHEAP, node, reads, self._seconds(node))
        self._results[node] = last

    def _add_sending_op(self, node: fx.Node, reads: list[Task]) -> Task:
        """Model an op's own messages as one. In a ring, that runs beside the work on each shard but the last."""
        seconds, first = self._seconds(node), self.messages[node][0]
        beside = seconds * (1 - 1 / self.mesh[first.axes[0]]) if first.kind == "ring" else 0
        self._add(Role.BARRIER, node, reads)  # only the first of the messages could start earlier
        start = self._add_start(node, reads)
        self._add(Role.BARRIER, node, reads, beside)
        return self._add(Role.CALL, node, [start], seconds - beside)

    def _seconds(self, node: fx.Node) -> float:
        if node.target is ir.convolve_interior:
            return timing.interior_seconds(min(node.users), self.machine)
        if not ir.is_op(node):
            return 0
        seconds = timing.local_seconds(node, self.machine)
        return seconds - timing.interior_seconds(node, self.machine) if "interior" in node.kwargs else seconds


def _gradient_sent_first(node: fx.Node) -> fx.Node | None:
    """Return a convolution's input gradient, if a rank computes and sends it before the weight's gradient."""
    if node.target is not aten.convolution_backward.default or not all(node.args[10][:2]):  # type: ignore[index, arg-type]
        return None
    for result in node.users:
        if result.target is operator.getitem and result.args[1] == 0:
            return result if any(user.target is ir.halo_exchange for user in result.users) else None
    return None
