"""Helpers that run one script eagerly and on real ranks, and compare the results."""

import torch
import torch.distributed as dist
from ranks import whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import spmd_compiler

OP_BY_OP = {"compile_after": 99}


def split(x, dim=-1):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(x, mesh, [Shard(dim % x.ndim)], src_data_rank=None)


def image(seed=0, shape=(2, 2, 6, 23)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def network(width=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, width, 3, padding=1), nn.Tanh(), nn.Conv2d(width, 3, 3, padding=1))


def gathered(value):
    return tree_map_only(torch.Tensor, whole, value)


def equals_eager(script, build=network, place=split, prepare=lambda model: model, **options):
    """`script(call, model, place)` returns tensors or numbers. The weights' gradients are compared too."""
    reference, model = build(), prepare(build())
    torch.manual_seed(1)
    want = script(reference, reference, lambda x, dim=-1: x)
    torch.manual_seed(1)
    got = script(spmd_compiler.compile(model, shard=-1, **options or OP_BY_OP), model, place)
    assert_close(gathered(got), want)
    assert_close(gathered([x.grad for x in model.parameters()]), [x.grad for x in reference.parameters()])
    return got


def alone(function):
    """Only the first rank calls it. A later call must find the ranks in step."""
    result = function() if dist.get_rank() == 0 else None
    spmd_compiler.compile(torch.sin, **OP_BY_OP)(split(image()))
    return result
