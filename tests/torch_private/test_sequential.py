"""The patch of `nn.Sequential.forward`. A failure here says that torch has changed what it replaces, or why."""

import ast
import inspect
import textwrap

import torch
from torch import nn

from spmd_compiler.torch_private import sequential


def test_torchs_forward_is_still_the_plain_loop_that_the_patch_unrolls():
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(nn.Sequential.forward))).body
    statements = function.body[1:] if ast.get_docstring(function) else function.body
    assert ast.unparse(function.args) == "self, input"
    assert list(map(ast.unparse, statements)) == ["for module in self:\n    input = module(input)", "return input"]


class Break(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x


def compiled_ops(model):
    def backend(graph, _):
        ops.extend(node.target.__name__ for node in graph.graph.nodes if node.op == "call_function")
        return graph

    ops, x = [], torch.ones(2)
    torch.compiler.reset()
    assert torch.equal(torch.compile(lambda x: model(x), backend=backend)(x), x.tanh().sigmoid())
    return ops


def test_only_with_the_patch_are_the_layers_around_a_break_compiled():
    model, original = nn.Sequential(nn.Tanh(), Break(), nn.Sigmoid()), nn.Sequential.forward
    assert compiled_ops(model) == []
    with sequential.unrolling([model]):
        with sequential.unrolling([]):
            pass
        assert compiled_ops(model) == ["tanh", "sigmoid"]
    assert nn.Sequential.forward is original
