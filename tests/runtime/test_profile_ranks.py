"""The names of messages and checks in a profile, on two real ranks."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Scenarios
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import spmd_compiler
from spmd_compiler.runtime.profiling import named
from spmd_compiler.torch_private import call_sites

scenario = Scenarios()
results = scenario.fixture(2)

SCRIPT = """\
import torch
class Block(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.between = between
        self.conv1, self.conv2 = (torch.nn.Conv2d(2, 2, 3, padding=1, bias=False) for _ in range(2))
    def forward(self, x):
        x = self.conv1(x.sin())  # conv1
        self.between()
        return self.conv2(x)  # conv2
class Model(torch.nn.Module):
    def __init__(self, count=1, between=lambda: None, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks, self.call = torch.nn.ModuleList(Block(between) for _ in range(count)), call
    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x
def step(model, x):
    y = model(x)  # call
    loss = y.flip(3).square().mean()  # loss
    loss.backward()  # backward
"""


def script(blank_lines=0):
    """The script's globals, and the place of each line that ends in a comment."""
    file = Path(os.environ["RESULTS"]).with_suffix("") / "model.py"
    file.parent.mkdir(exist_ok=True)
    file.write_text(text := "\n" * blank_lines + SCRIPT)
    lines = {line.partition("# ")[2]: f"at model.py:{number}" for number, line in enumerate(text.splitlines(), 1)}
    return runpy.run_path(str(file)), lines


def image():
    return torch.randn(1, 2, 4, 16)


def split(x, dim=3):
    return distribute_tensor(x, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(dim)], src_data_rank=None)


def names_in(function, *args):
    """The names of the starts and checks, in order. Every collective must lie in a start, and have a named wait."""
    with torch.profiler.profile() as profile:
        function(*args)
    starts, waits, names = [], [], []
    for event in profile.events():
        parent = event.cpu_parent.name if event.cpu_parent else ""
        if event.name.startswith("_c10d_functional::") and not parent.startswith("_c10d_functional::"):
            (waits if "wait" in event.name else starts).append(parent)
        elif event.name.startswith("spmd: ") and "wait for" not in event.name:
            names.append(event.name.removeprefix("spmd: "))
    assert starts == [f"spmd: {name}" for name in names if not name.startswith("check of")]
    assert sorted(waits) == sorted(name.replace("spmd: ", "spmd: wait for ") for name in starts)
    return names


def in_order(expected, names):
    remaining = iter(names)
    assert all(name in remaining for name in expected), "\n".join(["", *expected, "are not among", *names])


@scenario
@torch.compiler.set_stance("force_eager")
def ops_that_share_a_program_have_their_own_names():
    code, at = script()
    names = names_in(code["step"], spmd_compiler.compile(code["Model"](2)), split(image()))
    convolutions = [f"of blocks.{block}.{conv} {at[conv]}" for block in range(2) for conv in ("conv1", "conv2")]
    forward = [f"check of the start of a call {at['call']}", *(f"halo {each}" for each in convolutions)]
    outside = [f"halo {at['loss']}", f"all_reduce {at['loss']}", f"backward halo {at['loss']}"]
    backward = [f"backward {kind} {each}" for each in reversed(convolutions) for kind in ("halo", "all_reduce")]
    in_order([*forward, *outside, *backward], names)
    assert f"check of aten.convolution in blocks.0.conv1 {at['conv1']}" in names
    assert f"check of aten.convolution_backward in blocks.1.conv2 {at['backward']}" in names


@scenario
@torch.compiler.set_stance("force_eager")
def a_recomputed_block_keeps_its_path():
    code, at = script()
    model = code["Model"](2, call=lambda block, x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False))
    names = names_in(code["step"], spmd_compiler.compile(model), split(image()))
    in_order([f"backward halo of blocks.1.{conv} {at[conv]}" for conv in ("conv1", "conv2", "conv1")], names)


@scenario
@torch.compiler.set_stance("force_eager")
def a_compiled_part_has_its_path_in_the_model():
    code, at = script()
    model = code["Model"]()
    model.blocks[0] = spmd_compiler.compile(model.blocks[0])
    in_order([f"halo of blocks.0.conv2 {at['conv2']}"], names_in(model, split(image())))


@scenario
@torch.compiler.set_stance("force_eager")
def ops_that_send_themselves_have_the_plans_kinds():
    def model(x):
        return torch.fft.fft(F.scaled_dot_product_attention(x, x, x), dim=2).real

    names = names_in(spmd_compiler.compile(model), split(torch.randn(1, 1, 64, 8), 2))
    line = f"at test_profile_ranks.py:{model.__code__.co_firstlineno + 1}"
    assert {f"ring {line}", f"all_to_all {line}"} <= set(names), names


@scenario
@torch.compiler.set_stance("force_eager")
def no_site_is_looked_up_without_the_profiler():
    code, _ = script()
    with mock.patch.object(call_sites, "current_site", side_effect=AssertionError), named("a transfer"):
        code["step"](spmd_compiler.compile(code["Model"]()), split(image()))


def compiled_names(at):
    return [
        f"check of the model's forward {at['call']}",
        f"halo of blocks.0.conv1 {at['conv1']}",
        f"halo of blocks.0.conv2 {at['conv2']}",
        f"check of the model's backward {at['backward']}",
        f"backward halo of blocks.0.conv2 {at['conv2']}",
        f"backward all_reduce of gradient bucket 1 {at['call']}",
    ]


@scenario.slow
def cached_code_shows_moved_lines():
    for run, blank_lines in enumerate([0, 0, 1]):
        torch.compiler.reset()
        counters.clear()
        code, at = script(blank_lines)
        model = torch.compile(code["Model"](), backend="spmd", options={"shard": -1, "halo_depth": 1})
        code["step"](model, image())
        with torch.compiler.set_stance("fail_on_recompile"):
            in_order(compiled_names(at), names_in(code["step"], model, image()))
        assert not run or (counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"])


@scenario.slow
def the_second_form_has_the_same_names():
    code, at = script()
    model = spmd_compiler.compile(code["Model"](), shard=-1, halo_depth=1)
    code["step"](model, image())
    in_order(compiled_names(at), names_in(code["step"], model, image()))


@scenario.slow
def a_compile_shows_no_op_at_the_global_shape():
    model, x = spmd_compiler.compile(torch.nn.Conv2d(2, 2, 1)), split(image())
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        model(x)
    events = profile.events()
    assert "dynamo" in {event.name for event in events}
    assert {event.input_shapes[0][-1] for event in events if "convolution" in event.name} == {8}


@scenario.slow
def blocks_that_share_graphs_have_their_own_names():
    code, at = script()
    model, x = spmd_compiler.compile(code["Model"](2, torch._dynamo.graph_break)), split(image())
    code["step"](model, x)
    names = names_in(code["step"], model, x)
    halos = [f"halo of blocks.{block}.{conv} {at[conv]}" for block in range(2) for conv in ("conv1", "conv2")]
    in_order([*halos, *(f"backward {each}" for each in reversed(halos[1:]))], names)
    assert f"check of the model's backward in blocks.1 {at['backward']}" in names


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


def test_a_transfer_is_named_with_the_users_line():
    with torch.profiler.profile() as profile, named("a transfer"):
        line = sys._getframe().f_lineno - 1
        torch.ones(1)
    parents = [event.cpu_parent.name for event in profile.events() if event.name == "aten::ones"]
    assert parents == [f"spmd: a transfer at test_profile_ranks.py:{line}"]


if __name__ == "__main__":
    scenario.main()
