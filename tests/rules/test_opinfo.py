"""Torch's own sample inputs, for every op that has a rule or decomposes into such ops."""

import re

import pytest
import torch
from harness import simulate
from op_samples import cases, ops

from spmd_compiler.rules.registry import REGISTRY, is_random

WITHOUT_RULE = (
    r"addbmm|cdist|diagonal_scatter|isin|masked_scatter|(nan)?median|as_strided.*|.*fractional_max_pool.*|.*\.bilinear"
    r"|.*rrelu|.*pdist|histc|searchsorted|nonzero_static|index_reduce.*|_unsafe_masked_index.*|put|take|multinomial"
)
# For these, the dimensions that their rule cannot shard: a sample may have no other to transpose to.
NEEDED_WHOLE = {
    r"aten\.(diagonal|max_unpool2d|grid_sampler_2d.*)": 2,
    r"aten\.(max_unpool3d|grid_sampler_3d.*|_fft_...|index.*|scatter.*|gather)": 3,
    r"aten\.(kthvalue|(nan)?median\.dim|mode|sort.*|topk|cum.*|embedding)|spmd\.read_rows": 1,
}
# To be comparable, these give eager mode's numbers here, and so run replicated. test_randomness.py shards them.
SHARDED_DRAWS = {str(op).removesuffix(".default") for op in REGISTRY.decompositions() if is_random(op)}


def is_excused(fallback, op, plan):
    if fallback.op.split()[0] in SHARDED_DRAWS:
        return True
    if "Its rule" not in fallback.remedy:
        return re.fullmatch(WITHOUT_RULE, op.full_name)
    nodes = {node.name: node for node in plan.nodes}
    name = fallback.op.split()[0]
    shapes = [nodes[source].shape for node in plan.nodes if node.op.split("[")[0] == name for source in node.inputs]
    needed = next((count for pattern, count in NEEDED_WHOLE.items() if re.fullmatch(pattern, name)), None)
    if name.startswith("aten._fft") and not op.name.endswith(("2", "n")):
        needed = 1
    is_cramped = needed and any(sum(size > 1 for size in shape) < needed + len(plan.mesh) for shape in shapes)
    return is_cramped or any(0 in shape for shape in shapes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", ops(), ids=lambda op: op.full_name)
def test_sample_inputs(op):
    ran = 0
    for function, tensors, mesh, shard in cases(op):
        torch.manual_seed(42)  # the seed that OpInfo's wrapper sets for random ops
        print("shapes", [tuple(x.shape) for x in tensors], "others", function.others, mesh, shard)
        plan = simulate(function, *tensors, mesh=mesh, shard=shard, strict=False)
        assert not [each for each in plan.fallbacks if not is_excused(each, op, plan)]
        ran += 1
    if not ran:
        pytest.skip("no sample has a tensor to split")
