"""Where `schedule` puts starts and waits, and that the cost model sees the same order."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from harness import COMM_CONFIG, tensor, traced
from torch._inductor.fx_passes.post_grad import reorder_for_locality

from spmd_compiler import ir
from spmd_compiler.cost.overlap import ProgramTasks
from spmd_compiler.ir.tasks import Role, is_library_call
from spmd_compiler.options.parse import parse_options
from spmd_compiler.passes.localize import localize
from spmd_compiler.passes.schedule import schedule
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.planner.rank_pipeline import rank_program
from spmd_compiler.transport import collectives
from spmd_compiler.transport.comm_config import CommConfig


def program_of(function, *args, mesh=(3,), **options):
    return Planner(*traced(function, *args), parse_options({"shard": -1, **options})).partition(mesh)


def events(graph):
    """Spell a rank's graph with S for a start, W for a wait, and c for a library call."""

    def letter(node):
        if node.target in collectives.COLLECTIVES:
            return "S"
        return "W" if ir.op_name(node).endswith("wait_tensor") else "c" if is_library_call(node) else ""

    return "".join(map(letter, graph.nodes))


def one_convolution(x, weight):
    return F.conv2d(x.sin(), weight, padding=1)


def two_branches(x, weight):
    main = F.conv2d(x.sin(), weight, padding=1)
    shortcut = F.conv2d(x.cos(), weight[..., :1])
    return F.conv2d(main.tanh(), weight, padding=1) + F.pad(shortcut, [0, 0, 1, 1])


def normalized(x, weight):
    return F.conv2d(F.group_norm(one_convolution(x, weight), 2).relu(), weight, padding=1)


def test_a_halo_starts_before_the_weights_gradient():
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((1, 8, 64, 64), (8, 8, 3, 3)))
    graph = localize(program_of(one_convolution, x, weight, mesh=(2,), halo_depth=1), (0,), COMM_CONFIG).graph

    def collectives_and_next():
        names = list(map(ir.op_name, graph.nodes))
        after_gradient = names[names.index("aten.convolution_backward") + 1 :]
        following = next(name for name in after_gradient if name.startswith("spmd"))
        return [node for node in graph.nodes if node.target in collectives.COLLECTIVES], following

    sent, following = collectives_and_next()
    assert following == "spmd.weight_gradient"
    schedule(graph, COMM_CONFIG)
    graph.lint()
    assert collectives_and_next() == (sent, "spmd.all_to_all")


@pytest.mark.parametrize("function", [one_convolution, two_branches, normalized])
def test_the_cost_model_times_the_order_that_a_rank_runs(function):
    program = program_of(lambda *args: function(*args).sum(), tensor(1, 4, 5, 12), tensor(4, 4, 3, 3), kernels=False)
    letters = {Role.START: "S", Role.WAIT: "W", Role.CALL: "c"}
    predicted = "".join(letters.get(task.role, "") for task in ProgramTasks(program, program.machine).order)
    assert "ScW" in predicted
    assert predicted == events(rank_program(program, (1,), "schedule").graph)


def test_an_overlap_survives_inductors_reordering():
    """In inference, Inductor moves each op down to its first reader."""

    slow_link = {"preset": "cpu", "latency": 0, "link_bandwidth": 1e3, "flops": 1e3}
    program = program_of(one_convolution, tensor(1, 4, 5, 40).detach(), tensor(4, 4, 3, 3).detach(), machine=slow_link)
    graph = localize(program, (1,), COMM_CONFIG).graph
    assert events(graph).startswith("Sc")  # the interior is computed while the halo is in flight
    reorder_for_locality(graph)
    assert events(graph).startswith("cS")
    schedule(graph, COMM_CONFIG)
    graph.lint()
    assert events(graph).startswith("ScW")


@pytest.mark.parametrize(("has_gradient_group", "overlaps"), [(False, False), (True, True)])
def test_two_nccl_groups_are_in_flight_at_once_only_if_that_is_safe(has_gradient_group, overlaps):
    x, weight = tensor(1, 2, 8, 8), tensor(2, 2, 3, 3)
    program = program_of(lambda *args: one_convolution(*args).sum(), x, weight, mesh=(2, 2), shard=(-2, -1))
    comm_config = CommConfig.imagined((2, 2), for_gpus=True)
    comm_config = dataclasses.replace(comm_config, gradient_group="gradients" if has_gradient_group else None)
    graph = localize(program, (0, 0), comm_config).graph
    schedule(graph, comm_config)
    in_flight, most_groups = set(), 0
    for node in graph.nodes:
        if node.target in collectives.COLLECTIVES:
            in_flight.add(node)
        elif ir.op_name(node).endswith("wait_tensor"):
            in_flight.remove(node.args[0])
        most_groups = max(most_groups, len({each.args[-2] for each in in_flight}))
    assert not in_flight
    assert (most_groups > 1) == overlaps
