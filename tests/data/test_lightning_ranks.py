"""`SpmdStrategy` on four real ranks, beside plain torch in one process."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from ranks import Scenarios
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import spmd_compiler
from spmd_compiler import SpmdError

lightning, torchmetrics = map(pytest.importorskip, ("lightning", "torchmetrics"))
scenario = Scenarios()
pytestmark = [pytest.mark.slow, pytest.mark.ranks]
RANK = int(os.environ.get("RANK", 0))


class Segmenter(lightning.LightningModule):
    def __init__(self, wrap=lambda net: spmd_compiler.compile(net, compile_after=99)):
        super().__init__()
        self.net = wrap(nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 3, padding=1)))
        self.matrix, self.means = torchmetrics.ConfusionMatrix("multiclass", num_classes=3), torchmetrics.CatMetric()
        self.outside, self.found = [torchmetrics.SumMetric()], {}

    def training_step(self, batch):
        self.found["noise"] = (batch[0] + torch.randn(batch[0].shape)).sum().item()
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.matrix.update(logits, batch[1])
        self.means.update(logits.mean((1, 2, 3)))
        self.outside[0].update(len(logits))
        self.log("loss", F.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("sum", logits.sum(), sync_dist=True, reduce_fx="sum")

    def on_validation_epoch_end(self):
        self.found |= {"count": self.outside[0].compute().item(), "groups": self.all_gather(RANK // 2).tolist()}

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def samples(count):
    images = torch.randn(count, 1, 6, 13, generator=torch.Generator().manual_seed(count))
    return TensorDataset(images, images[:, 0].abs().clamp(max=2).long())


def trainer(spatial=2, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = spmd_compiler.lightning.SpmdStrategy(spatial)
    options = {"max_epochs": 2, "num_sanity_val_steps": 0} | options
    return lightning.Trainer(accelerator="cpu", devices=4, strategy=strategy, **quiet | options)


def trains_as_one_process(spatial, *wrap):
    torch.manual_seed(RANK)  # the first rank's weights count
    module = Segmenter(*wrap)
    torch.manual_seed(0)
    net = Segmenter(lambda net: net).net
    torch.manual_seed(RANK)
    steps = 2 if spatial == 2 else 4
    trainer(spatial, accumulate_grad_batches=steps, gradient_clip_val=0.1).fit(module, DataLoader(samples(4)))
    optimizer, (images, labels) = torch.optim.SGD(net.parameters(), 0.5), samples(4).tensors
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(net(images), labels).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
    assert_close(module.net.state_dict(), net.state_dict())


@scenario
def gradients_are_averaged_once():
    trains_as_one_process(2)
    trains_as_one_process((2, 2))


@scenario
def a_module_that_is_not_compiled_runs_op_by_op():
    trains_as_one_process(2, lambda net: net)


@scenario
def each_sample_counts_once():
    module, (images, labels) = Segmenter(), samples(5).tensors
    (logged,) = trainer().validate(module, DataLoader(samples(5), 2), verbose=False)
    logits = nn.Sequential(*copy.deepcopy(module).net)(images).detach()
    assert logged == pytest.approx({"loss": F.cross_entropy(logits, labels).item(), "sum": logits.sum().item()}, 1e-5)
    assert module.found == {"count": 5, "groups": [0, 1]}
    assert_close(
        module.matrix.compute(), torchmetrics.functional.confusion_matrix(logits, labels, "multiclass", 0.5, 3)
    )
    assert_close(module.means.compute().sort().values, logits.mean((1, 2, 3)).sort().values)

    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            spmd_compiler.write_shards(written, prediction, at=slice(indices[0], indices[0] + 1))

    written = torch.zeros_like(logits)
    predictions = trainer(callbacks=Writer()).predict(module, DataLoader(samples(5)))
    assert_close(written[RANK // 2 :: 2], logits[RANK // 2 :: 2])
    assert_close(torch.cat(predictions).full_tensor(), logits[RANK // 2 :: 2])


@scenario
def early_stopping_and_a_call_with_plain_tensors():
    class Plain(Segmenter):
        def training_step(self, batch):
            return self.net(batch[0].full_tensor()).square().mean()

    stopping = lightning.pytorch.callbacks.EarlyStopping("loss", min_delta=9, patience=1)
    (fitting := trainer(callbacks=stopping, max_epochs=9)).fit(Plain(), *[DataLoader(samples(2))] * 2)
    assert fitting.current_epoch == 2


@scenario
def mistakes_raise_on_every_rank():
    class Stream(IterableDataset):
        def __init__(self, error=None):
            self.error = error

        def __iter__(self):
            yield from samples(3 - RANK // 2)
            if self.error and RANK == 2:
                raise self.error

    class Gathering(Segmenter):
        def on_validation_epoch_end(self):
            self.all_gather(torch.stack([x.full_tensor() for x in self.means.value]))

    def fit(dataset, *spatial, **options):
        trainer(*spatial, **options).fit(Segmenter(), DataLoader(dataset))

    mistakes = {
        "loader has ended before": lambda: fit(Stream(), use_distributed_sampler=False),
        "no such scan": lambda: fit(Stream(SpmdError("no such scan")), use_distributed_sampler=False),
        "have 1 to 2 batches": lambda: fit(samples(2 - RANK // 2), use_distributed_sampler=False),
        "This loader has no sampler": lambda: fit(Stream()),
        "all_gather gets the shape": lambda: trainer().validate(Gathering(), DataLoader(samples(3))),
        "do not divide into groups of 3": lambda: fit(samples(2), 3),
        "1 sample.s. for 2 groups": lambda: trainer().validate(Segmenter(), DataLoader(samples(1))),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(SpmdError, match=message):
            mistake()


@scenario
def a_reduction_in_the_last_round_of_uneven_groups_is_refused():
    """The group with no batch left would wait in a collective, until the launcher ends the job."""

    class Logging(Segmenter):
        def on_validation_batch_end(self, *_):
            self.log("step", 1.0, on_step=True, sync_dist=True)
            if RANK // 2:
                raise SpmdError("stopped")

    with pytest.raises(SpmdError, match="stopped" if RANK // 2 else "on_step=False"):
        trainer().validate(Logging(), DataLoader(samples(3)))


def environment(_):
    return {"CUDA_VISIBLE_DEVICES": "", "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "LOCAL_WORLD_SIZE": "4"}


results = scenario.fixture(4, timeout=400, environment=environment)


@pytest.mark.parametrize("name", scenario.cases())
def test_on_four_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    scenario.main()
