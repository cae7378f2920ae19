"""A quick way to simulate a function of tensors, without Dynamo."""

from collections import Counter

import torch
import torch.utils._pytree as pytree

from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.simulated import report_unless_random
from spmd_compiler.executors.simulator import Simulator
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.joint_graphs import joint_graph_of, replace_joint_graph
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.plans.summary import summarize
from spmd_compiler.testing.distances import NOTHING, compare
from spmd_compiler.testing.steps import Step
from spmd_compiler.transport.comm_config import CommConfig

COMM_CONFIG = CommConfig({(0,): "world"})


def tensor(*shape, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()


class Flat(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        leaves, self.structure = pytree.tree_flatten(self.function(*args))
        return tuple(leaves)


def trace_with_aot(function, options, receive):
    """The first argument is the main input, and the others are weights."""

    def run(*args):
        flat, roles = Flat(function), InputRoles(0, frozenset(range(1, len(args))))
        compiled = replace_joint_graph(flat, args, options, lambda joint: receive(joint, roles))
        return pytree.tree_unflatten(compiled(*args), flat.structure)

    return run


def on_simulated_ranks(function, mesh=(3,), shard=-1):
    """Return `function` as simulated ranks run it, for a test that cannot compare with eager mode."""
    options = parse_options({"shard": shard})

    def on_joint_graph(joint, roles):
        simulator = Simulator(Planner(joint, roles, options).partition(mesh))
        return simulator.forward, simulator.backward

    return trace_with_aot(function, options, on_joint_graph)


def simulate(function, *args, mesh=(3,), shard=-1, strict=True, tolerance=None, eager_random=True, **others):
    """Compare values and gradients with one eager process, and return the plan."""
    options = parse_options({"mesh": mesh, "shard": shard, "strict": strict, "fallback_random": eager_random} | others)
    plans = []

    def on_joint_graph(joint, roles):
        planner = Planner(joint, roles, options)
        program = planner.partition(planner.choose_mesh(2))
        plans.append(summarize(program))
        report_unless_random(plans[-1].fallbacks, program, options.strict)
        simulator = Simulator(program)
        return simulator.forward, simulator.backward

    step = Step(function, args)
    eager = step.run()
    got = step.run(lambda function: trace_with_aot(function, options, on_joint_graph))
    compare(got.results, eager.results, tolerance)
    if eager.is_empty:
        raise SpmdError(NOTHING)
    return plans[0]


def inner_collectives(plan, phase=None):
    """The kinds of collective, apart from the gathers at the graph's edge and the gradient buckets."""
    read = {name for node in plan.nodes for name in node.inputs}
    by_name = {node.name: node for node in plan.nodes}
    edge = {node.name for node in plan.nodes if node.name not in read}
    for node in reversed(plan.nodes):
        if node.name in edge and node.op == "redistribute":
            edge.update(name for name in node.inputs if by_name[name].op == "redistribute")
    return Counter(
        each.kind
        for each in plan.collectives
        if not (each.kind == "all_gather" and each.node in edge)
        and "reduce_bucket" not in each.node
        and phase in (None, each.phase)
    )


def placements_of(plan, op):
    found = [node.placements for node in plan.nodes if node.op.split("[")[0] == op]
    assert found, f"no {op} in {sorted({node.op for node in plan.nodes})}"
    return found


def traced(function, *args):
    """The joint graph of `function`, and the roles of its inputs."""
    return joint_graph_of(Flat(function), args, Options()), InputRoles(0, frozenset(range(1, len(args))))
