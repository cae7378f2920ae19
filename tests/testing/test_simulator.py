"""The simulator fails where real ranks would hang or be wrong."""

import pytest
import torch
import torch.nn.functional as F
from harness import simulate, tensor

from spmd_compiler.executors import simulator
from spmd_compiler.executors.network import CollectiveCall, Network
from spmd_compiler.planner import rank_pipeline
from spmd_compiler.testing import CollectiveMismatch, check
from spmd_compiler.torch_private.distributed import FUNCTIONAL
from spmd_compiler.transport.neighbours import send_receive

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

    def lower_and_break(graph, comm_config):
        lower(graph, comm_config)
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


def test_on_gpus_a_rank_names_only_its_neighbours(monkeypatch):
    lower, peers = rank_pipeline.lower_collectives, []

    def lower_and_look(graph, comm_config):
        lower(graph, comm_config)
        assert not graph.find_nodes(op="call_function", target=FUNCTIONAL.all_to_all_single.default)
        peers.append([node.args[1:5:2] for node in graph.find_nodes(op="call_function", target=send_receive)])

    monkeypatch.setattr(rank_pipeline, "lower_collectives", lower_and_look)
    simulate(lambda x: F.avg_pool1d(x.sin(), 3, 1, 1).sum(), tensor(1, 1, 20).detach(), mesh=(4,), machine="nvlink")
    assert peers == [[([1], [1])], [([0, 2], [0, 2])], [([1, 3], [1, 3])], [([2], [2])]]


def send(to, count=1):
    return CollectiveCall("send_receive", (0,), torch.ones(count), ([to], [count], [], []))


def receive(owner, count=1):
    return CollectiveCall("send_receive", (0,), torch.ones(0), ([], [], [owner], [count]))


REDUCE = CollectiveCall("all_reduce", (0,), torch.ones(1), ("sum",))


def run(*scripts):
    def rank(script):
        replies = []
        for call in script:
            replies.append((yield call).tolist())
        return replies

    return list(Network((len(scripts),)).run({(at,): rank(script) for at, script in enumerate(scripts)}).values())


def test_a_pair_of_ranks_needs_no_third():
    assert run([send(1, 2), REDUCE], [receive(0, 2), REDUCE], [REDUCE]) == [[[], [3]], [[1, 1], [3]], [[3]]]


@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        (([send(1), receive(1)], [send(0), receive(0)]), "wait for each other"),
        (([send(1), REDUCE], [REDUCE, receive(0)]), "wait for each other"),
        (([send(1)], []), "have finished"),
        (([send(1, 2)], [receive(0, 3)]), "but expect"),
    ],
)
def test_messages_that_would_hang(scripts, message):
    with pytest.raises(CollectiveMismatch, match=message):
        run(*scripts)
