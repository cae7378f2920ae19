"""The false name of our tensor types. A failure here says that the code which reads that name has changed."""

import pytest
import torch
from torch import fx

from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.tensor_types import ShardedSubclass
from spmd_compiler.torch_private.subclasses import named_as_tensor


def subclass():
    return type("Own", (torch.Tensor,), {"__module__": "own_package.tensors"})


def test_our_types_carry_the_name():
    assert {(cls.__module__, cls.__qualname__) for cls in (Sharded, ShardedSubclass)} == {("torch", "Tensor")}


def test_opt_einsum_chooses_its_backend_by_that_name():
    opt_einsum = pytest.importorskip("opt_einsum")
    x = torch.ones(2, 2)
    infer_backend = opt_einsum.contract.__globals__["infer_backend"]
    assert infer_backend(x.as_subclass(subclass())) == "own_package"
    assert infer_backend(x.as_subclass(named_as_tensor(subclass()))) == "torch"


def module_annotated_with(cls):
    graph = fx.Graph()
    graph.output(graph.placeholder("x", type_expr=cls))
    return fx.GraphModule(torch.nn.Module(), graph)


def test_fx_looks_the_type_of_an_input_up_by_that_name():
    half_named = subclass()
    half_named.__module__ = "torch"
    with pytest.raises(AttributeError, match="Own"):
        module_annotated_with(half_named)
    assert "x : torch.Tensor" in module_annotated_with(named_as_tensor(subclass())).code
