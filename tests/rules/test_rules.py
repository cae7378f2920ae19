"""Each kind of op stays sharded: values and gradients equal one process, through the expected collectives."""

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, placements_of, simulate, tensor

from spmd_compiler import FallbackError, FallbackWarning

HALO, REDUCE, GATHER, TRANSPOSE, SCATTER = "halo", "all_reduce", "all_gather", "all_to_all", "reduce_scatter"


def full_size(x):
    rows, columns = torch.meshgrid(torch.linspace(-1, 1, 6), torch.arange(12.0), indexing="ij")
    return (
        x * torch.stack([rows, columns, rows * columns, torch.ones(6, 12)])
        + torch.full(x.shape, 2.0)
        + x.new_zeros(x.shape)
    )


def pixel_loss(x):
    labels = torch.arange(2 * 6 * 12).view(2, 6, 12) * 7 % 11 % 4
    return F.cross_entropy(x, labels, torch.arange(1.0, 5).double(), ignore_index=2)


def assign(x):
    x = x.clone()
    x[x > 1] = 0
    x[..., 3] = 7
    return x


def tokens(x):
    return x.permute(0, 1, 3, 2)


# The input is 2x4x6x12 with its width on three ranks. Each op lists its collectives: forward, then backward.
CASES = {
    "pointwise": (lambda x: torch.where(x > 0, x.exp() / 3, x * x[:1, :1]), {}, {}),
    "linear_on_channels": (lambda x: F.linear(x.permute(0, 2, 3, 1), torch.ones(5, 4).double()).relu(), {}, {}),
    "layer_norm_on_channels": (lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [4]), {}, {}),
    "grids_and_constants": (full_size, {}, {}),
    "assignment": (assign, {GATHER: 1}, {GATHER: 1}),  # of the one column
    "channel_split": (lambda x: F.glu(x, 1) * torch.stack(x.unbind(1)[:2], 1), {}, {}),
    "pixel_shuffle": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2), {}, {}),
    "patches": (lambda x: F.max_pool2d(x, 2), {}, {}),
    "zero_padding": (lambda x: F.pad(x, (1, 2, 1, 1)).cos(), {}, {}),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2).cos(), {}, {}),
    "fft_along_height": (lambda x: torch.fft.rfft(x, dim=2).abs(), {}, {}),
    "circular_padding": (lambda x: F.pad(x, (2, 2, 0, 0), "circular").cos(), {HALO: 1}, {HALO: 1}),
    "roll": (lambda x: x.roll(-5, -1).cos(), {HALO: 1}, {HALO: 1}),
    "flip": (lambda x: x.flip(-1).cos(), {HALO: 1}, {HALO: 1}),
    "bicubic": (lambda x: F.interpolate(x, (7, 31), mode="bicubic").cos(), {HALO: 1}, {HALO: 1}),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 1, 1), {HALO: 1}, {HALO: 1}),
    "unfold": (lambda x: x.unfold(-1, 3, 1).sin(), {HALO: 1}, {HALO: 1}),
    "select": (lambda x: x[..., 5].sin(), {GATHER: 1}, {HALO: 1}),
    "mean": (lambda x: x.mean((2, 3)).sin(), {REDUCE: 1}, {}),
    "norm": (lambda x: x.norm(dim=-1), {REDUCE: 1}, {}),
    "variance": (lambda x: x.var((2, 3)).sin(), {GATHER: 1}, {REDUCE: 1}),
    "argmax": (lambda x: x.flatten(2).argmax(-1), {REDUCE: 2}, {}),
    "max_with_index": (lambda x: x.flatten(2).max(-1), {REDUCE: 2}, {}),
    "global_max_pool": (lambda x: F.adaptive_max_pool2d(x, 1).sin(), {REDUCE: 2}, {}),
    "softmax": (lambda x: x.softmax(-1), {REDUCE: 2}, {REDUCE: 1}),
    "logsumexp": (lambda x: x.logsumexp((2, 3)), {REDUCE: 2}, {}),
    "layer_norm_on_space": (lambda x: F.layer_norm(x, [6, 12]), {GATHER: 1}, {REDUCE: 2}),
    "group_norm": (lambda x: F.group_norm(x, 2), {GATHER: 1}, {REDUCE: 1}),
    "instance_norm": (F.instance_norm, {GATHER: 1}, {REDUCE: 1}),
    "pixel_loss": (
        pixel_loss,
        {REDUCE: 2},
        {},
    ),
    "gram_matrix": (lambda x: (x.flatten(2) @ x.flatten(2).mT).sin(), {REDUCE: 1}, {}),
    "attention": (lambda x: F.scaled_dot_product_attention(*[tokens(x)] * 3).sin(), {"ring": 1}, {"ring": 1}),
    "fft": (lambda x: torch.fft.rfft2(x).abs(), {TRANSPOSE: 2}, {TRANSPOSE: 2, HALO: 2}),
    "cumsum": (lambda x: x.cumsum(-1).sin(), {TRANSPOSE: 2}, {TRANSPOSE: 2, HALO: 2}),
}


@pytest.mark.parametrize("name", CASES)
def test_collectives(name):
    function, forward, backward = CASES[name]
    plan = simulate(lambda x: function(x.tanh()), tensor(2, 4, 6, 12))
    assert (inner_collectives(plan, "forward"), inner_collectives(plan, "backward")) == (forward, backward)


@pytest.mark.parametrize("name", ["grids_and_constants", "mean", "max_with_index", "pixel_loss"])
def test_nothing_of_full_size_is_built_whole(name):
    plan = simulate(lambda x: CASES[name][0](x.tanh()), tensor(2, 4, 6, 12), mesh=(2, 2), shard=(-2, -1))
    built = [
        node
        for node in plan.nodes
        if node.op.startswith(("aten", "prims")) and torch.Size(node.shape).numel() > 6 * 12 * 2
    ]
    assert built
    assert [node for node in built if not all(each.startswith("Shard") for each in node.placements)] == []


def test_layer_norm_backward_on_statistics_that_were_sliced():
    def function(x, whole):
        return F.layer_norm(whole, [4]) * x.sin()

    plan = simulate(function, tensor(2, 3, 7, 4), tensor(2, 3, 7, 4, seed=1), shard=2)
    assert placements_of(plan, "aten.native_layer_norm")[0] == ("Replicate",)
    assert placements_of(plan, "aten.native_layer_norm_backward")[0] == ("Shard(2)",)


def block(x, weight, bias):
    y = F.conv2d(F.pad(x.tanh(), (1, 1, 1, 1), "circular"), weight, bias)
    y = F.linear(F.group_norm(y, 2).permute(0, 2, 3, 1), weight[:, :, 0, 0]).permute(0, 3, 1, 2)
    return F.interpolate(F.max_pool2d(y, 3, 2, 1), x.shape[2:], mode="bilinear") + x


@pytest.mark.parametrize(
    ("mesh", "shard"),
    [
        ((1,), 3),
        ((2,), 3),
        ((9,), 3),
        ((1, 2), (2, 3)),
        ((2, 3), (2, 3)),
        ((2, 2, 2), (0, 2, 3)),
        ((2, 2, 1, 2), (0, 1, 2, 3)),
    ],
)
def test_meshes(mesh, shard):
    plan = simulate(block, tensor(3, 4, 6, 7), tensor(4, 4, 3, 3), tensor(4), mesh=mesh, shard=shard)
    (placements,) = placements_of(plan, "aten.convolution")
    assert [placement != "Replicate" for placement in placements] == [ranks > 1 for ranks in mesh]


def test_a_decoder_behind_a_whole_bottleneck_is_split_again():
    def autoencode(x, weight):
        return F.conv_transpose2d(x.mean((2, 3), keepdim=True).expand(-1, -1, 4, 6).sin(), weight, stride=2)

    assert placements_of(simulate(autoencode, tensor(1, 2, 8, 12), tensor(2, 2, 2, 2)), "aten.convolution") == [
        ("Shard(3)",)
    ]


def test_a_codebook_lookup():
    def quantize(x, codebook):
        return F.embedding(torch.bucketize(x, torch.linspace(-1, 1, 4).double()), codebook, padding_idx=1).sin()

    assert inner_collectives(simulate(quantize, tensor(3, 11).detach(), tensor(5, 2))) == {}


def test_attention_with_masks_and_shared_keys():
    def attend(query, key, mask):
        causal = F.scaled_dot_product_attention(query * 2, key, key, is_causal=True, enable_gqa=True)
        return causal + F.scaled_dot_product_attention(query * 2, key, key, mask, enable_gqa=True)

    assert (
        inner_collectives(simulate(attend, tensor(1, 4, 7, 3), tensor(1, 2, 5, 3), torch.rand(7, 5) > 0.3, shard=2))
        == {}
    )


def test_extremes_keep_nan_and_ties():
    x = torch.tensor([[1, 5, 2, 5, 5], [0, 1, 2, torch.nan, torch.nan], [-torch.inf] * 5], dtype=torch.float64)
    plan = simulate(
        lambda x: (x.amax(1), x.amin(1), x.argmax(1), F.max_pool1d(x[::2], 3, 1, 1, return_indices=True)), x, mesh=4
    )
    assert set(inner_collectives(plan)) <= {REDUCE, HALO}


NORMS = {
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "instance": F.instance_norm,
    "group": lambda x: F.group_norm(x, 2),
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("dtype", "mean", "tolerance"), [(torch.float32, 1000, 3e-4), (torch.bfloat16, 30, 1e-2)])
def test_norms_are_accurate(name, dtype, mean, tolerance):
    """The oracle gets the same numbers, and works in float64."""

    def normalize(x):
        traced = type(x) is not torch.Tensor
        return NORMS[name](x if traced else x.double()).to(dtype)

    x = (tensor(2, 4, 9, 31) + mean).detach().to(dtype).requires_grad_()
    assert inner_collectives(simulate(normalize, x, tolerance=tolerance), "forward") == {GATHER: 1}


def test_half_precision_sums_are_rounded_once():
    x = torch.tensor([[256, 1, -256, 1]], dtype=torch.bfloat16)
    assert inner_collectives(simulate(lambda x: x.sum(1).abs(), x, mesh=2, tolerance=0)) == {REDUCE: 1}


def test_an_op_without_a_rule_gathers_and_warns_or_raises():
    with pytest.warns(FallbackWarning, match=r"aten\.linalg_inv_ex .* gathers 256 bytes"):
        plan = simulate(lambda x: torch.linalg.inv_ex(x * 2)[0], tensor(2, 4, 4), strict=False)
    assert inner_collectives(plan, "forward") == {GATHER: 1}
    with pytest.raises(FallbackError, match="register_rule"):
        simulate(lambda x: torch.linalg.inv_ex(x * 2)[0], tensor(2, 4, 4))


def test_a_wish_never_causes_a_fallback():
    def uses_a_constant_twice(x):
        constant = torch.arange(16.0).double().view(4, 4) + torch.eye(4).double()
        return x * constant, torch.linalg.matrix_exp(constant / 50)

    assert inner_collectives(simulate(uses_a_constant_twice, tensor(4, 4))) == {}


@pytest.mark.parametrize("keys", [4, 12, 15])
@pytest.mark.parametrize("ranks", [2, 5])
def test_causal_attention_in_blocks(keys, ranks):
    """The tokens of three frames, each split along its width."""

    def attend(video, key):
        return F.scaled_dot_product_attention((video * 2).flatten(2, 3), key, key.sin(), is_causal=True)

    plan = simulate(attend, tensor(1, 2, 3, 4, 5), tensor(1, 2, keys, 5), mesh=(ranks,), shard=3)
    assert placements_of(plan, "spmd.attention")[0] == ("Shard(2, x3)",)
    assert not inner_collectives(plan, "forward")


def test_attention_obeys_sdpa_kernel():
    def attend(x):
        return F.scaled_dot_product_attention(x * 2, x, x)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        plan = simulate(attend, tensor(1, 2, 7, 4), shard=2)
    assert not any("attention" in node.op for node in plan.nodes)
    assert all("Shard" in each[0] for each in placements_of(plan, "aten.bmm")[:2])


@pytest.mark.parametrize("pure", [False, True])
def test_half_precision_gradients_share_a_bucket(pure):
    def mlp(x, *weights):
        with torch.autocast("cpu", torch.bfloat16, enabled=not pure):
            x = F.layer_norm(F.linear(x, *weights[:2]), [6], *weights[2:4])
            return F.linear(F.linear(x.tanh(), *weights[4:]), *weights[4:])

    shapes = (30, 6), (6, 6), (6,), (6,), (6,), (6, 6), (6,)
    inputs = [tensor(*shape, dtype=torch.bfloat16 if pure else torch.float32, seed=n) for n, shape in enumerate(shapes)]
    plan = simulate(mlp, *inputs, shard=0, tolerance=0.1)
    buckets = ["reduce_bucket", "reduce_bucket_1"][: 1 + pure]  # one for each dtype of partial sum
    assert [each.node for each in plan.collectives if each.kind == "all_reduce"] == buckets


def test_a_stride_that_skips_rows_needs_no_exchange():
    plan = simulate(lambda x, weight: F.conv1d(x * 2, weight, stride=2), tensor(1, 2, 12), tensor(3, 2, 1))
    assert not any(node.op == "halo_exchange" for node in plan.nodes)


def test_skipped_rows_of_another_rank_are_not_fetched():
    plan = simulate(lambda x, weight: F.conv1d(x * 2, weight, stride=2), tensor(1, 2, 12), tensor(3, 2, 1), mesh=4)
    assert not inner_collectives(plan, "forward")


@pytest.mark.parametrize("shard", [1, 2])
def test_grouped_keys_travel_before_they_are_repeated(shard):
    def attend(x, mask):
        return F.scaled_dot_product_attention(x * 2, x[:, :2].sin(), x[:, 2:4].cos(), mask, enable_gqa=True).sum(2)

    plan = simulate(attend, tensor(1, 8, 6, 4), tensor(8, 6, 6).detach(), mesh=2, shard=shard)
    hops = [each.bytes for each in plan.collectives if (each.kind, each.phase) == ("ring", "forward")]
    assert shard == 1 or hops == [2 * (2 * 3 * 4 * 8)]


@pytest.mark.filterwarnings("ignore::spmd_compiler.FallbackWarning")
def test_the_backward_of_a_convolution_without_a_batch():
    def convolve(x, weight, bias):
        return torch.ops.aten.slow_conv_dilated2d(x, weight, [3, 3], bias, dilation=[2, 2]) * x[:1, 4:, 4:]

    simulate(convolve, tensor(2, 6, 9), tensor(4, 2, 3, 3), tensor(4), strict=False)
