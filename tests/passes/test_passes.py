"""Golden plans: what each pass does to a small traced graph."""

import pytest
import torch
import torch.nn.functional as F
from golden_files import assert_golden
from harness import COMM_CONFIG, traced

from spmd_compiler import explain, ir
from spmd_compiler.errors import PlanError
from spmd_compiler.options.parse import Options
from spmd_compiler.passes.bucket_gradients import bucket_gradients
from spmd_compiler.passes.insert_collectives import insert_collectives
from spmd_compiler.passes.localize import localize
from spmd_compiler.passes.lower_collectives import lower_collectives
from spmd_compiler.passes.propagate import propagate
from spmd_compiler.passes.schedule import schedule
from spmd_compiler.passes.verify import verify
from spmd_compiler.planner import pipeline
from spmd_compiler.plans.summary import summarize
from spmd_compiler.sharding.placements import REPLICATE, SUM, RowPlacement, Shard
from spmd_compiler.transport import collectives


def prepared(function, *inputs):
    planner = pipeline.Planner(*traced(function, *inputs), Options(shard=(-1,)))
    return planner.run(planner.choose_split((3,)), "canonicalize")


def after(*passes):
    """A strided convolution and a mean, on 7 columns and 3 ranks."""
    weights = torch.ones(2, 1, 3, requires_grad=True), torch.ones(2, requires_grad=True)
    program = prepared(
        lambda x, w, b: F.conv1d(x.sin(), w, b, 2, 1).mean(-1), torch.ones(1, 1, 7, requires_grad=True), *weights
    )
    for graph_pass in passes:
        graph_pass(program)
    return program


def show(placement):
    if not isinstance(placement, RowPlacement):
        return str(placement)
    cuts = (
        placement.bounds if isinstance(placement, Shard) else [(rows[0].start, rows[0].stop) for rows in placement.rows]
    )
    return f"{placement} {list(cuts)}"


def listing(program, which="produced"):
    for node in program.graph.nodes:
        if ir.is_tensor(node):
            maker = node.all_input_nodes[0] if ir.op_name(node) == "getitem" else node
            layout = " ".join(map(show, getattr(ir.info(node).placed, which, ())))
            phase = "bw" if ir.is_backward(node) else "fw"
            yield f"{phase} {ir.op_name(maker)} {list(ir.type_of(node).shape)} {layout}".strip()


def test_canonicalize():
    def random_ops(x):
        return x * torch.rand(40, 30) * torch.rand(40, 1) * torch.rand(30), x[1:]

    assert_golden("canonicalize", listing(prepared(random_ops, torch.ones(40, 30))))


def test_propagate():
    assert_golden("propagate", listing(after(propagate), "reduced"))


def test_insert_collectives():
    assert_golden("insert_collectives", listing(after(propagate, insert_collectives)))


def test_bucket_gradients():
    passes = propagate, insert_collectives
    sizes = {
        limit: summarize(after(*passes, lambda program, limit=limit: bucket_gradients(program, limit))).collectives
        for limit in (1, 1000)
    }
    lines = [f"limit {limit}: {each.phase} {each.kind} {each.bytes}" for limit in sizes for each in sizes[limit]]
    assert_golden("bucket_gradients", lines)


def test_on_gpus_buckets_grow_towards_the_start_of_the_backward():
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Conv1d(512, 512, 1, bias=False) for _ in range(60)))  # 1 MiB each
        x = torch.empty(1, 512, 64)

    def mebibytes(machine):
        plan = explain(model, x, mesh=(2,), shard=-1, machine=machine, dtensors=True)
        return [each.bytes >> 20 for each in plan.collectives]

    assert mebibytes("h100") == [8, 32, 16, 4]
    assert mebibytes("cpu") == [4] * 15


@pytest.fixture(scope="module")
def partitioned():
    return after(propagate, insert_collectives, bucket_gradients, verify)


def test_localize(partitioned):
    lines = []
    for rank in range(3):
        for node in localize(partitioned, (rank,), COMM_CONFIG).graph.nodes:
            if node.target in (*collectives.COLLECTIVES, collectives.keep):
                follows = [ir.op_name(each) for each in node.args[-1]]
                lines.append(f"rank {rank}: {ir.op_name(node)} {list(node.args[1:-1])} after {follows}")
            elif node.target is torch.ops.aten.convolution.default:
                lines.append(
                    f"rank {rank}: convolution of {list(ir.type_of(node.args[0]).shape)}, padding {node.args[4]}"
                )
    assert_golden("localize", lines)


def test_lower_collectives(partitioned):
    graph = localize(partitioned, (1,), COMM_CONFIG).graph
    schedule(graph, COMM_CONFIG)
    lower_collectives(graph, COMM_CONFIG)
    graph.lint()
    names = map(ir.op_name, graph.nodes)
    assert_golden("lower_collectives", [name for name in names if name.startswith(("_c10d", "spmd", "aten.conv"))])


def test_a_ranks_program_never_involves_the_host():
    """As CUDA graphs require. The meta device stands in for a GPU."""

    def block(x, weight):
        y = F.batch_norm(F.conv2d(F.pad(x, [1] * 4, "reflect"), weight), None, None, training=True)
        return F.dropout(F.max_pool2d(y.relu(), 3, 2), 0.5).flatten(2).softmax(-1).amax()

    x, weight = (torch.empty(shape, device="meta", requires_grad=True) for shape in ((2, 2, 9, 14), (2, 2, 3, 3)))
    program = pipeline.Planner(*traced(block, x, weight), Options(shard=(-1,))).partition((3,))
    nodes = localize(program, (1,), COMM_CONFIG).graph.nodes
    values = [value for node in nodes if node.op != "output" for value in ir.result_values(node)]
    assert {value.device.type for value in values if value is not None} == {"meta"}


def first(program, name):
    return next(node for node in program.graph.nodes if ir.op_name(node) == name)


def skip(node):
    node.replace_all_uses_with(node.args[0])
    node.graph.erase_node(node)


def misplace(program, layout):
    ir.note(first(program, "aten.sin"), ir.Placed(layout, layout))


CORRUPTIONS = {
    "is needed": lambda program: skip(first(program, "halo_exchange")),
    r"has the layout \(Partial": lambda program: skip(next(n for n in program.graph.nodes if n.name == "all_reduce")),
    "do not tile": lambda program: misplace(program, (Shard(2, (0, 3, 6, 8)),)),
    "not cut for 3 ranks": lambda program: misplace(program, (Shard(2, (0, 4, 7)),)),
    "2 placements for 1 mesh": lambda program: misplace(program, (SUM, REPLICATE)),
    "reads a value of the backward": lambda program: ir.note(first(program, "aten.sin"), ir.Origin(backward=True)),
    "computed later": lambda program: first(program, "aten.convolution").append(first(program, "halo_exchange")),
    "has a step, which": lambda program: ir.note(
        first(program, "aten.sin"), ir.info(first(program, "halo_exchange")).communication
    ),
    "has a kernel, which": lambda program: ir.note(first(program, "halo_exchange"), ir.KernelChoice(torch.sin)),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_verify_rejects(message):
    program = after(propagate, insert_collectives, bucket_gradients, verify)
    CORRUPTIONS[message](program)
    with pytest.raises(PlanError, match=message):
        verify(program)
