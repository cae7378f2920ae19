"""Whole models and the shapes that they come in, through Dynamo and the simulator."""

import pytest
import timm
import torch
import torch.nn.functional as F
from convnext import ConvNeXt
from harness import inner_collectives, placements_of, tensor
from torch import nn
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.convnext import ConvNeXt as TorchvisionConvNeXt

from spmd_compiler import FallbackError, SpmdError, explain
from spmd_compiler.testing import check


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return F.cross_entropy(self.model(x), labels)


CONVNEXTS = {
    "channels_first": lambda: ConvNeXt([1, 1], [4, 8], 5),
    "torchvision": lambda: TorchvisionConvNeXt([CNBlockConfig(4, 8, 1), CNBlockConfig(8, None, 1)], 0.5, 0.5, 5),
    "timm": lambda: timm.models.ConvNeXt(
        depths=(1, 0, 0, 1), dims=(4, 4, 4, 8), num_classes=5, drop_path_rate=0.5, ls_init_value=0.5
    ),
}


@pytest.mark.parametrize(
    ("name", "width", "mesh", "shard"),
    [
        ("channels_first", 19, (4,), -1),
        ("channels_first", 56, (4,), 0),
        ("torchvision", 56, (2, 2), (2, 3)),
        ("timm", 224, (4,), -1),
    ],
)
def test_convnext(name, width, mesh, shard):
    model = WithLoss(CONVNEXTS[name]().double())
    plan = check(model, tensor(3, 3, 32, width), torch.tensor([0, 4, 2]), mesh=mesh, shard=shard, strict=True).plan
    assert set(inner_collectives(plan)) <= {"halo", "all_reduce", "broadcast"}
    assert all("Replicate" not in placements for placements in placements_of(plan, "aten.convolution"))
    assert sum("reduce_bucket" in each.node for each in plan.collectives) == 1


@pytest.mark.parametrize("norm_first", [True, False])
def test_fused_attention_layers_in_inference(norm_first):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=norm_first).double().eval()
    with torch.inference_mode():
        for model in (layer, lambda x: layer.self_attn(x, x, x, need_weights=False)[0]):
            plan = check(model, tensor(2, 7, 4), mesh=2, shard=1, strict=True).plan
            assert placements_of(plan, "spmd.attention") == [("Shard(2)",)]


def test_an_input_that_is_changed_in_place():
    plan = check(lambda x: x.sub_(0.5).sum(), tensor(2, 7).detach(), shard=1, strict=True).plan
    assert placements_of(plan, "aten.sub.Tensor") == [("Shard(1)",)]


class Untidy(nn.Module):
    """Frozen, shared and unused parameters, several inputs, and nested outputs."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(2, 2, 3, padding=1).requires_grad_(False)
        self.shared, self.unused, self.norm = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)
        self.big_attribute = torch.randn(50, 50)

    def forward(self, scale, x, coarse):
        y = self.shared(self.norm(self.frozen(x))) + F.interpolate(self.shared(coarse["field"]), x.shape[2:])
        return {
            "maps": [y * scale, y[:, 0]],
            "penalty": (self.shared.weight.square().sum() + self.big_attribute.sum(), None),
        }


@pytest.mark.parametrize("training", [True, False])
def test_an_untidy_model(training):
    model = Untidy().double().train(training)
    inputs = tensor(1), tensor(2, 2, 6, 11), {"field": tensor(2, 2, 3, 6)}
    plan = check(model, *inputs, mesh=3, shard=-1, strict=True).plan
    assert placements_of(plan, "aten.convolution") == [("Shard(3)",)] * 3
    assert sum("reduce_bucket" in each.node for each in plan.collectives) == 1
    assert model.norm.num_batches_tracked == 0


def test_explain_needs_no_memory_and_no_group():
    with torch.device("meta"):
        plan = explain(ConvNeXt([1], [64]), torch.empty(1, 3, 1 << 17, 1 << 17), mesh=(32, 32))
    assert not plan.fallbacks
    assert 2**28 < plan.peak_bytes_per_rank < 2**38
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": 4}, "does not have. Choose from -2 to 1"),
        ({"mesh": (2, 2), "shard": -1}, "one dimension for each mesh axis"),
        ({"mesh": (2, 2), "shard": (1, -1)}, "Merge those axes"),
        ({"mesh": (0,)}, "without ranks"),
        ({"mesh": "2x2"}, "must be a DeviceMesh or its shape"),
        ({"mesh": (1 << 20, 1 << 20)}, "At most 16,384"),
        ({"strict": "yes"}, "True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SpmdError, match=message):
        explain(torch.sin, torch.ones(4, 4), **options)


def test_strict_names_the_op_and_its_line():
    def median(x):
        return x.median()

    with pytest.raises(FallbackError, match=rf"aten\.median at .*test_models.py:{median.__code__.co_firstlineno + 1}"):
        explain(median, torch.ones(4, 4), strict=True)


def test_shapes_that_depend_on_data_need_values_and_fall_back():
    assert explain(lambda x: x[x > 0].sum(), torch.ones(4, 4)).fallbacks
    with pytest.raises(SpmdError, match="tensor values"):
        explain(lambda x: x[x > 0].sum(), torch.ones(4, 4, device="meta"))


def test_without_a_process_group_the_backend_is_inductor():
    x = torch.randn(3, 5)
    compiled = torch.compile(
        lambda x: x.sin() + 1, backend="spmd", options={"shard": -1, "mode": "default", "size_asserts": True}
    )
    torch.testing.assert_close(compiled(x), x.sin() + 1)
    assert not torch.distributed.is_initialized()
    with pytest.raises(RuntimeError, match="Unknown option 'meshes'"):
        torch.compile(lambda x: x.cos(), backend="spmd", options={"meshes": 2})(x)
