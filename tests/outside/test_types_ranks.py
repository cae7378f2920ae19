"""Tensor subclasses keep their type and attributes through a call, on real ranks."""

import operator
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from far_reaching import Net
from ranks import Scenarios, collectives_of, launch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision import tv_tensors

import spmd_compiler
from spmd_compiler import SpmdError

scenario = Scenarios()
pytestmark = pytest.mark.ranks
OP_BY_OP = {"shard": -1, "compile_after": 99}


class Measured(torch.Tensor):
    """Its unit follows what is computed."""

    unit = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            unit = next(x.unit for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, cls))
            result.unit = f"{unit}^2" if function is torch.square else unit
        return result


def measured(unit, shape=(2, 2, 5, 13)):
    x = torch.randn(shape).as_subclass(Measured)
    x.unit = unit
    return x


def scan(spacing):
    from monai.data import MetaTensor, list_data_collate

    return list_data_collate(
        [MetaTensor(torch.randn(2, 5, 13), torch.eye(4) * spacing * at, {"name": f"{spacing} {at}"}) for at in (1, 2)]
    )


def picture(_):
    return tv_tensors.Image(torch.randn(2, 2, 5, 13))


def model(breaks=False):
    def forward(self, x):
        y = checkpoint(self.first, x.clone(), use_reentrant=False).relu_()
        if breaks:
            torch._dynamo.graph_break()
        y = torch.cat([self.last(y), x], 1)
        return y, torch.square(y), y[1], y.max(1).values, x.clone(), x[..., 1:], self.last.weight * 2

    torch.manual_seed(0)
    return Net(forward, first=nn.Conv2d(2, 3, 3, padding=1), last=nn.Conv2d(3, 2, 3, padding=1))


def described(x):
    return type(x), repr(sorted(vars(x).items()))


def keeps_types(compiled, net, samples):
    for x in samples:
        results = []
        for call in (compiled, net):
            net.zero_grad()
            outputs = call(x)
            sum(y.sum() for y in outputs).backward()
            values = [y.as_subclass(torch.Tensor) for y in (*outputs, *(w.grad for w in net.parameters()))]
            results.append((list(map(described, outputs)), values))
        assert results[0][0] == results[1][0]
        assert_close(results[0][1], results[1][1])


@scenario
def op_by_op():
    keeps_types(spmd_compiler.compile(net := model(), **OP_BY_OP), net, [measured("K"), picture(0), scan(2)])


def compiles_once(compiled, net, make):
    keeps_types(compiled, net, [make(1)])
    with torch.compiler.set_stance("fail_on_recompile"):
        keeps_types(compiled, net, [make(2), make(3)])
        assert "all_to_all_single" in dict(collectives_of(lambda: compiled(make(4))))


@scenario.slow
def across_a_break():
    net = model(breaks=True)
    for make in (scan, measured, picture):
        compiles_once(spmd_compiler.compile(net, shard=-1), net, make)


@scenario.slow
def with_the_bare_backend():
    net = model()
    for make in (scan, measured, picture):
        compiles_once(torch.compile(net, backend="spmd", options={"shard": -1}, fullgraph=True), net, make)


def asks_for_types(compile):
    from monai.data import MetaTensor

    def scaled(x):
        return (x * 2).sin() * x.affine[0, 0, 0] * (x + 1).affine[1, 0, 0]

    def checked(x):
        y = x * 2
        return y.as_tensor() if isinstance(y, MetaTensor) and hasattr(y + 1, "meta") else y + 1

    def moved(x):
        y = x * 2
        y.affine = x.affine * 3
        return y + 1

    def branches(x):
        return x * 2 if type(x) is MetaTensor else x

    for function in (scaled, checked, moved, branches):
        compiled = compile(function)
        for x in (scan(1), scan(2)):
            got, want = compiled(x), function(x)
            assert described(got) == described(want)
            assert_close(got, want)


@scenario
def the_model_reads_attributes():
    asks_for_types(lambda function: spmd_compiler.compile(function, **OP_BY_OP))


@scenario.slow
def a_compiled_model_reads_attributes():
    asks_for_types(lambda function: spmd_compiler.compile(function, shard=-1))
    asks_for_types(lambda function: torch.compile(function, backend="spmd"))


@scenario
def what_cannot_be_kept_is_refused():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is torch.sin else result

    x = torch.randn(2, 13)
    with pytest.raises(SpmdError, match=r"test_types_ranks.* Doubling changes what an op computes"):
        spmd_compiler.compile(lambda x: torch.sin(x), **OP_BY_OP)(x.as_subclass(Doubling))
    with pytest.raises(SpmdError, match="makes a Measured"):
        spmd_compiler.compile(lambda x: x.sin().as_subclass(Measured), **OP_BY_OP)(x)


@scenario
def a_dtensor_passes_for_the_subclass():
    def compute(call, x, other):
        y = call(x)[0]
        y[..., :3].mul_(2)
        total = torch.square(y).sum()
        return [
            y,
            y.data,
            y.to(torch.float32),
            other * y[:, :2],
            total,
            total.detach() * 2,
            y.as_subclass(torch.Tensor),
        ]

    net, other = model(), torch.randn(2, 2, 5, 13)
    for x in (measured("K"), picture(0), scan(2)):
        got = compute(spmd_compiler.compile(net, **OP_BY_OP), spmd_compiler.distribute(x, -1), other)
        want = compute(net, x, other)
        for ours, eager in zip(got, want, strict=True):
            assert isinstance(ours, DTensor) and isinstance(ours, type(x)) == isinstance(eager, type(x))
            assert described(ours.full_tensor()) == described(eager)
            assert_close(ours.full_tensor().as_subclass(torch.Tensor), eager.as_subclass(torch.Tensor))
        assert_close(*(torch.autograd.grad(each[4], net.first.weight) for each in (got, want)))
    product = spmd_compiler.compile(torch.mul, **OP_BY_OP)(spmd_compiler.distribute(other, -1), measured("K"))
    assert product.unit == "K" and product.placements == (Shard(3),)


@scenario
def a_subclass_meets_an_output():
    x = torch.randn(2, 2, 5, 13)
    y = spmd_compiler.compile(torch.sin, **OP_BY_OP)(distribute_tensor(x, init_device_mesh("cpu", (2,)), [Shard(3)]))
    for other in (scan(1), picture(0)):
        for op in (operator.eq, operator.lt, operator.mul):
            assert described(op(other, y).full_tensor()) == described(op(other, x.sin()))
            assert_close(op(other, y).sum().item(), op(other, x.sin()).sum().item())


def segment(folder, wrap):
    """A MONAI script, from a file to a file."""
    from monai import data, losses, metrics, networks, transforms

    keys = "image", "label"
    before = [transforms.LoadImaged(keys, ensure_channel_first=True), transforms.Orientationd(keys, "RAS")]
    before = transforms.Compose(before)
    files = {key: Path(os.environ["SCANS"], f"{key}.nii") for key in keys}
    (batch,) = data.DataLoader(data.Dataset([files], before))
    torch.manual_seed(0)
    net = wrap(networks.nets.UNet(3, 1, 3, (4, 8), (2,)))
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    criterion, metric = losses.DiceCELoss(to_onehot_y=True, softmax=True), metrics.DiceMetric(num_classes=3)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := criterion(net(batch["image"].double()), batch["label"])).backward()
        optimizer.step()
    with torch.no_grad():
        batch["mask"] = net(batch["image"].double()).argmax(1, keepdim=True)
    metric(batch["mask"], batch["label"])
    (sample,) = data.decollate_batch(batch)
    mask = transforms.Invertd("mask", before, orig_keys="image")(sample)["mask"]
    transforms.SaveImage(folder, output_ext=".nii", separate_folder=False, print_log=False)(mask)
    return loss.item(), metric.aggregate().item(), Path(folder, "image_trans.nii").read_bytes()


def saves_the_file_of_one_process(**options):
    folder = Path(os.environ["SCANS"], str(dist.get_rank()))
    *got, file = segment(folder / "ours", lambda net: spmd_compiler.compile(net.double(), **options))
    *want, expected = segment(folder / "eager", nn.Module.double)
    assert_close(got, want)
    assert file == expected and len(set(file[352:])) > 2


@scenario
def a_monai_script():
    saves_the_file_of_one_process(**OP_BY_OP)


@scenario.slow
def a_compiled_monai_script():
    saves_the_file_of_one_process(shard=-1)


@scenario
def monais_losses_and_metrics_on_dtensors():
    from monai import losses, metrics, transforms

    def measure(y, labels):
        hot = torch.zeros_like(y).scatter_(1, labels, 1)
        options = {"to_onehot_y": True, "softmax": True}
        criteria = losses.DiceCELoss(**options), losses.TverskyLoss(**options), losses.GeneralizedDiceLoss(**options)
        loss = sum(each(y, labels) for each in criteria) + losses.FocalLoss()(y, hot)
        loss = loss + losses.SSIMLoss(2, win_size=3)(y, hot)
        kinds = metrics.DiceMetric, metrics.MeanIoU, metrics.MAEMetric
        scores = [kind()((y > 0).double(), hot) for kind in kinds]
        scores += [transforms.AsDiscrete(argmax=True)(y[0].detach()), transforms.AsDiscrete(to_onehot=3)(labels[0])]
        return loss.item(), [each.tolist() for each in scores], torch.autograd.grad(loss, net.weight)

    net, x, labels = nn.Conv2d(2, 3, 3, padding=1), torch.randn(2, 2, 5, 13), torch.randint(3, (2, 1, 5, 13))
    parts = [distribute_tensor(each, init_device_mesh("cpu", (2,)), [Shard(3)]) for each in (x, labels)]
    got = measure(spmd_compiler.compile(net, **OP_BY_OP)(parts[0]), parts[1])
    assert_close(got, measure(net(x), labels), rtol=1e-4, atol=1e-6)  # MONAI computes some in float32


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    pytest.importorskip("monai")
    nibabel, folder = pytest.importorskip("nibabel"), tmp_path_factory.mktemp("ranks")
    image, mirrored = torch.randn(6, 8, 14, generator=torch.Generator().manual_seed(0)), torch.tensor([-1.5, -1, 2, 1])
    for name, values in {"image": image, "label": image.abs().clamp(max=2).floor()}.items():
        nibabel.save(nibabel.Nifti1Image(values.numpy(), mirrored.diag().numpy()), folder / f"{name}.nii")
    return launch(__file__, 2, folder, *scenario.selected(request), environment=lambda _: {"SCANS": str(folder)})


@pytest.mark.parametrize("name", scenario.cases())
def test_on_two_ranks(results, name):
    for rank in results:
        rank.require_success(name)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    scenario.main()
