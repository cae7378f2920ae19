"""Blocks that are marked for torch's regional compilation stay split."""

import pytest
import torch
from torch import nn

import spmd_compiler
from spmd_compiler.testing import check
from spmd_compiler.torch_private.traced_regions import inline_compile_regions


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4)

    def forward(self, x, *, scale=2):
        return x + scale * self.norm(self.convolution(x)).tanh()


class Region(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x, *, scale=2):
        return x + scale * self.norm(self.convolution(x)).tanh()


def compiled_in_place():
    """As by diffusers' `compile_repeated_blocks`."""
    block = Block()
    block.compile()
    return block


class Stack(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.blocks = nn.ModuleList(make() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x, scale=3)
        return x


@pytest.mark.parametrize("make", [Region, compiled_in_place])
def test_marked_blocks_are_split_as_plain_ones(make):
    x, options = torch.randn(1, 4, 24, dtype=torch.float64), {"mesh": (3,), "shard": -1}
    plain = spmd_compiler.explain(Stack(Block).double(), x, **options)
    marked = spmd_compiler.explain(Stack(make).double(), x, **options)
    assert plain.halos and marked.collectives == plain.collectives
    check(Stack(make).double(), x, strict=True, **options)


def test_other_backends_keep_their_regions():
    def backend(module, examples):
        targets.extend(node.target for node in module.graph.nodes)
        return module

    targets = []
    inline_compile_regions()
    torch.compile(Stack(Region), backend=backend, fullgraph=True)(torch.randn(1, 4, 24))
    assert torch.ops.higher_order.invoke_subgraph in targets
