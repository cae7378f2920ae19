"""Torch's own sample inputs, for every op that has a rule or decomposes into such ops.

SPMD_SAMPLES sets how many (sample, mesh) pairs each op gets.
"""

import os
import random
import re

import pytest
import torch
import torch.utils._pytree as pytree
from harness import simulate
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from spmd_compiler.rules.registry import REGISTRY, is_random

SAMPLES = int(os.environ.get("SPMD_SAMPLES", 2))
UNRELATED = (
    r"(linalg\.(?!vector_norm|vecdot)|signal|special|sparse|masked\.|jiterator|torch\.|_segment|polygamma|mvlgamma).*"
    r"|cholesky.*|lu.*|svd.*|pca_lowrank|geqrf|ormqr|pinverse|logdet|matrix_exp|triangular_solve|norm\.nuc|.*_cross_entropy\..*"
    r"|as_strided\.partial_views|native_batch_norm|bmm\..*|to_sparse|hash_tensor|chalf|to|resize_.*|broadcast_shapes"
)
DEPENDS_ON_DATA = (
    r"item|equal|allclose|nonzero|argwhere|unique.*|masked_select|bincount|histogram.*|repeat_interleave|combinations"
    r"|cov|corrcoef|.*quantile|.*ctc_loss|.*gaussian_nll_loss|.*one_hot|.*embedding_bag|istft|unravel_index|narrow|tensor_split|index_fill|index_put"
)
UNDEFINED_VALUES = r"(new_)?empty.*"
WITHOUT_RULE = (
    r"addbmm|cdist|diagonal_scatter|isin|masked_scatter|(nan)?median|as_strided.*|.*fractional_max_pool.*|.*\.bilinear"
    r"|.*rrelu|.*pdist|histc|searchsorted|nonzero_static|index_reduce.*|_unsafe_masked_index.*|put|take|multinomial"
)
# For these, the dimensions that their rule needs whole: a sample may have no other to move its split to.
NEEDED_WHOLE = {
    r"aten\.(diagonal|max_unpool2d|grid_sampler_2d.*)": 2,
    r"aten\.(max_unpool3d|grid_sampler_3d.*|_fft_...|index.*|scatter.*|gather)": 3,
    r"aten\.(kthvalue|(nan)?median\.dim|mode|sort.*|topk|cum.*|embedding)|spmd\.read_rows": 1,
}
# To be comparable, these draw eager mode's numbers here, and so run whole. test_randomness.py has them split.
SHARDED_DRAWS = {str(op).removesuffix(".default") for op in REGISTRY.decompositions() if is_random(op)}
MESHES = [(2,), (3,), (2, 2)]

OPS = [op for op in op_db if not re.fullmatch(f"{UNRELATED}|{DEPENDS_ON_DATA}|{UNDEFINED_VALUES}", op.full_name)]


def cases(op):
    """Samples whose first tensor can be split, each with a mesh and the dimensions to split."""
    dtypes = op.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float64, torch.complex128, torch.int64) if each in dtypes), None)
    if dtype is None:
        return
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = []
    for sample in op.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype != torch.int64):
        leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if tensors and 1 < tensors[0].numel() < 1e5:
            samples.append((leaves, structure, tensors))
    generator = random.Random(op.full_name)
    generator.shuffle(samples)
    meshes = generator.sample(MESHES, 3)
    count = (SAMPLES + 1) // 2 if isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) else SAMPLES
    for number in range(count if samples else 0):
        leaves, structure, tensors = samples[number % len(samples)]
        dims = [dim for dim, size in enumerate(tensors[0].shape) if size > 1]
        mesh = meshes[number % 3] if len(meshes[number % 3]) <= len(dims) else (4,)
        yield leaves, structure, tensors, mesh, tuple(generator.sample(dims, len(mesh)))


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_sample_inputs(op):
    ran = 0
    for leaves, structure, tensors, mesh, shard in cases(op):

        def function(*args, leaves=leaves, structure=structure):
            given = iter(args)
            filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            first, rest, kwargs = pytree.tree_unflatten(filled, structure)
            return op.op(first, *rest, **kwargs)

        torch.manual_seed(42)  # the seed that OpInfo's wrapper sets for random ops
        print(
            "shapes",
            [tuple(x.shape) for x in tensors],
            "leaves",
            [x for x in leaves if not torch.is_tensor(x)],
            mesh,
            shard,
        )
        plan = simulate(function, *tensors, mesh=mesh, shard=shard, strict=False)
        assert not [each for each in plan.fallbacks if not is_excused(each, op, plan)]
        ran += 1
    if not ran:
        pytest.skip("no sample has a tensor to split")
