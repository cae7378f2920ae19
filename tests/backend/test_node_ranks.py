"""Four real ranks that count as two nodes."""

import pytest
import torch
import torch.distributed as dist
from ranks import Scenarios, assert_identical_on_all_ranks, collectives_of, launch, step
from torch import nn

import spmd_compiler
from spmd_compiler import measure
from spmd_compiler.options.machines import parse_machine

PAIRS = {"preset": "cpu", "ranks_per_node": 2, "network_bandwidth": 1e6}
scenario = Scenarios()


def model_and_input():
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 3)), torch.randn(1, 2, 8, 21)


@scenario
def sums_within_nodes_first():
    model, x = model_and_input()
    compiled = torch.compile(model, backend="spmd", options={"shard": -1, "machine": PAIRS})
    got = step(compiled, model, x)
    torch.testing.assert_close(got, step(model, model, x))
    assert_identical_on_all_ranks(got.values())
    count = sum(each.numel() for each in model.parameters())
    half = (count + 1) // 2
    expected = [("reduce_scatter_tensor", 2 * half), ("all_reduce", half), ("all_gather_into_tensor", half)]
    assert collectives_of(lambda: step(compiled, model, x))[-3:] == expected


@scenario
def sums_in_bfloat16():
    model, x = model_and_input()
    options = {"mesh": (2, 2), "shard": (-2, -1), "machine": PAIRS, "gradient_dtype": torch.bfloat16}
    got, expected = step(spmd_compiler.compile(model, **options), model, x), step(model, model, x)
    assert_identical_on_all_ranks(got.values())
    for name in [name for name in got if name.endswith(".grad")]:
        assert torch.equal(got[name], got[name].bfloat16().float())
        assert (got[name] - expected[name]).abs().max() < 4 * 2**-8 * expected[name].abs().max()


@scenario
def scatters_a_sharded_weight_s_gradient_in_bfloat16():
    model, x = nn.Conv2d(256, 256, 3, bias=False), torch.randn(4, 256, 24, 24)
    expected, options = step(model, model, x)["weight.grad"], {"shard": 0, "machine": PAIRS, "gradient_dtype": "bf16"}
    spmd_compiler.shard_weights(model, x, **options)
    got = step(spmd_compiler.compile(model, **options), model, x)["weight.grad"]
    assert model.weight.grad.placements[0].is_shard() and torch.equal(got, got.bfloat16().float())
    assert (got - expected).abs().max() < 4 * 2**-8 * expected.abs().max()


@scenario
def runs_op_by_op():
    model, x = model_and_input()
    compiled = spmd_compiler.compile(model, shard=-1, machine=PAIRS, compile_after=1)
    torch.testing.assert_close(step(compiled, model, x), step(model, model, x))


@scenario
def measures_itself():
    figures, copies = measure.measure(torch.device("cpu")), [None] * 4
    dist.all_gather_object(copies, figures)
    assert copies == [figures] * 4
    assert parse_machine(figures).equal_nodes(4) == 2 and not parse_machine(figures).has_gpus


@scenario
def ranks_that_disagree_on_the_nodes_all_raise():
    model, x = model_and_input()
    machine = PAIRS if dist.get_rank() else "cpu"
    with pytest.raises(Exception, match="machine="):
        torch.compile(model, backend="spmd", options={"shard": -1, "machine": machine, "timeout": 120})(x)


@pytest.mark.slow
@pytest.mark.ranks
def test_on_two_nodes_of_two_ranks(tmp_path):
    def environment(rank):
        return {"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": str(rank % 2)}

    # The last runs first, while the groups of the nodes are still to be made.
    for rank in launch(__file__, 4, tmp_path, *reversed(scenario), timeout=600, environment=environment):
        for name in scenario:
            rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
