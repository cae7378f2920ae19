"""Programs whose ops could read anywhere along the split. Each builder takes a size, and returns a model and inputs."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

PROGRAMS = {}


class Net(nn.Module):
    """`forward(self, *inputs)`, with these layers, parameters and buffers."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def program(shard, *kinds, **variants):
    """`kinds` are the collectives that serve it on one axis. Each variant is a keyword of the builder."""

    def register(build):
        ((keyword, values),) = variants.items() or [("", [None])]
        for value in values:
            name = f"{build.__name__}-{value}" if keyword else build.__name__
            PROGRAMS[name] = functools.partial(build, **{keyword: value} if keyword else {}), shard, set(kinds)
        return build

    return register


def data(*shape):
    return torch.randn(shape, requires_grad=True)


def near(n, *shape):
    """Indices within 2 of their own place, on a circle."""
    return (torch.arange(n).view(-1, *[1] * len(shape)) + torch.randint(-2, 3, (n, *shape))) % n


READS = {
    "index": lambda x, table: x[:, table].sum(2),
    "select": lambda x, table: x.index_select(1, table[:, 0]),
    "gather": lambda x, table: x.gather(1, table[None, :, :1].expand(2, -1, 5)),
    "embedding": lambda x, table: F.embedding(table, x[0]),
}
WRITES = {
    "add": lambda x, table: x.index_add(1, table[:, 0], x.sin()),
    "put": lambda x, table: x.transpose(0, 1).index_put((table[:, 1],), x.cos().transpose(0, 1), accumulate=True),
    "scatter_add": lambda x, table: x.scatter_add(1, table[None].expand(2, -1, -1), x.sin()[..., :3]),
    "amax": lambda x, table: x.scatter_reduce(1, table[None, :, :1].expand_as(x), x.sin(), "amax", include_self=False),
    "mean": lambda x, table: x.scatter_reduce(1, table[None, :, :1].expand_as(x), x.sin(), "mean"),
}


@program(1, "halo", op=[*READS, *WRITES])
def neighbours(n, op):
    use = (READS | WRITES)[op]
    return Net(lambda self, x: use(x * 2, self.table).tanh(), table=near(n, 3)), data(2, n, 5)


@program(1, "ring", op=[*READS, *WRITES])
def anywhere(n, op):
    use = (READS | WRITES)[op]

    def forward(x, table):
        return use(x * 2, (table + x[0, :, :3].gt(9)) % n).tanh()

    return forward, data(2, n, 5), torch.randint(n, (n, 3))


@program(1, "halo")
def offsets_that_are_clamped(n):
    def forward(x):
        at = torch.arange(n, device=x.device) + (x[0, :, 0] * 3).clamp(-2, 2).long()
        return (x * 2)[:, at.clamp(0, n - 1)].tanh()

    return forward, data(2, n, 5)


@program(-1, "all_reduce")
def stations(n):
    def forward(x, iy, ix, seen):
        y = x * 2
        y[..., iy, ix] = seen + x[..., iy - 6, ix]
        return y.tanh()

    return forward, data(1, 2, 6, n), torch.randint(6, (3,)), torch.randperm(n)[:3], data(2, 3)


@program(-1, "all_gather", "all_reduce", largest=[True, False])
def hardest(n, largest):
    return lambda x: (x * 2).flatten(1).topk(4, largest=largest), data(2, 6, n)


def attend(x, mask=None, **options):
    return F.scaled_dot_product_attention(x.sin(), x * 0.5, x.cos(), mask, **options).tanh()


def distances(x):
    at = torch.arange(x.shape[-2], device=x.device)
    return at[:, None] - at


MASKS = {
    "band": lambda x: distances(x).abs() <= 3,
    "added": lambda x: torch.where(distances(x).abs() < 3, distances(x) / 4, -math.inf).to(x.dtype),
    "triangles": lambda x: torch.ones_like(distances(x), dtype=torch.bool).tril().triu(-4),
    "circle": lambda x: (distances(x) + 2) % x.shape[-2] <= 4,
}


@program(2, "halo", mask=MASKS)
def banded(n, mask):
    make = MASKS[mask]
    return lambda x: attend(x, make(x)), data(1, 1, n, 8)


@program(2, "halo")
def stored_band(n):
    return Net(lambda self, x: attend(x, self.band), band=MASKS["band"](torch.empty(n, 1))), data(1, 1, n, 8)


@program(2, "halo")
def neighbourhood_by_indices(n):
    def forward(x):
        at = torch.arange(n, device=x.device)
        window = (at - 2).clamp(0, n - 5)[:, None] + at[:5]
        weights = (x[..., None, :] * x.sin()[:, :, window]).sum(-1).softmax(-1)
        return (weights[..., None] * x.cos()[:, :, window]).sum(-2)

    return forward, data(1, 1, n, 8)


@program(2, "halo", mod=["none", "bias"])
def flex(n, mod, device="cpu"):
    """Torch has no backward for it on a CPU."""
    blocks = create_block_mask(lambda b, h, i, j: (i - j).abs() <= 3, None, None, n, n, device=device)
    score_mod = {"none": None, "bias": lambda score, b, h, i, j: score + (i - j) / 4}[mod]
    x = torch.randn(1, 1, n, 16, requires_grad=device != "cpu")
    return lambda x: flex_attention(x.sin(), x * 0.5, x.cos(), score_mod, blocks), x


@program(2, "ring", form=["full", "causal", "padded", "holes"])
def long_attention(n, form):
    def forward(x, noise):
        if form == "padded":  # some blocks of keys are all hidden
            return attend(x, (noise[None] > 9) | (torch.arange(n, device=x.device) < n // 4))
        # Some queries see nothing at all.
        return attend(x, noise[:, None] + noise > 1 if form == "holes" else None, is_causal=form == "causal")

    return forward, data(1, 1, n, 8), torch.randn(n)


@program(2, "all_to_all")
def many_heads(n):
    return attend, data(1, 24, n, 32)


def warp(x, flow, scale, **options):
    axes = [torch.linspace(-1, 1, size, device=x.device, dtype=x.dtype) for size in x.shape[2:]]
    grid = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)
    return F.grid_sample(x * 2, grid + scale(flow.movedim(1, -1)), **{"align_corners": False} | options).tanh()


MODES = ["bilinear zeros", "nearest border", "bicubic reflection"]


@program(2, "halo", modes=MODES)
def small_warp(n, modes):
    options = dict(zip(("mode", "padding_mode"), modes.split()))
    return lambda flow, x: warp(x, flow, lambda f: f.tanh() * 2 / n, **options), data(1, 2, n, 5), data(1, 1, n, 5)


@program(2, "ring")
def any_warp(n):
    def forward(flow, x):
        return warp(x + flow[:, :1], flow, lambda f: f, align_corners=True)

    return forward, data(1, 3, n, 3, 4), data(1, 1, n, 3, 4)
