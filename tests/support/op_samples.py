"""Torch's own sample inputs. SPMD_SAMPLES sets how many (sample, mesh) pairs each op gets."""

import os
import random
import re
from unittest import mock

import torch
import torch.utils._pytree as pytree
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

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
MESHES = [(2,), (3,), (2, 2)]


def ops():
    """No global holds these: each step searches the globals of its function for tensors, and would walk them all."""
    left_out = f"{UNRELATED}|{DEPENDS_ON_DATA}|{UNDEFINED_VALUES}"
    return [op for op in common_methods_invocations.op_db if not re.fullmatch(left_out, op.full_name)]


def cases(op):
    """Samples whose first tensor can be split, each with a mesh and the dimensions to split."""
    dtypes = op.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float64, torch.complex128, torch.int64) if each in dtypes), None)
    if dtype is None:
        return
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    with mock.patch("inspect.stack", list):  # torch looks there for a test of its own, which is slow
        given = op.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype != torch.int64)
    samples = []
    for sample in given:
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
        yield _on_tensors(op, leaves, structure), tensors, mesh, tuple(generator.sample(dims, len(mesh)))


def _on_tensors(op, leaves, structure):
    def function(*args):
        given = iter(args)
        filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, rest, kwargs = pytree.tree_unflatten(filled, structure)
        return op.op(first, *rest, **kwargs)

    function.others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
    return function
