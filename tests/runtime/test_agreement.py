"""What ranks compare at a meeting."""

import pytest
import torch

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.planner import cache
from spmd_compiler.runtime import nccl, sketches
from spmd_compiler.runtime.fingerprints import CPU_CHUNK, fingerprints, match


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.complex64])
def test_a_checksum_sees_small_changes_but_not_strides(dtype):
    x = (torch.rand(3, CPU_CHUNK) * 90 + 10).to(dtype)
    x[0, :2] = torch.tensor([1, 2])
    flipped, swapped = x.clone(), x.clone()
    flipped.view(torch.uint8)[2, -1] ^= 1
    swapped[0, :2] = torch.tensor([2, 1])
    own, transposed, *others = fingerprints([(each, False) for each in (x, x.T.contiguous().T, flipped, swapped, -x)])
    assert match(own, transposed)
    assert not any(match(own, other) for other in others)


def test_computed_tensors_may_differ_by_rounding():
    x = torch.randn(1000)
    own, rounded, other = fingerprints([(each, True) for each in (x, x * 3 / 3, x.roll(1))])
    assert own[0] != rounded[0] and match(own, rounded) and not match(own, other)


def sketches_differ(one, other, computed):
    return sketches.differ(*(sketches.Sketch(x, computed).read() for x in (one, other)))


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int8, torch.uint16, torch.complex64])
def test_a_sketch_sees_elements_change_or_move(dtype, computed):
    whole = (torch.rand(2, 3, 64, 514) * 90 + 10).round()
    for layout in (lambda x: x, lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x[..., 1:]):
        changes = [whole.flip(0), whole.flip(3), whole.clone(), whole.clone()]
        changes[2][0, 1, 5, 7] += 9
        changes[3][-1, -1, -1, -1] += 9
        own = layout(whole.to(dtype))
        assert not sketches_differ(own, layout(whole.to(dtype, copy=True)), computed)
        assert all(sketches_differ(own, layout(each.to(dtype)), computed) for each in changes)


def test_a_sketch_sees_signs_and_expanded_values():
    x = torch.randn(512, 512, dtype=torch.float64)
    assert sketches_differ(x, -x, False)
    assert sketches_differ(x[0, 0].expand(9, 9), x[0, 1].expand(9, 9), True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_sketch_allows_rounding_and_sees_past_nans(dtype):
    for x in (torch.randn(300_000), torch.ones(300_000), torch.randn(300_000) * 1e-30, torch.randn(300_000) * 1e30):
        x = x.to(dtype).index_fill(0, torch.tensor([3, 299_999]), torch.nan)
        assert not sketches_differ(x, x * (1 + torch.finfo(dtype).eps), True)
        assert sketches_differ(x, x * 2, True)


def test_a_plan_record_that_cannot_be_written_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "spmd").touch()
    cache.store("key", [1])
    assert cache.load("key") is None


def test_a_lone_process_warns_of_its_mesh():
    for model in (
        torch.compile(torch.t, backend="spmd", options={"mesh": 4}),
        spmd_compiler.compile(torch.t, mesh=(2, 2)),
    ):
        with pytest.warns(UserWarning, match="torchrun --nproc-per-node 4"):
            model(torch.ones(2, 3))


def headers(*gpus):
    return {rank: {"gpus": [(0, current), (0, by_rank)]} for rank, (current, by_rank) in enumerate(gpus)}


def test_ranks_take_their_current_gpus_or_else_those_of_their_local_ranks():
    assert nccl.judge_gpus(headers("ba", "ab")) == 0
    assert nccl.judge_gpus(headers("aa", "ab")) == 1
    with pytest.raises(SpmdError, match=r"Ranks 0 and 2 use the same GPU.*LOCAL_RANK"):
        nccl.judge_gpus(headers("aa", "bb", "aa"))
