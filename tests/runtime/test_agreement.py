"""What ranks compare at a meeting."""

import pytest
import torch

from spmd_compiler import SpmdError
from spmd_compiler.runtime import nccl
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


def headers(*gpus):
    return {rank: {"gpus": [(0, current), (0, by_rank)]} for rank, (current, by_rank) in enumerate(gpus)}


def test_ranks_take_their_current_gpus_or_else_those_of_their_local_ranks():
    assert nccl.judge_gpus(headers("ba", "ab")) == 0
    assert nccl.judge_gpus(headers("aa", "ab")) == 1
    with pytest.raises(SpmdError, match=r"Ranks 0 and 2 use the same GPU.*LOCAL_RANK"):
        nccl.judge_gpus(headers("aa", "bb", "aa"))
