"""Torch's own sample inputs, as the DTensors that a call returns, on two real ranks."""

import os
import re
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from op_samples import cases, ops
from ranks import Scenarios, launch, whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

import spmd_compiler

scenario = Scenarios()


def outcome(function, leaves, given):
    """Return the results, and the gradients that a weighted sum of them gives the leaves."""
    torch.manual_seed(42)
    results = tree_leaves(function(*given))
    ends = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    weights = [torch.linspace(-1, 2, x.numel(), dtype=torch.float64).view(x.shape).to(x.dtype) for x in ends]
    sources = [x for x in leaves if x.requires_grad]
    return results, torch.autograd.grad(ends, sources, weights, materialize_grads=True) if ends and sources else ()


def verify(function, tensors, dim, to_dtensor, mesh):
    """Make the first operand one of our DTensors, and also every second one of the others that has its shape."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    want = outcome(function, leaves, [x.clone() for x in leaves])
    chosen = [at for at, x in enumerate(tensors) if x.shape == tensors[0].shape][::2]
    for at in chosen:
        leaves[at] = distribute_tensor(leaves[at], mesh, [Shard(dim)], src_data_rank=None)
    results, gradients = outcome(
        function, leaves, [to_dtensor(x) if isinstance(x, DTensor) else x.clone() for x in leaves]
    )
    assert not [x for x in (*results, *gradients) if type(x) is DTensor], "DTensor's own rules made a result"
    got = [list(map(whole, each)) for each in (results, gradients)]
    torch.testing.assert_close(got, list(map(list, want)), equal_nan=True)


@scenario
def sweep():
    warnings.simplefilter("ignore")
    mesh, failures, ran = init_device_mesh("cpu", (2,)), {}, 0
    to_dtensor = spmd_compiler.compile(torch.clone, compile_after=10**6, fallback_random=True, timeout=20)
    for op in (op for op in ops() if re.fullmatch(os.environ.get("SPMD_OPS", ".*"), op.full_name)):
        for function, tensors, _, shard in cases(op):
            try:
                verify(function, tensors, shard[0], to_dtensor, mesh)
            except Exception:
                failures[op.full_name] = traceback.format_exc()[-1000:]
            dist.barrier()
            ran += 1
    return {"failures": failures, "ran": ran}


@pytest.mark.slow
@pytest.mark.ranks
def test_sample_inputs(tmp_path):
    # Torch takes some samples from sets of strings, whose order differs between processes.
    samples = {"SPMD_SAMPLES": os.environ.get("SPMD_SAMPLES", "1"), "PYTHONHASHSEED": "0"}
    for rank in launch(__file__, 2, tmp_path, timeout=3000, environment=lambda _: samples):
        assert rank["sweep"]["failures"] == {} and rank["sweep"]["ran"]


if __name__ == "__main__":
    scenario.main()
