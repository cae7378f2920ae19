"""Machines with nodes: what crosses the network, what that costs, and what the planner makes of it."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import simulate, tensor, traced

import spmd_compiler
from spmd_compiler import SpmdError, ir, measure
from spmd_compiler.cli import spelling
from spmd_compiler.cost import overlap, timing
from spmd_compiler.cost.topology import Group, bucket_price, price, step_price
from spmd_compiler.executors.simulator import Simulator
from spmd_compiler.options.machines import PRESETS, parse_machine
from spmd_compiler.options.parse import parse_options
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.rank_pipeline import rank_program
from spmd_compiler.plans.report import render_json
from spmd_compiler.plans.summary import summarize
from spmd_compiler.sharding.placements import REPLICATE, Halo, Overlap, Shard, TensorType, even_bounds
from spmd_compiler.sharding.routes import RouteStep, exchange_of, step_bytes

PAIRS = {"preset": "cpu", "ranks_per_node": 2, "network_bandwidth": 1e6}
CLUSTER = PRESETS["a100-cluster"]


def convolutions(x, weight):
    return F.conv2d(F.conv2d(x, weight, padding=1).tanh(), weight, padding=1).square().sum()


def program_of(function, *args, **options):
    planner = Planner(*traced(function, *args), parse_options(options))
    return planner.partition(planner.choose_mesh(2))


def test_figures_of_the_network_are_read_in_any_spelling():
    typed = parse_machine(spelling.machine("A100_Cluster, GPUs per node=4, network-links=2.0, network_latency=0"))
    assert (typed.ranks_per_node, typed.network_links, typed.network_latency) == (4, 2, 0)
    assert typed.network_bandwidth == PRESETS["infiniband"].link_bandwidth


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"machine": {"ranks_per_node": 8}}, "needs network_bandwidth"),
        ({"machine": {"network_links": 8}}, "Give ranks_per_node"),
        ({"machine": PAIRS | {"ranks_per_node": 2.5}}, "whole number"),
        ({"machine": PAIRS | {"network_links": 0}}, "whole number"),
        ({"machine": PAIRS | {"gpus_per_node": 2}}, "given twice"),
        ({"gradient_dtype": torch.float16}, "'float32' or 'bfloat16'"),
    ],
)
def test_bad_figures_are_refused(options, complaint):
    with pytest.raises(SpmdError, match=complaint):
        parse_options(options)


@pytest.mark.parametrize("per_node", [1, 2, 5, 8])
@pytest.mark.parametrize(("mesh", "axis"), [((12,), 0), ((6, 2), 0), ((2, 6), 1), ((2, 4, 3), 1)])
def test_an_exchange_loads_the_nodes_as_its_messages_do_one_by_one(mesh, axis, per_node):
    machine, ranks = parse_machine(PAIRS | {"ranks_per_node": per_node}), np.arange(np.prod(mesh)).reshape(mesh)
    shard, rows = Shard(0, even_bounds(24, mesh[axis])), TensorType((24,), torch.uint8)
    reads = tuple((range(shard.bounds[at] - 5, shard.bounds[at + 1] + 1), range(1)) for at in range(mesh[axis]))
    for ends in ((shard, Halo(0, reads)), (Overlap(0, reads), shard)):
        step = RouteStep(axis, *(tuple(end if at == axis else REPLICATE for at in range(len(mesh))) for end in ends))
        expected = np.zeros(-(-ranks.size // per_node))
        for line in np.moveaxis(ranks, axis, -1).reshape(-1, mesh[axis]) // per_node:
            for owner, reader in np.argwhere(line[:, None] != line):
                sender = owner if ends[0] is shard else reader
                expected[line[sender]] += sum(map(len, exchange_of(*ends).between(owner, reader)))
        by_node = step_price("halo", rows, step, mesh, machine).by_node
        assert (0 if by_node is None else by_node * step_bytes(rows, step, mesh)) == pytest.approx(expected)


def test_collectives_are_priced_on_the_links_that_they_cross():
    inner, outer, world = Group.along((4, 8), (1,)), Group.along((4, 8), (0,)), Group(32, 1, 32)
    assert price("all_to_all", inner, CLUSTER).wire == 1 / 200e9
    assert price("all_to_all", outer, CLUSTER).wire == pytest.approx(1 / 20e9)
    assert price("all_to_all", world, CLUSTER).by_node == pytest.approx([8 * 24 / 31] * 4)
    # A ring of ours leaves a node on one link, and NCCL's leave it on all.
    assert price("ring", world, CLUSTER).wire == pytest.approx(1 / 20e9)
    assert price("all_gather", world, CLUSTER).wire == pytest.approx(1 / (8 * 20e9))
    shared = parse_machine({"preset": "a100-cluster", "network_links": 2})
    assert price("all_to_all", outer, shared).wire == pytest.approx(4 / 20e9)


def test_a_halo_pays_one_latency_on_any_number_of_gpus():
    assert price("halo", Group(16384, 1, 16384), CLUSTER).latency == 20e-6
    assert price("halo", Group(8, 1, 16384), CLUSTER).latency == 10e-6
    assert price("all_reduce", Group(16384, 1, 16384), CLUSTER).latency == pytest.approx(3 * 10e-6 + 11 * 20e-6)


def test_summing_within_nodes_first_spares_the_network():
    machine = parse_machine(PAIRS)
    assert bucket_price(4, machine).by_node == pytest.approx([1, 1])
    assert price("all_reduce", Group(4, 1, 4), machine).by_node == pytest.approx([1.5, 1.5])


@pytest.mark.parametrize(("shape", "shard"), [((1, 4, 64, 96), (3, 2)), ((1, 4, 96, 64), (2, 3))])
def test_the_shorter_cut_lies_between_the_nodes(shape, shard):
    args = tensor(*shape), tensor(4, 4, 3, 3)
    chosen = summarize(program_of(convolutions, *args, mesh=(2, 2), machine=PAIRS))
    other = summarize(program_of(convolutions, *args, mesh=(2, 2), shard=shard[::-1], machine=PAIRS))
    assert chosen.shard == shard
    assert max(chosen.network_bytes_by_node) < max(other.network_bytes_by_node)


def test_a_chosen_mesh_gives_the_network_to_the_batch():
    args = tensor(2, 4, 512, 512).detach(), tensor(4, 4, 3, 3)
    plan = summarize(program_of(convolutions, *args, mesh=6, machine=PAIRS | {"ranks_per_node": 3}))
    assert (plan.mesh, plan.shard[0]) == ((2, 3), 0)
    assert plan.network_bytes_by_node == (args[1].nbytes + 3 * 8,) * 2  # and each rank's term of the loss
    fields = json.loads(render_json(plan))
    assert fields["exposed_seconds"] == pytest.approx(fields["communication_seconds"] - fields["hidden_seconds"])
    assert "2 nodes of 3; the busiest sends" in str(plan)


@pytest.mark.parametrize(("mesh", "per_node"), [((4,), 2), ((3, 2), 3)])
def test_simulated_ranks_sum_within_their_nodes_first(mesh, per_node):
    args = tensor(1, 1, 9, 11), tensor(1, 1, 5, 1)  # no node divides 5 elements
    options = {"mesh": mesh, "shard": (-2, -1)[-len(mesh) :], "machine": PAIRS | {"ranks_per_node": per_node}}
    simulate(convolutions, *args, **options)
    graph = rank_program(program_of(convolutions, *args, **options), (0,) * len(mesh)).graph
    calls = [ir.op_name(x).split(".")[1] for x in graph.nodes if x.args and " of " in str(x.args[-1])]
    assert calls == ["reduce_scatter_tensor", "all_reduce", "all_gather_into_tensor"]


@pytest.mark.parametrize("machine", ["cpu", PAIRS])
def test_gradients_are_summed_in_bfloat16_on_request(machine):
    x, weight = tensor(1, 2, 6, 12, dtype=torch.float32).detach(), tensor(2, 2, 3, 3, dtype=torch.float32)
    program = program_of(convolutions, x, weight, mesh=(4,), shard=-1, machine=machine, gradient_dtype="bf16")
    simulator = Simulator(program)  # it asserts that the ranks agree to the last bit
    simulator.forward(x, weight.detach())
    got, (expected,) = simulator.backward(torch.ones(()))[1], torch.autograd.grad(convolutions(x, weight), weight)
    assert got.dtype == torch.float32 and torch.equal(got, got.bfloat16().float())
    assert (got - expected).abs().max() < 4 * 2**-8 * expected.abs().max()  # each of four ranks rounds
    (bucket,) = (each for each in timing.messages(program) if each.node.target is ir.reduce_bucket)
    assert bucket.bytes == 2 * weight.numel()


def test_gradients_in_float64_keep_their_type():
    simulate(convolutions, tensor(1, 2, 6, 12), tensor(2, 2, 3, 3), gradient_dtype=torch.bfloat16)


def test_a_ring_travels_while_its_op_computes():
    def hidden_share(flops):
        machine = {"preset": "cpu", "latency": 0, "flops": flops, "memory_bandwidth": 1e18}
        program = program_of(attention, tensor(1, 1, 64, 8), mesh=(4,), shard=2, machine=machine)
        messages = [(x, timing.price_of(x, (4,), program.machine)) for x in timing.messages(program)]
        rings = sum(timing.seconds_of(*each, program.machine) for each in messages if each[0].kind == "ring")
        return overlap.hidden_seconds(program, program.machine) / rings

    def attention(x):
        return F.scaled_dot_product_attention(x * 2, x * 3, x * 4).sum()

    assert hidden_share(1e6) == pytest.approx(1, rel=0.01)
    assert hidden_share(1e18) < 0.01


@pytest.mark.slow
def test_the_messages_of_sharded_weights_overlap_and_may_be_narrow():
    with torch.device("meta"):
        model, x = (
            torch.nn.Sequential(*(torch.nn.Conv2d(256, 256, 3, bias=False) for _ in range(6))),
            torch.empty(2, 256, 64, 64),
        )
    options = {"shard": 0, "dtensors": True, "weights": "sharded", "machine": {"preset": "cpu", "latency": 0}}
    plain, narrow = (spmd_compiler.explain(model, x, **options, gradient_dtype=each) for each in (None, "bfloat16"))
    halves = model[0].weight.nbytes // 2
    for plan, size in ((plain, halves), (narrow, halves // 2)):
        assert [each.bytes for each in plan.collectives if each.kind == "reduce_scatter"] == [size] * 6
    # All are of one size. Nothing runs beside the first gather of each phase, or the last scatter.
    assert plain.exposed_seconds == pytest.approx(3 * plain.communication_seconds / len(plain.collectives))


@pytest.mark.slow
def test_the_network_bytes_of_several_graphs_add_up():
    def model(x, weight):
        x = F.conv2d(x.sin(), weight, padding=1)
        torch._dynamo.graph_break()
        return F.conv2d(x, weight, padding=1).sum()

    x, weight = torch.randn(1, 2, 8, 32), torch.randn(2, 2, 3, 3)
    plan = spmd_compiler.explain(model, x, weight, mesh=(4,), shard=-1, machine=PAIRS, dtensors=True)
    columns = 2 * x[..., 0].nbytes  # one for each convolution
    assert len(plan.segments) > 1 and all(columns <= sent < columns + 64 for sent in plan.network_bytes_by_node)
    assert plan.exposed_seconds == pytest.approx(plan.communication_seconds - plan.hidden_seconds)


def test_both_printed_forms_of_a_measured_machine_are_read_alike():
    figures = PAIRS | {"flops": 1.25e13, "latency": 6.1e-6, "memory": "81000MiB"}
    python, flag = measure.render(figures).splitlines()
    assert json.loads(python.removeprefix("machine = ")) == figures
    assert parse_machine(spelling.machine(flag.removeprefix("# --machine "))) == parse_machine(figures)
