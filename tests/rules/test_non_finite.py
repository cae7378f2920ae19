"""NaN and inf in indices, sampling grids and attention end up where they do in one eager process."""

import itertools
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, on_simulated_ranks, simulate, tensor
from torch.nn.attention.flex_attention import flex_attention

from spmd_compiler.testing import check


def with_holes(x, *values):
    """Put these values at places that are spread over the tensor."""
    x = x.detach().clone()
    places = torch.randperm(x.numel(), generator=torch.Generator().manual_seed(0))[: len(values)]
    x.view(-1)[places] = torch.tensor(values, dtype=x.dtype)
    return x.requires_grad_()


def few_of(cases, *quick):
    """Leave all but the `quick` cases to the slow suite."""
    return [pytest.param(*case, marks=[] if case in quick else [pytest.mark.slow]) for case in cases]


def has_backward(mode, padding, dims):
    """Eager mode's backward on a CPU ends in a segmentation fault for the others."""
    return mode != "bilinear" or padding == "zeros" or dims == 3


WARPS = [
    case
    for case in itertools.product(
        ["halo", "ring"], ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [2, 3]
    )
    if (case[1], case[3]) != ("bicubic", 3)
]


@pytest.mark.parametrize(
    ("kind", "mode", "padding", "dims"),
    few_of(WARPS, ("halo", "bilinear", "border", 2), ("ring", "bicubic", "reflection", 2)),
)
def test_a_warp_by_a_diverged_flow(kind, mode, padding, dims):
    space = (2, 3, 48)[-dims:]

    def warp(x, flow):
        axes = [torch.linspace(-1, 1, size, dtype=x.dtype) for size in space]
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)
        grid = grid + (flow.tanh() / 16 if kind == "halo" else flow)
        return F.grid_sample(x * 2, grid, mode, padding, align_corners=len(mode + padding) % 2 == 0)

    flow = with_holes(tensor(1, *space, dims), *[nan, nan, inf, -inf] * 8)
    with torch.set_grad_enabled(has_backward(mode, padding, dims)):
        assert set(inner_collectives(simulate(warp, tensor(1, 1, *space), flow, mesh=4), "forward")) == {kind}


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")])
def test_a_diverged_flow_on_tiles(mode, padding):
    def warp(x, flow):
        grid = F.affine_grid(torch.eye(2, 3, dtype=x.dtype)[None], x.shape, False) + flow.tanh() / 16
        return F.grid_sample(x * 2, grid, mode, padding, align_corners=False)

    flow = with_holes(tensor(1, 24, 27, 2), *[nan] * 200)
    plan = simulate(warp, tensor(1, 1, 24, 27), flow, mesh=(3, 3), shard=(2, 3))
    assert set(inner_collectives(plan)) == {"halo"}


def test_the_backward_takes_nan_for_the_first_row_as_the_forward_does():
    def gradients(run, grid):
        x, grid = tensor(1, 1, 3, 12), grid.clone().requires_grad_()
        return torch.autograd.grad(run(x, grid).sum(), [x, grid])

    def sample(x, grid):
        return F.grid_sample(x * 2, grid, padding_mode="border", align_corners=False)

    grid = with_holes(tensor(1, 1, 3, 2), nan, nan).detach()
    got = gradients(on_simulated_ranks(sample), grid)
    torch.testing.assert_close(got, gradients(sample, grid.nan_to_num(-1)))


def test_a_point_on_the_border_beside_inf():
    x = torch.tensor([[[[inf, inf], [inf, inf], [3, 4], [5, 6]]]])
    grid = torch.tensor([[[[0.2, -1], [0.2, 1]]]])
    simulate(lambda x, grid: F.grid_sample(x * 2, grid, padding_mode="border", align_corners=False), x, grid, shard=2)


SIZE = 48
INDICES = {
    "clamped": lambda at: at.long().clamp(0, SIZE - 1),
    "next": lambda at: (at.floor().long() + 1).clamp(0, SIZE - 1),
    "previous": lambda at: (at.clamp(1, SIZE).long() - 1).clamp(0, SIZE - 1),
    "periodic": lambda at: (at.clamp(0, SIZE - 1).long() + 0) % SIZE,
    "int32": lambda at: at.round().int().clamp(0, SIZE - 1).long(),
    "valid": lambda at: torch.where((at >= -2) & (at <= 2 * SIZE), at.clamp(0, SIZE - 1).long(), 0),
    "replaced": lambda at: at.nan_to_num(7).clamp(0, SIZE - 1).long(),
    "flat": lambda at: (at.clamp(0, SIZE - 1) / 2).long() * 2 + 1,
}
USES = {
    "index": lambda x, index: x[:, index],
    "gather": lambda x, index: x.gather(1, index.expand_as(x)),
    "index_add": lambda x, index: x.index_add(1, index, x.sin()),
    "scatter_add": lambda x, index: x.scatter_add(1, index.expand_as(x), x.sin()),
    "amax": lambda x, index: x.scatter_reduce(1, index.expand_as(x), x.sin(), "amax"),
}


@pytest.mark.parametrize(
    ("index", "use"), few_of(itertools.product(INDICES, USES), ("next", "gather"), ("valid", "index_add"))
)
def test_an_index_that_is_made_of_nan(index, use):
    def program(x):
        return USES[use](x.nan_to_num(3), INDICES[index](torch.arange(SIZE) + x[0].tanh()))

    plan = simulate(program, with_holes(tensor(1, SIZE), nan, nan, nan, inf), mesh=4)
    assert ("ring" in inner_collectives(plan)) == (use == "amax")
    assert set(inner_collectives(plan)) <= {"halo", "ring"}


@pytest.mark.slow
@pytest.mark.parametrize(("width", "kinds"), [(6, {"halo", "ring"}), (32, {"halo"})])
def test_a_splat_by_nan_on_tiles(width, kinds):
    def splat(flow):
        y = (torch.arange(SIZE)[:, None] + flow[0].tanh()).long().clamp(0, SIZE - 1)
        x = (torch.arange(width) + flow[1].tanh()).long().clamp(0, width - 1)
        return flow[2].nan_to_num().index_put((y, x), flow[3].nan_to_num(), accumulate=True)

    plan = simulate(splat, with_holes(tensor(4, SIZE, width), *[nan] * 30), mesh=(4, 2), shard=(1, 2))
    assert set(inner_collectives(plan, "forward")) == kinds


@pytest.mark.parametrize("size", [(18, 9), (9, 9)])
def test_bilinear_interpolation_of_inf(size):
    simulate(lambda x: F.interpolate(x, size, mode="bilinear"), with_holes(tensor(1, 1, 9, 9), inf, -inf))


TOKENS = torch.arange(21)
MASKS = {"ring": None, "causal": None, "padded": (TOKENS < 9)[None], "blind": (TOKENS[:, None] % 2 == 0).expand(21, 21)}


@pytest.mark.parametrize(
    ("form", "operand", "transposed"),
    few_of(
        itertools.product(MASKS, range(3), [False, True]), ("ring", 0, False), ("padded", 1, False), ("causal", 1, True)
    ),
)
def test_attention_to_nan(form, operand, transposed):
    """A rank has fewer keys than a vector holds. Eager mode takes the plain form for the transposed operands."""

    def attend(x, mask):
        x = (x * 2).mT.contiguous().mT if transposed else x * 2
        return F.scaled_dot_product_attention(*x.unbind(), mask, is_causal=form == "causal")

    x = tensor(3, 1, 1, 21, 4, dtype=torch.float32).detach()
    x[operand, ..., 14:, 1] = nan
    # Which gradients a causal kernel spoils depends on its tiles.
    x.requires_grad_(transposed or form != "causal")
    if form == "causal" and operand == 2 and not transposed:
        x[operand, ..., 0, 1] = nan  # and so does how far back a value reaches
    plan = simulate(attend, x, MASKS[form], shard=-2)
    assert set(inner_collectives(plan)) <= {"ring", "halo"}


@pytest.mark.parametrize("operand", [0, 1])
def test_attention_to_nan_with_few_keys(operand):
    x = tensor(3, 1, 1, 3, 4, dtype=torch.float32).detach()
    x[operand, ..., 1, 1] = nan
    simulate(lambda x: F.scaled_dot_product_attention(*(x * 2).unbind()), x, shard=-2)


def test_huge_scores_where_eager_mode_takes_the_plain_form():
    """The backward of a fused kernel would give each key of the hidden query the weight 1."""
    mask = torch.zeros(20, 20).index_fill(0, torch.tensor([2]), -1e30)
    x = tensor(1, 1, 4, 20, dtype=torch.float32)
    simulate(lambda x, mask: F.scaled_dot_product_attention(x.mT, x.mT, x.mT, mask), x, mask)


def test_a_large_attention_stays_fused_where_eager_mode_takes_the_plain_form():
    x = torch.randn(1, 1, 2, 2100)
    x[..., 0, 5] = nan
    plan = simulate(lambda x: F.scaled_dot_product_attention(x.mT, *[x.nan_to_num().mT] * 2), x)
    assert set(inner_collectives(plan)) == {"ring"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("keys", [5, 20])
@pytest.mark.parametrize("form", ["flex", "band", "heads", "layer"])
def test_a_nan_query_in_the_other_forms_of_attention(form, keys):
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True).eval()
    forms = {
        "flex": flex_attention,
        "band": lambda *x: F.scaled_dot_product_attention(
            *x, (torch.arange(keys)[:, None] - torch.arange(keys)).abs() < 2
        ),
        "heads": F.scaled_dot_product_attention,
        "layer": lambda x, *_: layer(*[x[0]] * 3, need_weights=False)[0],
    }
    x = with_holes(tensor(1, 24 if form == "heads" else 1, keys, 32, dtype=torch.float32), nan).detach()
    with torch.no_grad():
        check(lambda x: forms[form](x * 2, x.nan_to_num(), x.nan_to_num().sin()), x, mesh=3, shard=2)
