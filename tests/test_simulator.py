"""The simulator fails where real ranks would hang or be wrong."""

import pytest
import torch
import torch.nn.functional as F
from harness import tensor

from spmd_compiler import rank_pipeline
from spmd_compiler.testing import CollectiveMismatch, check, simulator
from spmd_compiler.torch_private import FUNCTIONAL

aten = torch.ops.aten


def model(x):
    return F.avg_pool1d(x.sin(), 3, 1).amax(-1)


def bypass(node):
    node.target, node.args = aten.clone.default, node.args[:1]


def miscount(node):
    node.update_arg(1, [count + 1 for count in node.args[1]])


def negate(node):
    node.target = aten.neg.default


@pytest.mark.parametrize(
    ("target", "sabotage", "error", "message"),
    [
        (FUNCTIONAL.all_to_all_single.default, bypass, CollectiveMismatch, "different collectives"),
        (FUNCTIONAL.all_to_all_single.default, miscount, CollectiveMismatch, "but expect"),
        (FUNCTIONAL.all_reduce.default, bypass, CollectiveMismatch, "have finished"),
        (
            FUNCTIONAL.all_reduce.default,
            lambda node: node.update_arg(1, "min"),
            CollectiveMismatch,
            "different arguments",
        ),
        (aten.sin.default, negate, AssertionError, "output differs from one process"),
    ],
)
def test_a_fault_on_one_rank_is_a_failure(monkeypatch, target, sabotage, error, message):
    lower, lowered = rank_pipeline.lower_collectives, []

    def lower_and_break(graph, wiring):
        lower(graph, wiring)
        lowered.append(graph)
        if len(lowered) == 1:
            sabotage(graph.find_nodes(op="call_function", target=target)[0])

    x = tensor(1, 1, 8).detach()
    assert max(check(model, x).errors.values()) < 1e-12
    monkeypatch.setattr(rank_pipeline, "lower_collectives", lower_and_break)
    monkeypatch.setattr(simulator, "_call", tolerant(simulator._call))
    with pytest.raises(error, match=message):
        check(model, x)


def tolerant(call):
    """Let a rank that skipped an exchange read garbage, as it might for real."""
    return lambda op, args, kwargs: (
        args[0].new_zeros(args[1]) if op is aten.view.default and not args[0].numel() else call(op, args, kwargs)
    )
