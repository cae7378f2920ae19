"""What a rank's process is left with: caches, settings and process groups. Two real ranks, with no group made."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Scenarios

import spmd_compiler

scenario = Scenarios()
SETTINGS = {"radius": 1}


@torch.library.custom_op("process::blur", mutates_args=())
def blur(x: torch.Tensor) -> torch.Tensor:
    return F.avg_pool1d(x, 2 * SETTINGS["radius"] + 1, 1, SETTINGS["radius"])


blur.register_fake(torch.empty_like)


@scenario
def a_halo_follows_its_function():
    x = torch.arange(16.0).square().view(1, 16)
    for function in (lambda: SETTINGS["radius"], functools.partial(operator.getitem, SETTINGS, "radius")):
        spmd_compiler.register_rule(blur, "cw->cw", halo={"w": function})
        for radius, resets in ((1, True), (2, True), (3, False)):  # the cache on disk, and then Dynamo's
            SETTINGS["radius"] = radius
            if resets:
                torch.compiler.reset()
                compiled = torch.compile(lambda x: blur(x * 2), backend="spmd", options={"shard": -1, "strict": True})
            torch.testing.assert_close(compiled(x), blur(x * 2))


@scenario
def recompile_limits_rise_only_for_the_bare_backend():
    config, graphs = torch._dynamo.config, torch._dynamo.utils.counters["stats"]
    with config.patch(recompile_limit=2):
        for compiled, limit in (
            (spmd_compiler.compile(torch.t), 2),
            (torch.compile(lambda x: x.t(), backend="spmd"), 6),
        ):
            before = graphs["unique_graphs"]
            for dtype in (torch.float32, torch.float64, torch.int64):
                compiled(torch.ones(1, 4, dtype=dtype))
            assert (graphs["unique_graphs"] - before, config.recompile_limit) == (3, limit)


results = scenario.fixture(2)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario)
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


@pytest.mark.slow
@pytest.mark.ranks
def test_a_group_that_we_made_is_ended_at_exit(results):
    assert all("group at exit: False" in rank.log for rank in results)


if __name__ == "__main__":
    dist.destroy_process_group = lambda end=dist.destroy_process_group: (
        end() or print("group at exit:", dist.is_initialized())
    )
    scenario.main(backend=None, destroys=False)
