"""Meetings that pass the store by, among ranks that are threads."""

import itertools
import math
import warnings

import pytest
from meetings import Crowd, MemoryStore, MemoryWire, steady_traffic

from spmd_compiler.runtime import meeting, shortcut, sketches
from spmd_compiler.runtime.summaries import Routine
from spmd_compiler.torch_private import gloo

AGREED = [False, False]


def connected(mesh):
    crowd = Crowd(mesh, least_wait=20)
    settle(crowd)
    return crowd


def settle(crowd):
    for _ in range(3):
        crowd.note()
        assert crowd.run(crowd.call) == [AGREED] * len(crowd.channels)
    assert took_the_shortcut(crowd)


def took_the_shortcut(crowd):
    return crowd.messages["store"] <= 10  # the verdict, and the last meeting's four keys


def test_traffic_grows_with_the_logarithm_of_the_ranks():
    few, many = steady_traffic((4, 4)), steady_traffic((32, 32))
    assert many.hops <= 3 * math.log2(1024)
    assert many.busiest <= 3 * math.log2(1024)
    assert many.at_store == few.at_store
    assert many.largest <= few.largest + 16  # the digits of coordinates
    assert steady_traffic((4, 4), by_store=True).busiest > 3 * math.log2(1024)


@pytest.mark.parametrize("number", range(4))
def test_a_difference_in_any_part_on_any_rank_is_named(number):
    crowd = connected((3, 6))
    for culprit in (7, 11, 17):
        crowd.note(spoilt=(culprit, number))
        [error] = set(crowd.run(crowd.call))
        assert "previous step was wrong" in error and f"on rank {culprit} differed" in error


def test_notes_wait_for_a_device_that_is_behind(monkeypatch):
    crowd = connected((7, 1))
    crowd.note(spoilt=(6, 0))
    [note], read = crowd.channels[6].history.notes.values(), sketches.Sketch.read
    with monkeypatch.context() as patch:
        patch.setattr(sketches.Sketch, "read", lambda own: None if own in note.sketches.values() else read(own))
        assert crowd.run(crowd.call) == [AGREED] * 7 and took_the_shortcut(crowd)
    assert all("a leaf on rank 6 differed" in error for error in crowd.run(crowd.call))


def test_one_wish_reaches_all_and_one_other_program_stops_all():
    crowd = connected((7, 1))
    assert crowd.run(lambda channel: crowd.call(channel, new=channel.rank == 6)) == [[False, True]] * 7
    assert took_the_shortcut(crowd)
    [error] = set(crowd.run(lambda channel: crowd.call(channel, program=channel.rank == 6)))
    assert "different programs: ranks 0, 1, 2, 3, 4, 5 against rank 6" in error
    [error] = set(crowd.run(lambda own: own.meet({"failed": "fell"}, len, 200) if own.rank == 5 else crowd.call(own)))
    assert error == "Rank 5 fell"
    assert crowd.run(crowd.call) == [AGREED] * 7 and took_the_shortcut(crowd)


@pytest.mark.parametrize("rank", range(6))
def test_a_wire_that_fails_at_any_moment_changes_no_verdict(monkeypatch, rank):
    crowd, left = connected((3, 2)), [-1]

    def failing(method):
        def use(wire, *arguments):
            left[0] -= wire.rank == rank
            if wire.rank == rank and left[0] == 0:
                wire.__del__()
                raise RuntimeError("cut")
            return method(wire, *arguments)

        return use

    for name in ("send", "receive"):
        monkeypatch.setattr(MemoryWire, name, failing(getattr(MemoryWire, name)))
    for moment in itertools.count(1):
        left[0] = moment
        assert crowd.run(crowd.call) == [AGREED] * 6
        if left[0] > 0:
            break
        settle(crowd)
    assert moment > 2 and len(crowd.values) == 1


@pytest.mark.parametrize("late", [0, 1, 5])
def test_a_late_rank_hears_that_the_others_gave_up(monkeypatch, late):
    """The first rank finds every summary waiting for it."""
    monkeypatch.setattr(meeting, "PROBE_INTERVAL", 0.05)
    monkeypatch.setattr(gloo, "has_hung_up", lambda rank: False)
    crowd = connected((6, 1))
    crowd.least_wait = 0
    verdict = crowd.written[f"{crowd.channels[0].meetings + 1}/verdict"]

    def call(channel):
        assert channel.rank != late or verdict.wait(20)
        return crowd.call(channel, timeout=1)

    [error] = set(crowd.run(call))
    assert f"rank {late} did not make this call" in error
    crowd.least_wait = 20
    settle(crowd)


def test_waiting_ranks_fetch_no_headers(monkeypatch):
    """Each is as large as the model's list of weights, and on every probe all ranks would fetch all."""
    monkeypatch.setattr(meeting, "PROBE_INTERVAL", 0.01)
    monkeypatch.setattr(gloo, "has_hung_up", lambda rank: False)
    crowd, fetched, get = Crowd((6, 1), least_wait=0), [], MemoryStore.get
    monkeypatch.setattr(MemoryStore, "get", lambda store, key: fetched.append(value := get(store, key)) or value)
    header = {"call": "a comparison", "prints": "0" * 10_000}
    errors = crowd.run(lambda channel: channel.rank == 5 or channel.meet(header, len, timeout=1))
    assert all("rank 5 did not make this call" in error for error in errors[:5])
    assert sum(map(len, fetched)) < 10_000


def test_ranks_that_cannot_connect_stay_with_the_store():
    crowd, tries = Crowd((2, 1), least_wait=20), []

    def refuse(store, *_):
        tries.append(store.rank)
        raise RuntimeError("no route")

    for channel in crowd.channels:
        channel.shortcut = shortcut.Shortcut(channel.members, channel.rank, refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            assert crowd.run(lambda channel: channel.meet({}, len, 200, Routine())) == [2, 2]
    assert tries.count(0) == shortcut.MAX_FAILURES
    assert ["GLOO_SOCKET_IFNAME" in str(each.message) for each in caught] == [True, True]
