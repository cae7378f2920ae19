"""The smallest model and input that three ranks can split, for tests of what they check."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import spmd_compiler

RANK = int(os.environ.get("RANK", 0))


def spmd(model, **options):
    return torch.compile(model, backend="spmd", options=options)


def refused(pattern):
    return pytest.raises(RuntimeError, match=pattern)  # Dynamo wraps what a backend raises


def layer():
    return nn.Sequential(nn.Conv1d(1, 1, 1, bias=False))


def data(width=6):
    return torch.arange(float(width)).view(1, 1, width)


def op_by_op(model, **options):
    return spmd_compiler.compile(model, compile_after=1000, **options)


def split(x):
    return distribute_tensor(x, init_device_mesh("cpu", (3,)), [Shard(2)], src_data_rank=None)
