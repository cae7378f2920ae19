"""The check between ranks, among ranks that are threads."""

import math
import time
import warnings

import pytest
from crowd import NAMES, Crowd, call

from spmd_compiler.runtime.checks import all_reduce, store_check


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Many threads are slow, and a rank that has waited turns to the store."""
    monkeypatch.setattr(store_check, "PROBE_INTERVAL", 100)


def connected(mesh):
    settle(crowd := Crowd(mesh))
    return crowd


def settle(crowd):
    """The first check connects, and the second deletes the first one's keys."""
    for _ in range(3):
        crowd.watch()
        assert errors_of(crowd.run(call)) == set()
    assert crowd.messages["store"] == 0


def errors_of(outcomes):
    errors = [each for each in outcomes if isinstance(each, str)]
    assert len(errors) in (0, len(outcomes)), "only some ranks raised"
    return set(errors)


@pytest.mark.parametrize("mesh", [(2, 1), (3, 1), (7, 1), (3, 6), pytest.param((32, 32), marks=pytest.mark.slow)])
def test_traffic_grows_with_the_logarithm_of_the_ranks(mesh):
    crowd = connected(mesh)
    steps = math.log2(len(crowd.members))
    assert 0 < max(crowd.hops.values()) <= steps + 2
    assert max(crowd.messages.values()) <= 2 * steps + 2
    assert crowd.store.num_keys() == 0
    crowd.watch(spoilt=(last := crowd.members[-1], 1))
    assert f"a result on rank {last} differs" in errors_of(crowd.run(call)).pop()


@pytest.mark.parametrize("number", range(4))
def test_a_difference_in_any_shard_on_any_rank_is_named(number):
    crowd = connected((3, 4))
    for culprit in crowd.members:
        crowd.watch(spoilt=(culprit, number), by=1e-3)
        [error] = errors_of(crowd.run(call))
        is_first = culprit == [0, 0, culprit // 4 * 4, culprit % 4][number]  # of the ranks with its shard
        assert NAMES[number] in error and (f"rank {culprit}'s" if is_first else f"on rank {culprit} differs") in error
    settle(crowd)


def test_flags_choices_and_bytes_reach_all_ranks():
    def job(checker):
        rank = checker.peers.rank
        return call(checker, flags=[rank == 6, False], choice=str(rank == 4), shared=bytes([rank + 1, 0] * 2500))

    crowd = Crowd((7, 1))
    for _ in range(3):  # through the store, and then past it
        assert crowd.run(job) == [([True, False], False, bytes([1, 0] * 2500))] * 7
    assert crowd.messages["store"] == 0
    assert all(each.is_unanimous for each in crowd.run(lambda checker: call(checker, choice="record")))


def test_one_rank_that_does_something_else_stops_all():
    crowd = connected((7, 1))
    [error] = errors_of(crowd.run(lambda checker: call(checker, program=checker.peers.rank == 6)))
    assert "different programs: ranks 0, 1, 2, 3, 4, 5 against rank 6" in error
    outcomes = crowd.run(lambda own: own.exchange({"failed": "fell"}, len, 200) if own.peers.rank == 5 else call(own))
    assert errors_of(outcomes) == {"Rank 5 fell"}
    settle(crowd)


def call_late(crowd, late, until, timeout):
    def job(checker):
        deadline = time.monotonic() + 60
        while checker.peers.rank == late and not until():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return call(checker, timeout)

    return crowd.run(job)


@pytest.mark.parametrize("late", [0, 1, 5])
def test_a_late_rank_hears_that_the_others_gave_up(monkeypatch, late):
    """Their messages are waiting for it, and must not make it think that all is well."""
    crowd = connected((6, 1))
    with monkeypatch.context() as patch:
        patch.setattr(store_check, "PROBE_INTERVAL", 0.05)
        outcomes = call_late(crowd, late, lambda: len(crowd.closed) == 5, timeout=1)
    [error] = errors_of(outcomes)
    assert f"rank {late} did not make this call" in error
    settle(crowd)
    assert crowd.store.num_keys() <= 2  # the counts of ranks that compile and that have left


def test_ranks_that_wait_say_so_once_and_go_on(monkeypatch):
    crowd = connected((3, 1))
    monkeypatch.setattr(store_check, "PROBE_INTERVAL", 0.05)
    monkeypatch.setattr(store_check, "NOTICE_AFTER", 0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert errors_of(call_late(crowd, 1, lambda: len(caught) == 2 and not time.sleep(0.5), timeout=60)) == set()
    assert len(caught) == 2 and not crowd.closed
    assert all("waited 0.5 s for rank 1 to reach a forward at " in str(each.message) for each in caught)
    assert all("crowd.py" in str(each.message) for each in caught)


def test_waiting_ranks_fetch_no_signatures(monkeypatch):
    """Each is as large as the model's list of weights, and on every probe all ranks would fetch all."""
    monkeypatch.setattr(store_check, "PROBE_INTERVAL", 0.01)
    crowd, fetched = Crowd((6, 1)), []
    for checker in crowd.checkers:
        checker.peers.store.get = lambda key: fetched.append(value := crowd.store.get(key)) or value
    signature = {"call": "a comparison", "checksums": "0" * 10_000}
    errors = crowd.run(lambda checker: checker.peers.rank == 5 or checker.exchange(signature, len, timeout=1))
    assert all("rank 5 did not make this call" in error for error in errors[:5])
    assert 0 < sum(map(len, fetched)) < 10_000


def test_ranks_that_cannot_connect_stay_with_the_store():
    crowd, tries = Crowd((2, 1)), []

    def refuse(name, rank, *_):
        tries.append(rank)
        raise RuntimeError("no route")

    crowd.connect = refuse
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            crowd.watch()
            assert errors_of(crowd.run(call)) == set()
    assert tries.count(0) == all_reduce.MAX_FAILURES
    assert ["GLOO_SOCKET_IFNAME" in str(each.message) for each in caught] == [True, True]
    crowd.watch(spoilt=(1, 0))
    assert "a leaf on rank 1 differs" in errors_of(crowd.run(call)).pop()
