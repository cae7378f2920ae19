"""What a rank settles before its first call."""

import pytest
import torch

import spmd_compiler
from spmd_compiler import SpmdError
from spmd_compiler.planner import cache
from spmd_compiler.runtime import nccl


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


def signatures(*gpus):
    return {rank: {"gpus": [(0, current), (0, by_rank)]} for rank, (current, by_rank) in enumerate(gpus)}


def test_ranks_take_their_current_gpus_or_else_those_of_their_local_ranks():
    assert nccl.choose_gpus(signatures("ba", "ab")) == 0
    assert nccl.choose_gpus(signatures("aa", "ab")) == 1
    with pytest.raises(SpmdError, match=r"Ranks 0 and 2 use the same GPU.*LOCAL_RANK"):
        nccl.choose_gpus(signatures("aa", "bb", "aa"))
