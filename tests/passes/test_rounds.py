"""Coalesced collectives, shards that are stored in their halos, and halos that a convolution hides."""

import pytest
import torch
import torch.nn.functional as F
from golden_files import assert_golden
from harness import simulate, tensor, traced
from torch._functorch.partitioners import min_cut_rematerialization_partition

from spmd_compiler import ir
from spmd_compiler.options.parse import parse_options
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.rank_pipeline import rank_program

SLOW_LINK = {"preset": "cpu", "latency": 0, "link_bandwidth": 1e3, "flops": 1e3}
NORMS = {
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "group": lambda x: F.group_norm(x, 2),
    "instance": F.instance_norm,
}


def convolve(x, weight):
    return F.conv2d(x, weight, padding="same")


def residual_blocks(norm, activation=F.relu):
    def run(x, weight):
        x = activation(norm(convolve(x, weight)))
        for _ in range(2):
            x = activation(norm(convolve(x, weight)) + x)
        return convolve(x, weight)

    return run


def operands(width=13, dtype=torch.float64):
    return tensor(2, 4, 5, width, dtype=dtype), tensor(4, 4, 3, 3, dtype=dtype)


def members(plan, phase):
    return [each.kind for each in plan.collectives if each.carrier and each.phase == phase]


def program_of(function, *args, mesh=(3,), **options):
    return Planner(*traced(function, *args), parse_options({"shard": -1, **options})).partition(mesh)


def outline(node):
    phase, inputs = "bw" if ir.is_backward(node) else "fw", ", ".join(map(ir.op_name, node.all_input_nodes))
    return f"{phase} {ir.op_name(node)}({inputs})"


def calls(program, rank):
    """What the rank starts, awaits and convolves, in order."""
    names = (ir.op_name(node).partition(".")[2] for node in rank_program(program, (rank,)).graph.nodes)
    return [name for name in names if name.startswith(("all_", "wait_", "convolution"))]


@pytest.mark.parametrize(("norm", "ranks", "width"), [("batch", 2, 13), ("group", 3, 13), ("instance", 4, 3)])
def test_a_norm_and_the_halo_after_it_take_one_round_each_way(norm, ranks, width):
    plan = simulate(residual_blocks(NORMS[norm], F.silu), *operands(width), mesh=(ranks,))
    assert members(plan, "forward") == members(plan, "backward") == ["halo"] * 3


def test_the_nodes_of_a_coalesced_collective():
    def function(x, weight):
        return convolve(F.relu(x - x.mean()), weight).sum()

    graph = program_of(function, *operands()).graph
    added = [node for node in graph.nodes if node.op == "call_function" and not ir.is_op(node)]
    assert_golden("merge_rounds", [outline(node) for node in added if ir.op_name(node) != "getitem"])


def test_the_nodes_of_a_split_convolution():
    x, weight = (each.detach() for each in operands(40))
    graph = program_of(lambda x, weight: convolve(x.sin(), weight), x, weight, machine=SLOW_LINK).graph
    assert_golden("split_interior", [outline(node) for node in graph.nodes if node.op == "call_function"])


def test_a_rank_sends_the_rounds_and_bytes_of_its_plan():
    function, args = residual_blocks(NORMS["batch"]), operands(dtype=torch.float32)
    plan = simulate(function, *args)
    graph = rank_program(program_of(function, *args), (1,)).graph
    all_to_alls = [node for node in graph.nodes if "all_to_all" in ir.op_name(node)]
    leaders = {each.carrier for each in plan.collectives}
    shared = [each for each in plan.collectives if each.carrier or each.node in leaders]
    sizes = [4 * sum(node.args[2]) for node in all_to_alls]
    for leader in leaders - {None}:
        sizes.remove(sum(each.bytes for each in shared if leader in (each.node, each.carrier)))
    assert len(shared) == 12


def test_sums_that_are_not_linear_in_the_halo_slices_wait_for_them():
    class Squared(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad * grad)

    plan = simulate(lambda x, weight: convolve(Squared.apply(NORMS["batch"](x)), weight), *operands())
    assert (members(plan, "forward"), members(plan, "backward")) == (["halo"], [])


def test_half_precision_halo_slices_are_sent_beside_wider_statistics():
    plan = simulate(residual_blocks(NORMS["group"], torch.tanh), *operands(dtype=torch.bfloat16), tolerance=0.05)
    assert members(plan, "forward") == members(plan, "backward") == ["halo"] * 3
    assert sum(each.kind == "halo" for each in plan.collectives) == 6
    # One row of 2x4x5 to each neighbour, in two bytes, and as much for a residual.
    assert {each.bytes for each in plan.collectives if each.carrier and each.phase == "forward"} <= {160, 320}


def test_parallel_branches_share_their_rounds():
    def branches(x, narrow, wide):
        x = x.sin()
        return convolve(x, narrow) * convolve(x, wide)

    plan = simulate(branches, *operands(), tensor(4, 4, 5, 5))
    assert members(plan, "forward") == members(plan, "backward") == ["halo"]


def test_halo_slices_of_an_alias_leave_early_though_its_shard_has_a_halo():
    def branches(x, narrow, wide):
        y = x.sin()
        alias = y.detach()
        return convolve(y, narrow) + convolve(alias * 2, wide)

    assert members(simulate(branches, *operands(), tensor(4, 4, 5, 5)), "forward") == ["halo"]


def test_nothing_shares_a_round_where_bytes_cost_more_than_latency():
    plan = simulate(residual_blocks(NORMS["batch"]), *operands(), machine=SLOW_LINK)
    assert not members(plan, "forward") + members(plan, "backward")


def test_a_residual_is_read_from_its_halo():
    plan = simulate(residual_blocks(torch.sin), *operands())
    by_name = {node.name: node for node in plan.nodes}
    halos = [by_name[node.inputs[0]] for node in plan.nodes if node.name.startswith("own_rows")]
    assert len(halos) == 3
    for halo in halos:
        assert [node.name for node in plan.nodes if halo.inputs[0] in node.inputs] == [halo.name]


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "width"), [(3, 1, 1, 25), (5, 1, 1, 25), (4, 2, 1, 41), (3, 3, 2, 50)]
)
def test_on_a_slow_link_a_convolution_runs_before_its_halo_is_awaited(kernel, stride, dilation, width):
    def function(x, weight, bias):
        return F.conv2d(x.sin(), weight, bias, stride, 2, dilation)

    args = tensor(1, 2, 6, width), tensor(3, 2, kernel, kernel), tensor(3)
    assert simulate(function, *args, machine=SLOW_LINK).hidden_seconds > 0
    hidden, awaited = (calls(program_of(function, *args, machine=each), 1)[:3] for each in (SLOW_LINK, "cpu"))
    assert hidden == ["all_to_all_single", "convolution", "wait_tensor"]
    assert awaited == ["all_to_all_single", "wait_tensor", "convolution"]


@pytest.mark.parametrize("mesh", [(3,), (2, 2)])
@pytest.mark.parametrize(("groups", "dilation"), [(1, 1), (4, 2)])
def test_an_overlapped_convolution_that_keeps_its_size_overwrites_its_boundary_regions(mesh, groups, dilation):
    layer = torch.nn.Conv2d(4, 4, 3, 1, dilation, dilation, groups).double()
    model, x = torch.nn.Sequential(torch.nn.Tanh(), layer), tensor(2, 4, 21, 25)
    options = {"machine": SLOW_LINK, "mesh": mesh, "shard": (-2, -1)[-len(mesh) :]}
    assert simulate(model, x, **options).hidden_seconds > 0
    graph = rank_program(program_of(model, x, **options), (0,) * len(mesh)).graph
    assert [ir.op_name(node) for node in graph.nodes if not ir.is_backward(node)].count("aten.index_put") == 2


def test_only_what_compute_covers_is_predicted_to_be_hidden():
    def hidden_share(flops):
        machine = SLOW_LINK | {"flops": flops}
        plan = simulate(lambda x, weight: convolve(x, weight).sum(), *operands(60), mesh=(2,), machine=machine)
        return plan.hidden_seconds / plan.communication_seconds, plan

    (little, _), (much, plan) = hidden_share(1e9), hidden_share(1)
    halos = sum(each.bytes for each in plan.collectives if each.kind == "halo")
    assert little < 0.01
    assert much == pytest.approx(halos / sum(each.bytes for each in plan.collectives), rel=0.01)


@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pooling_gives_a_window_of_minus_infinity_its_gradient(dilation):
    x = tensor(1, 2, 7, 15).detach()
    x[..., :5, :5] = -torch.inf
    for order in (torch.contiguous_format, torch.channels_last):
        leaf = x.clone(memory_format=order).requires_grad_()
        simulate(lambda x: F.max_pool2d(x, 3, 2, 1, dilation), leaf, mesh=(2, 2), shard=(-2, -1))


def test_a_channels_last_group_norm_stores_its_factors():
    x = tensor(2, 8, 32, 48).detach().to(memory_format=torch.channels_last).requires_grad_()
    simulate(NORMS["group"], x)
    graph = rank_program(program_of(NORMS["group"], x), (0,)).graph
    stored = [node for node in graph.nodes if "force_stride_order" in ir.op_name(node) and not ir.is_backward(node)]
    assert [ir.value_of(node).numel() for node in stored] == [2 * 8] * 2  # a mean and a factor for each channel


def test_the_forward_keeps_a_residual_sum_and_not_its_terms():
    def function(x, weight):
        x = (convolve(x, weight) + convolve(x, weight.sin())) / 1
        return convolve(F.silu(F.group_norm(x, 2)), weight)

    joint = rank_program(program_of(function, *operands(48)), (1,), until="localize")
    tangent = joint.graph.find_nodes(op="placeholder")[-1]
    tangent.name = tangent.target = "tangents_1"  # by which the partitioner tells it from the forward's inputs
    forward, _ = min_cut_rematerialization_partition(joint, [], num_fwd_outputs=1)
    kept = [ir.op_name(node) for node in forward.graph.output_node().args[0][1:]]
    assert "aten.convolution" not in kept
    assert kept.count("aten.add.Tensor") + kept.count("aten.div.Tensor") == 1
