"""Slices, paddings and concatenations along the sharded dimension send only the rows that must move, and copy none."""

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, simulate, tensor

from spmd_compiler import explain, ir
from spmd_compiler.planner.rank_pipeline import rank_program
from spmd_compiler.plans.explanation import planning_options, record

ROWS, COLUMNS = 4096, 512


def write_beside_a_class_token(x):
    x = x * 2
    x[1:, 1:] += x[1:, :1].clone()
    return x


def write_a_row(x):
    return torch.select_scatter(x, x[0].cos(), 0, 0)


def with_registers(x):
    return torch.cat([x.new_ones(9, x.shape[1]), x]).tanh()[9:] * x


def split_unevenly(x):
    first, rest = x.split([2, len(x) - 2])
    return torch.cat([first * 2, rest.tanh()])


def laplacian(x):
    padded = F.pad(x, (1, 1, 1, 1))
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]


# Each with the halo exchanges of its forward and backward on one axis.
PROGRAMS = {
    "write beside a class token": (write_beside_a_class_token, 0),
    "narrow": (lambda x: x.narrow(0, 1, len(x) - 3).tanh(), 0),
    "pad": (lambda x: F.pad(x, (0, 0, 2, 1), value=3).tanh(), 0),
    "write a row": (write_a_row, 0),
    "registers": (with_registers, 0),
    "split": (split_unevenly, 0),
    "difference": (lambda x: (x[1:] - x[:-1]).tanh(), 2),
    "laplacian": (laplacian, 4),
}
QUICK = {"write beside a class token", "registers", "difference"}
NAMES = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in PROGRAMS]


def loss_of(name):
    return lambda x: PROGRAMS[name][0](x.sin()).square().sum()


@pytest.mark.parametrize("name", NAMES)
def test_only_rows_that_must_move_are_sent_and_no_shard_is_copied(name):
    x, options = torch.empty(ROWS, COLUMNS, requires_grad=True), {"mesh": (4,), "shard": 0, "halo_depth": 1}
    plan = explain(loss_of(name), x, dtensors=True, **options)
    assert inner_collectives(plan)["halo"] == PROGRAMS[name][1]
    assert plan.peak_bytes_per_rank <= 1.01 * plan.peak_bytes_one_device / 4
    # On a CPU, Inductor stores each concatenation. Only the user's own may be as large as a shard.
    program = record(loss_of(name), [x], planning_options(options, dtensors=True)).only_graph.program
    own = len(program.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default))
    for rank in (0, 1):
        graph = rank_program(program, (rank,), until="localize").graph
        joined = graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
        assert sum(ir.value_of(node).numel() > ROWS * COLUMNS / 8 for node in joined) <= own


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("rows", "mesh", "shard"), [(11, (2, 3), (0, 1)), pytest.param(5, (4,), 0, marks=pytest.mark.slow)]
)
def test_values_and_gradients_on_uneven_and_empty_shards(name, rows, mesh, shard):
    simulate(lambda x: PROGRAMS[name][0](x.sin()), tensor(rows, 7), mesh=mesh, shard=shard)


def test_a_chain_of_stencils_stores_each_operand_once():
    def stored(function):
        options = planning_options({"mesh": (4,), "shard": 0, "halo_depth": 1}, dtensors=True)
        graph = record(function, [torch.empty(64, 8)], options).only_graph.program.graph
        return [ir.op_name(node) for node in graph.nodes if ir.info(node).kernel and ir.info(node).kernel.stored]

    assert stored(lambda x: laplacian(laplacian(x))) == ["spmd.read_rows"] * 2
    assert not stored(loss_of("difference"))


def test_slicing_again_and_again_keeps_the_ranks_balanced():
    def trim(x):
        for _ in range(12):
            x = x[16:].tanh()
        return x.sum()

    plan = explain(trim, torch.empty(1024, 64), mesh=(4,), shard=0, dtensors=True, halo_depth=1)
    assert plan.balance > 0.88
    assert 0 < inner_collectives(plan)["halo"] <= 2


def test_gradients_are_added_up_within_the_bounds_of_their_value():
    """As in RAFT, a flattened volume is an output, and is read again and again. Its gradient arrives in chunks."""

    def read_often(x):
        volume = (x * 2).flatten(0, 1)
        return volume, sum((volume * scale).sin().sum() for scale in (1, 2, 3))

    plan = explain(read_often, torch.empty(65, 120, 64, requires_grad=True), mesh=(4,), shard=0, dtensors=True)
    assert inner_collectives(plan, "backward") == {"halo": 1}
