"""What the author of a rule can count on."""

import pytest
import torch

from spmd_compiler.rules.builtin.windows import sliding
from spmd_compiler.rules.factors import Factor, TensorSpec
from spmd_compiler.rules.registry import REGISTRY, Cost, Family


def test_dimensions_may_count_from_the_end():
    x, out = (TensorSpec(index, (2, 9), torch.float32) for index in range(2))
    assert [role.dim for role in Factor({x: sliding(-1, 3, 1, 1), out: -1}).specs.values()] == [1, 1]


def test_a_misspelt_argument_is_refused_at_once():
    with pytest.raises(TypeError, match=r"'padding', but aten.conv_tbc.default has only self, weight, bias, pad"):
        Family("test", Cost.FUSED).rule(torch.ops.aten.conv_tbc)(lambda x, padding: [])
    assert torch.ops.aten.conv_tbc.default not in REGISTRY.families
