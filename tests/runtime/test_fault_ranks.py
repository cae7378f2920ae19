"""One of three real ranks is late, freezes or dies. Every live rank must get an error that names it."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Scenarios, assert_identical_on_all_ranks, launch
from tiny_calls import RANK, data, layer, op_by_op, refused, split, spmd

import spmd_compiler
from spmd_compiler.runtime.checks import store_check
from spmd_compiler.runtime.world import join_world

scenario, fatal = Scenarios(), Scenarios()


@scenario
def one_rank_never_calls():
    model = spmd(layer(), timeout=60)
    model(data())
    model = spmd(model._orig_mod, timeout=2)
    if RANK == 2:
        dist.barrier()
    with refused("rank 2 did not make this call within 2 s"):
        model(data())  # the rank that comes too late hears the same
    if RANK != 2:
        dist.barrier()


def passes_the_store_by(step):
    peers = join_world().checker_of(None).peers
    with mock.patch.object(store_check, "PROBE_INTERVAL", 60):
        for _ in range(3):
            step()
        with mock.patch.object(peers, "store", mock.Mock(wraps=peers.store)) as store:
            step()
    assert not store.method_calls


def check(timeout=60):
    join_world().checker_of(None).check({"call": "a test"}, timeout)


@scenario
def steady_steps_pass_the_store_by():
    graph, by_ops, x = spmd(layer()), op_by_op(layer()), split(data())
    passes_the_store_by(lambda: graph(data()).sum().backward())
    passes_the_store_by(lambda: by_ops(x).to_local().sum().backward())
    draws, drawn = op_by_op(torch.rand_like), []
    torch.manual_seed(RANK)
    passes_the_store_by(lambda: drawn.append(draws(data())))
    assert_identical_on_all_ranks(drawn)
    with torch.profiler.profile() as profile:
        check()
    assert not [event.name for event in profile.events() if "gloo" in event.name]


@scenario
def a_rank_is_late_in_a_steady_call():
    passes_the_store_by(check)
    if RANK == 0:
        dist.barrier()
    with refused("rank 0 did not make this call within 1 s"):
        check(timeout=1)  # the first rank finds the others' messages waiting
    if RANK != 0:
        dist.barrier()
    passes_the_store_by(check)


@torch.library.custom_op("faults::fuse", mutates_args=())
def fuse(x: torch.Tensor) -> torch.Tensor:
    """The identity, whose gradient kills the process that asks for it. Large values freeze it."""
    if x.sum() < 0 and RANK == 2:
        os._exit(9)
    time.sleep(8 * (x.sum() > 1000 and RANK == 2))
    return x.clone()


fuse.register_fake(torch.empty_like)
fuse.register_autograd(lambda ctx, grad: fuse(grad))
spmd_compiler.register_rule(fuse, "ncw->ncw")


@fatal
def a_rank_dies_in_the_backward():
    model = layer()
    compiled = spmd(lambda x: fuse(model(x).square()))
    compiled(data()).sum().backward()
    with refused("The process of rank 2 has died"):
        (-compiled(data())).sum().backward()
    with refused("rank 2 has died"):
        compiled(data())
    time.sleep(2)  # the first rank hosts the store, which the second may still be reading


@fatal
def a_rank_exits_between_steps():
    for _ in range(2):  # the second is an all-reduce
        check()
    if RANK == 1:
        os._exit(0)
    with refused("The process of rank 1 has died or exited"):
        spmd(layer())(data())
    time.sleep(2)


@fatal
def a_rank_freezes_in_mid_step():
    hasty = spmd(lambda x: fuse(x).sum(), timeout=2)
    hasty(data())
    time.sleep(4 * (RANK == 2))
    dist.barrier()  # the user's own collectives keep the group's time-out
    with refused("sent nothing for 2 s.*`timeout`"):
        hasty(data() + 1000)
    time.sleep(8 * (RANK == 0))  # it hosts the store


class Failing:
    """A store whose rank stops at its first use of a method, once all ranks have posted their signatures."""

    def __init__(self, store, method, stop):
        self.store, self.method, self.stop = store, method, stop

    def __getattr__(self, name):
        return (lambda *_: self.stop()) if name == self.method else getattr(self.store, name)


def stop_inside_a_check(method, stop, message):
    checker = join_world().checker_of(None)
    if RANK == 2:
        time.sleep(1)  # the last to come is the one that validates
        checker.peers.store = Failing(checker.peers.store, method, stop)
    with refused(message):
        checker.exchange({"call": "a test"}, lambda _: None, timeout=6)
    time.sleep(2)


@fatal
def a_rank_dies_before_it_is_counted():
    stop_inside_a_check("add", lambda: os._exit(9), "rank 2 has died")


@fatal
def the_validator_freezes():
    stop_inside_a_check("compare_set", lambda: time.sleep(12) or os._exit(9), "silent for 6 s")


results = scenario.fixture(3, "a_rank_dies_in_the_backward")


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario)
def test_on_three_ranks(results, name):
    for rank, exit_code in zip(results, (0, 0, 9)):  # the last scenario kills a rank
        rank.require_success(name, exit_code)


@pytest.mark.ranks
def test_a_rank_dies_in_mid_step(results):
    for rank in results[:2]:
        rank.require_success("a_rank_dies_in_the_backward")


@pytest.mark.ranks
def test_a_rank_exits_between_steps(tmp_path):
    first, _, third = launch(__file__, 3, tmp_path, "a_rank_exits_between_steps", timeout=200)
    for rank in (first, third):
        rank.require_success("a_rank_exits_between_steps")


@pytest.mark.slow
@pytest.mark.ranks
def test_a_rank_freezes_in_mid_step(tmp_path):
    for rank in launch(__file__, 3, tmp_path, "a_rank_freezes_in_mid_step", timeout=200):
        rank.require_success("a_rank_freezes_in_mid_step")


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("name", ["a_rank_dies_before_it_is_counted", "the_validator_freezes"])
def test_a_rank_stops_inside_a_check(tmp_path, name):
    for rank in launch(__file__, 3, tmp_path, name, timeout=100)[:2]:
        rank.require_success(name)


if __name__ == "__main__":
    Scenarios(scenario | fatal).main()
