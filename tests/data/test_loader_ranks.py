"""`distribute_loader` on three real ranks, beside the same loop in one process."""

import dataclasses
import itertools
import os
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from ranks import Scenarios, collectives_of
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import spmd_compiler
from spmd_compiler import SpmdError, comm, distribute_loader

scenario = Scenarios()
RANK = int(os.environ.get("RANK", 0))


class Scans(Dataset):
    def __init__(self, count=5, is_random=True, fails_at=None):
        self.count, self.is_random, self.fails_at, self.loaded = count, is_random, fails_at, 0

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        self.loaded += 1
        if number == self.fails_at:
            raise FileNotFoundError(f"scan {number}")
        noise = torch.rand(()) + np.random.rand() + random.random() if self.is_random else 0
        return {"image": torch.arange(28.0).view(1, 4, 7) + number + noise, "name": f"scan {number}", "grade": number}


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def seen(loader, limit=None, step=lambda: None):
    return [(each["name"], each["image"].tolist(), step()) for each in itertools.islice(loader, limit)]


def draw():
    return torch.rand(()).item(), np.random.rand(), random.random()


@scenario
def the_first_ranks_batches_count():
    for options in ({}, {"num_workers": 1}):
        seed(RANK)
        loader = distribute_loader(DataLoader(scans := Scans(), 2, shuffle=True, **options), -1)
        got = [seen(loader) for _ in range(2)]
        seed(0)
        assert got == [seen(DataLoader(Scans(), 2, shuffle=True, **options)) for _ in range(2)]
        assert len(loader) == 3 and loader.dataset is scans and scans.loaded == (0 if RANK or options else 10)


@scenario
def the_loop_draws_the_numbers_of_one_process():
    def run(wrap, is_random, step):
        seed(0)
        loader = wrap(DataLoader(Scans(is_random=is_random), shuffle=True))
        return seen(loader, 3, step), draw(), seen(loader, None, step), draw()

    for case in itertools.product((False, True), (draw, lambda: None)):
        assert run(lambda loader: distribute_loader(loader, -1), *case) == run(lambda loader: loader, *case), case


@scenario
def a_rank_with_a_seed_of_its_own_keeps_it():
    seed(RANK)
    before = torch.get_rng_state()
    seen(distribute_loader(DataLoader(Scans(), shuffle=True), -1))
    assert torch.equal(torch.get_rng_state(), before) == (RANK > 0)


@scenario
def the_next_batch_is_sent_ahead():
    class Resumable(DataLoader):
        state_dict = dict

    def leads(is_random=False, kind=DataLoader, **options):
        scans = Scans(3, is_random)
        found = [scans.loaded - at for at, _ in enumerate(distribute_loader(kind(scans), -1, **options), 1)]
        return comm.broadcast(None if RANK else found)

    assert leads() == [1, 1, 0] and leads(is_random=True) == [0, 1, 0]
    assert leads(prefetch=False) == leads(kind=Resumable) == [0, 0, 0]


@scenario
def a_generator_goes_on_after_a_break_and_may_refill_its_buffer():
    def refilling(buffer=torch.zeros(2, 7), count=torch.zeros(())):  # noqa: B008
        for number in range(5):
            yield buffer.fill_(number), count.fill_(number)

    stream = None if RANK else refilling()
    loader, again = (distribute_loader(stream, -1) for _ in range(2))
    passes = (itertools.islice(each, limit) for each, limit in ((loader, 1), (loader, 2), (again, 9)))
    got = [(x.mean().item(), count.item()) for each in passes for x, count in each]
    assert got == [(number, number) for number in range(5)]
    with pytest.raises(TypeError):
        len(loader)


@scenario
def a_break_loses_nothing():
    class Stream(IterableDataset):
        def __init__(self):
            self.numbers = itertools.count()

        def __iter__(self):
            return (torch.full((2, 7), number) for number in self.numbers)

    def run(wrap):
        shuffled = DataLoader(torch.arange(28).view(4, 1, 7), shuffle=True, generator=torch.Generator().manual_seed(0))
        loaders = map(wrap, [DataLoader(Stream()), shuffled, iter(list(torch.arange(84).view(12, 1, 7)))])
        return [x.tolist() for each in loaders for _ in range(3) for x in itertools.islice(each, 4)]

    assert run(lambda loader: distribute_loader(loader, -1)) == run(lambda loader: loader)


@scenario
def a_batch_may_have_no_sample():
    batches = [None, {"skipped": torch.tensor(3)}, [np.arange(3).tolist(), "a"]]
    assert list(loader := distribute_loader(batches, -1)) == batches and len(iter(loader)) == 3


@scenario
def metrics_count_each_sample_once():
    from monai.metrics import MSEMetric
    from torchmetrics import CatMetric, MeanSquaredError, SumMetric

    batches, mesh = list(torch.randn(2, 2, 1, 6)), DeviceMesh("cpu", [1, 2])
    alone = DeviceMesh("cpu", [0])
    for own, where in ((batches, None), (batches[RANK > 0 :][:1], mesh if RANK else alone)):
        total, count, values, rows = SumMetric(), SumMetric(), CatMetric(), MSEMetric(reduction="none")
        for x in distribute_loader(own, -1, where):
            total.update(x), count.update(len(x)), values.update(x), rows(x, 0 * x)
        x = torch.cat(batches)
        assert_close([total.compute().item(), count.compute().item()], [x.sum().item(), 4.0], rtol=1e-5, atol=1e-6)
        assert values.compute().tolist() == x.tolist()
        assert_close(rows.aggregate(), x.square().mean(-1))
    (x,) = distribute_loader(batches[:1], -1)
    (of_shards := MeanSquaredError()).update(x.to_local(), 0 * x.to_local())
    assert_close(of_shards.compute(), batches[0].square().mean())


@scenario
def two_loaders_at_once_and_set_epoch():
    def run(wrap):
        loaders = [wrap(DataLoader(Scans(is_random=False), sampler=DistributedSampler(range(5), 1, 0))) for _ in "ab"]
        getattr(loaders[1], "set_epoch", loaders[1].sampler.set_epoch)(3)
        return [seen(pair) + seen(loaders[0], 1) for pair in zip(*loaders)]

    assert run(lambda loader: distribute_loader(loader, -1)) == run(lambda loader: loader)


@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    more: object


class Pair(NamedTuple):
    mask: torch.Tensor
    grade: torch.Tensor


@scenario
def nested_batches_of_any_size_and_type():
    def batch(width):
        image = torch.randn(2, 3, 4, width).contiguous(memory_format=torch.channels_last)
        more = [Pair(image[:, 0] > 0, torch.tensor([3, 4])), {"same": image, "low": image.bfloat16(), 5: np.ones(2)}]
        return Sample(image, more)

    expected = [batch(width) for width in (13, 2, 4)]
    for got, want in zip(distribute_loader(expected, -1), expected, strict=True):
        (mask, grade), others = got.more
        assert type(got) is Sample and type(got.more[0]) is Pair and others["same"] is got.image
        assert (got.image.placements, mask.placements, type(grade)) == ((Shard(3),), (Shard(2),), torch.Tensor)
        assert got.image.stride() == want.image.stride()
        if whole := comm.gather(got, dst=1):
            assert_close([whole.image, whole.more], [want.image, want.more])
        assert (whole is None) == (RANK != 1)


@scenario
def a_datasets_error_is_raised_in_its_turn_on_all():
    batches, names = iter(distribute_loader(DataLoader(Scans(4, False, fails_at=2)), -1)), []
    with pytest.raises(FileNotFoundError, match="scan 2"):
        names.extend(batch["name"][0] for batch in batches)
    assert [*names, *(batch["name"][0] for batch in batches)] == ["scan 0", "scan 1", "scan 3"]


@scenario
def mistakes_raise_on_every_rank():
    class Short(list):
        def __len__(self):
            return 3

    def unpicklable():
        raise type("Local", (Exception,), {})("no such scan")
        yield

    def run(loader, dim=-1):
        list(distribute_loader(loader, dim))

    def leaves_alone():
        for _ in distribute_loader([torch.ones(2, 7)] * 4, -1):
            if RANK == 1:
                comm.broadcast(None)

    batches = [torch.ones(2, 7)]
    mistakes = {
        r"test_loader_ranks.py:\d+, dim=2 does not suit": lambda: run(batches, 2),
        "Ranks pass different dim": lambda: run(batches, int(RANK == 1)),
        "has ended after 1 batches, but its len.. is 3": lambda: run(Short(batches)),
        "takes an iterable": lambda: run(batches if RANK else None),
        "cannot be sent": lambda: run([(batches[0], lambda: 0)]),
        "share 0 of 3 on rank 0": lambda: run(DataLoader(Scans(), sampler=DistributedSampler(Scans()))),
        "the next batch of distribute_loader on ranks 0, 2": leaves_alone,
    }
    for message, mistake in mistakes.items():
        with pytest.raises(SpmdError, match=message):
            mistake()
    with pytest.raises(Exception, match="no such scan"):
        run(unpicklable())
    with pytest.warns(match="sent whole") if RANK == 0 else torch.no_grad():
        run([(batches[0], np.zeros(1 << 20, bool))])


def meta_tensors_keep_their_metadata(**options):
    from monai import data, losses, transforms

    flip = transforms.Flipd("image", 1)
    items = [{"image": data.MetaTensor(torch.randn(2, 5, 13), torch.eye(4) * at, {"name": f"{at}"})} for at in (1, 2)]
    loader, net = data.DataLoader(data.Dataset(items, flip), batch_size=2), nn.Conv2d(2, 2, 3, padding=1)

    def step(batch, call):
        batch["mask"] = call(batch["image"].clone().to(torch.float32)).sigmoid()
        loss = losses.DiceLoss()(batch["mask"], batch["image"].as_tensor() > 0)
        return loss.item(), torch.autograd.grad(loss, net.weight), batch["mask"].meta["name"], batch["mask"].affine

    (got,), (want,) = distribute_loader(loader, -1), loader
    compiled, results = spmd_compiler.compile(net, strict=True, **options), []
    assert "all_gather_into_tensor" not in dict(collectives_of(lambda: results.append(step(got, compiled))))
    results.append(step(want, net))
    assert results[0][2] == results[1][2] == ["1", "2"]
    assert_close(*([each[:2], each[3]] for each in results))
    assert all(isinstance(x, DTensor) and isinstance(x, data.MetaTensor) for x in got.values())
    got["image"].clone().applied_operations.pop()  # which must leave the original's
    with torch.no_grad(), pytest.warns(spmd_compiler.FallbackWarning):  # MONAI's transforms gather a DTensor
        for batch in filter(None, [got, {key: x.full_tensor() for key, x in got.items()}, comm.gather(got)]):
            for pair in zip(data.decollate_batch(batch), data.decollate_batch(want), strict=True):
                masks = [transforms.Invertd("mask", flip, "image")(item)["mask"] for item in pair]
                assert_close(*([type(x) is data.MetaTensor, x.as_tensor(), x.affine] for x in masks))


@scenario
def meta_tensors_op_by_op():
    meta_tensors_keep_their_metadata(compile_after=9)


@scenario.slow
def meta_tensors_compiled():
    meta_tensors_keep_their_metadata()


results = scenario.fixture(3, timeout=400, environment=lambda _: {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.ranks
@pytest.mark.parametrize("name", scenario.cases())
def test_on_three_ranks(results, name):
    if name.startswith(("meta_tensors", "metrics")):
        pytest.importorskip("monai")
        pytest.importorskip("torchmetrics")
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
