"""Decide when each message starts and when a rank waits for it, so that computation hides it.

`prefetch_weights` changes the order of the collectives, on which all ranks must agree. So it runs on the program:

    before:  a = convolution(x, u)                  after:  v = redistribute(w)          in flight during `a`
             v = redistribute(w)                            a = convolution(x, u)
             y = convolution(a, v)                          y = convolution(a, v)

`schedule` keeps that order, and places every start and wait among a rank's own ops, by the policy in `ir/tasks.py`:

    before:  dx = convolution(dy, w)                after:  dx = convolution(dy, w)
             dw = weight_gradient(dy, x)                    got = all_to_all(pack(dx))
             got = all_to_all(pack(dx))                     dw = weight_gradient(dy, x)
             g = unpack(got)                                g = unpack(wait_tensor(got))

It runs on a rank's forward or backward after Inductor's own passes. Those add the recomputed ops, and in inference
move each op down to its first reader, which would undo an order that was fixed earlier.
"""

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.ir import tasks
from spmd_compiler.ir.tasks import Role, Task
from spmd_compiler.torch_private import node_meta, schemas
from spmd_compiler.torch_private.distributed import FUNCTIONAL
from spmd_compiler.transport import collectives
from spmd_compiler.transport.comm_config import CommConfig


def prefetch_weights(program: ir.Program) -> None:
    """Move the gather of each sharded parameter in front of the library call that precedes it."""
    if not any(map(ir.gathers_weight, program.graph.nodes)):
        return
    last_call: dict[bool, fx.Node] = {}  # by phase
    for node in list(program.graph.nodes):
        if ir.is_op(node) and kind_of(node) is Kind.KERNEL:
            last_call[ir.is_backward(node)] = node.kwargs.get("interior", node)
        elif ir.gathers_weight(node) and (call := last_call.get(ir.is_backward(node))):
            moved = ir.ancestors([node], lambda each: each > call)
            if not any(map(ir.is_auxiliary, moved)):  # a coalesced collective may send the call's result
                for each in sorted(moved):
                    call.prepend(each)


def schedule(graph: fx.Graph, comm_config: CommConfig) -> None:
    _unchain(graph)
    by_node: dict[fx.Node, Task] = {}
    for node in graph.nodes:
        by_node[node] = _task_of(node, [by_node[source] for source in node.all_input_nodes], comm_config)
    previous, *rest = tasks.schedule(list(by_node.values()))
    last = previous.node
    for task in rest:
        node = _insert_wait(task.node) if task.role is Role.WAIT else task.node
        if last.next is not node:
            last.append(node)
        last = node


def _unchain(graph: fx.Graph) -> None:
    """Drop the false dependencies that have kept the collectives in order. From here on, nothing else moves them."""
    for node in list(graph.nodes):
        if node.target is collectives.keep:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif node.target in collectives.COLLECTIVES:
            node.update_arg(len(node.args) - 1, [])


def _task_of(node: fx.Node, reads: list[Task], comm_config: CommConfig) -> Task:
    task = Task(Role.CHEAP, node, reads)
    if node.target in collectives.COLLECTIVES:
        is_exchange = node.target is collectives.exchange
        task.role, task.collective = Role.START, "all_to_all" if is_exchange else ir.op_name(node).removeprefix("spmd.")
        if comm_config.serializes_groups(ir.value_of(node).device):
            task.exclusive_group = str(node.args[-2])
    elif node.op not in ("call_function", "get_attr") or schemas.has_effects(node):
        task.role = Role.BARRIER
    elif tasks.is_library_call(node):
        task.role = Role.CALL
    return task


def _insert_wait(collective: fx.Node) -> fx.Node:
    with collective.graph.inserting_after(collective):
        wait = collective.graph.call_function(FUNCTIONAL.wait_tensor.default, (collective,))
    node_meta.copy_meta(wait, collective)
    collective.replace_all_uses_with(wait, delete_user_cb=lambda user: user is not wait)
    return wait
