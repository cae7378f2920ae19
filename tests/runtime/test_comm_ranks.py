"""`comm.broadcast`, `scatter` and `gather` on three real ranks."""

import os

import pytest
import torch
from ranks import Scenarios

from spmd_compiler import SpmdError, comm, distribute

scenario = Scenarios()
RANK = int(os.environ.get("RANK", 0))


@scenario
def comm_round_trip():
    whole = torch.arange(2 * 3 * 2 * 4.0).view(2, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    own = whole if RANK == 1 else None
    got = comm.broadcast(own, src=1)
    assert torch.equal(got, whole) and got.stride() == whole.stride() and (got is whole) == (RANK == 1)
    for dim, sizes in ((-1, None), (2, [0, 2, 0]), (1, None)):
        part = comm.scatter(own, dim=dim, sizes=sizes, src=1)
        assert torch.equal(part, whole.split(sizes or {-1: [2, 2, 0], 1: [1, 1, 1]}[dim], dim)[RANK])
        assert RANK != 1 or part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        joined = comm.gather(part, dim=dim, dst=2)
        assert torch.equal(joined, whole) if RANK == 2 else joined is None
        assert RANK != 2 or dim == 1 or joined.is_contiguous(memory_format=torch.channels_last)
    mixed = comm.gather(whole if RANK else whole.contiguous(), dim=0)
    assert RANK or mixed.is_contiguous()


@scenario
def comm_fills_the_callers_buffers():
    whole, own = torch.arange(12).view(2, 6), torch.arange(12).view(2, 6) if RANK == 0 else None
    for make in (lambda *shape: torch.zeros(shape).long(), lambda *shape: torch.zeros(*shape, 2).long()[..., 0]):
        copy, part, joined = make(2, 6), make(2, 2), make(2, 6)
        assert comm.broadcast(own, out=copy) is copy and torch.equal(copy, whole)
        assert comm.scatter(own, dim=1, out=part) is part and torch.equal(part, whole.chunk(3, 1)[RANK])
        assert comm.gather(part, dim=-1, out=joined if RANK == 0 else None) is (joined if RANK == 0 else None)
        assert RANK or torch.equal(joined, whole)


@scenario
def comm_on_a_subgroup():
    mesh = torch.distributed.device_mesh.DeviceMesh("cpu", [1, 2])
    if RANK:
        assert comm.broadcast(torch.tensor(True) if RANK == 2 else None, src=1, mesh=mesh).item()
        assert comm.scatter(torch.tensor([1j, 2j]) if RANK == 1 else None, dim=0, mesh=mesh).item() == RANK * 1j
    else:
        with pytest.raises(SpmdError, match="not in the mesh"):
            comm.broadcast(None, mesh=mesh)


class Scan(torch.Tensor):
    pass


def batch():
    image = torch.arange(2 * 3 * 4 * 7.0).view(2, 3, 4, 7).as_subclass(Scan)
    image.spacing = 1.5
    return {"image": image, "more": [image[:, 0].as_subclass(torch.Tensor) > 9, torch.tensor(2), "a name"]}


def assert_same(got, want):
    assert type(got["image"]) is Scan and got["image"].spacing == 1.5 and got["more"][2] == "a name"
    torch.testing.assert_close([got["image"], *got["more"][:2]], [want["image"], *want["more"][:2]])


@scenario
def comm_takes_batches_and_subclasses():
    own = batch() if RANK == 1 else None
    assert_same(got := comm.broadcast(own, src=1), batch())
    assert (got is own) == (RANK == 1) and comm.broadcast({"epoch": 3 + RANK}) == {"epoch": 3}
    part = comm.scatter(own, dim=-1, sizes=[5, 0, 2], src=1)
    assert part["image"].shape[-1] == part["more"][0].shape[-1] == [5, 0, 2][RANK] and part["more"][1] == 2
    joined = comm.gather(part, dim=-1, dst=2)
    assert_same(joined, batch()) if RANK == 2 else None
    assert (joined is None) == (RANK != 2)


@scenario
def comm_gathers_a_dtensor_on_one_rank():
    whole, out = torch.randn(3, 2), torch.empty(3, 2) if RANK == 1 else None
    for dim, mesh in ((1, None), ((0, 1), (1, 3))):
        got = comm.gather(distribute(whole, dim, mesh), dst=1, out=out)
        assert got is out and (RANK != 1 or torch.equal(got, whole))


@scenario
def comm_names_the_rank_at_fault():
    own, is_culprit = torch.ones(6) if RANK == 0 else None, RANK == 1
    mistakes = {
        "Rank 1 passed out with shape": lambda: comm.broadcast(own, out=torch.ones(6 + is_culprit)),
        "Rank 1 passed out with dtype": lambda: comm.scatter(
            own, dim=0, out=torch.ones(2).int() if is_culprit else None
        ),
        "Rank 1 passed out with device": lambda: comm.broadcast(
            own, out=torch.ones(6, device="meta") if is_culprit else None
        ),
        r"Rank 0 passed sizes=\[1, 2, 2\]": lambda: comm.scatter(own, dim=0, sizes=[1, 2, 2] if RANK == 0 else None),
        "Rank 0 is the source, but passed None": lambda: comm.broadcast(None),
        "Rank 0 passed a part with shape": lambda: comm.gather(torch.ones(2, 3 if RANK else 4), dim=0),
        "Rank 1 passed dim=3": lambda: comm.gather(torch.ones(2), dim=3 * is_culprit),
        "different structures": lambda: comm.gather({"ab"[is_culprit]: torch.ones(2)}, dim=0),
        "cannot be sent": lambda: comm.broadcast([lambda: 0] if RANK == 0 else None),
        "only gather takes a DTensor": lambda: comm.broadcast(distribute(torch.ones(3), 0)),
        "must be an integer": lambda: comm.gather(torch.ones(2), dim=0.5 if is_culprit else 0),
        "comm.gather on rank 1": lambda: comm.gather(torch.ones(2), dim=0) if is_culprit else comm.broadcast(own),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(SpmdError, match=message):
            mistake()


results = scenario.fixture(3)


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario)
def test_on_three_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
