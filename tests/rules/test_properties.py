"""Random geometry, sizes and meshes, against one eager process in float64.

`scripts/test_long` draws many more cases.
"""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import inner_collectives, simulate, tensor
from hypothesis import assume, currently_in_test_context, given
from hypothesis import strategies as st

small = st.integers(1, 3)
sizes = st.integers(1, 13)


def tuples(element, count):
    return st.tuples(*[element] * count)


@st.composite
def splits(draw, dims):
    """Draw keywords for `simulate`: a mesh, which of `dims` it shards, and a machine."""
    mesh = draw(st.sampled_from([(3,), (2,), (4,), (5,), *([(2, 2), (3, 2)] if len(dims) > 1 else [])]))
    shard = tuple(draw(st.permutations(list(dims)[::-1]))[: len(mesh)])
    return {"mesh": mesh, "shard": shard, "machine": draw(st.sampled_from(["cpu", "nvlink"]))}  # GPUs send otherwise


def runs(function, *args):
    try:
        return all(each.numel() for each in torch.utils._pytree.tree_leaves(function(*args)))
    except (RuntimeError, ValueError):
        return False


def check_window(function, x, *weights, split):
    if currently_in_test_context():
        assume(runs(function, x, *weights))
    # The product hides the replicated input, from which a window could be sliced without any exchange.
    plan = simulate(lambda x, *rest: function(x * 2, *rest), x, *weights, **split)
    # A dimension of size 1 has one owner, who may hand it to all.
    ones = any(1 in node.shape[2:] for node in plan.nodes if "Shard" in "".join(node.placements))
    assert set(inner_collectives(plan)) <= ({"halo", "all_gather"} if ones else {"halo"})


@st.composite
def convolutions(draw):
    count, groups, transposed = draw(small), draw(small), draw(st.booleans())
    stride, dilation = draw(tuples(small, count)), draw(tuples(small, count))
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": draw(tuples(st.integers(0, 5), count)),
        "groups": groups,
    }
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation))
    inputs, outputs, kernel = draw(small), draw(small), draw(tuples(st.integers(1, 5 if count < 3 else 3), count))
    x = tensor(draw(small), inputs * groups, *draw(tuples(sizes, count)))
    weight = tensor(*((inputs * groups, outputs) if transposed else (outputs * groups, inputs)), *kernel)
    convolve = getattr(F, f"conv{'_transpose' * transposed}{count}d")
    return (lambda *args: convolve(*args, **options)), x, weight, tensor(outputs * groups)


@given(convolutions(), st.data())
def test_convolution_over_batch_and_space(case, data):
    check_window(*case, split=data.draw(splits([0, *range(2, case[1].ndim)])))


@given(convolutions(), st.data())
def test_convolution_over_channels(case, data):
    assume(runs(*case))
    other = data.draw(st.sampled_from([None, 0, -1]))
    plan = simulate(*case, **({"mesh": (3,), "shard": 1} if other is None else {"mesh": (2, 2), "shard": (1, other)}))
    assert all(node.placements[0] != "Replicate" for node in plan.nodes if node.op == "aten.convolution")


@given(small, st.booleans(), st.booleans(), st.data())
def test_pooling(count, is_max, ceil_mode, data):
    kernel, stride = data.draw(tuples(st.integers(1, 4), count)), data.draw(tuples(small, count))
    padding = tuple(data.draw(st.integers(0, size // 2)) for size in kernel)
    if is_max:
        options = {"dilation": data.draw(tuples(st.integers(1, 2), count)), "return_indices": True}
    else:
        options = {"count_include_pad": data.draw(st.booleans())}
        options |= {"divisor_override": data.draw(st.sampled_from([None, None, 3]))} if count > 1 else {}
    pool = getattr(F, f"{'max' if is_max else 'avg'}_pool{count}d")
    x = tensor(2, 2, *data.draw(tuples(st.integers(4, 13), count)))
    check_window(
        lambda x: pool(x, kernel, stride, padding, ceil_mode=ceil_mode, **options),
        x,
        split=data.draw(splits(range(2, x.ndim))),
    )


def test_the_backward_reads_no_output_that_was_gathered():
    def pool(x):
        return F.max_pool2d(x, (3, 1), 1, return_indices=True)

    check_window(pool, tensor(2, 2, 4, 4), split={"mesh": (4,), "shard": 2})


@given(small, st.booleans(), st.data())
def test_adaptive_pooling(count, is_max, data):
    x, size = tensor(2, 2, *data.draw(tuples(sizes, count))), data.draw(tuples(sizes, count))
    pool = getattr(F, f"adaptive_{'max' if is_max else 'avg'}_pool{count}d")
    options = {"return_indices": True} if is_max else {}
    plan = simulate(lambda x: pool(x * 2, size, **options), x, **data.draw(splits(range(2, x.ndim))))
    assert "all_to_all" not in inner_collectives(plan) or 1 in (*size, *x.shape[2:])


@given(small, st.sampled_from(["linear", "cubic", "nearest", "nearest-exact"]), st.booleans(), st.data())
def test_interpolation(count, kind, by_scale, data):
    count = 2 if kind == "cubic" else count
    options = {"mode": kind if "nearest" in kind else ["", "bi", "tri"][count - 1] + kind}
    if "nearest" not in kind:
        options |= {"align_corners": data.draw(st.booleans()), "antialias": count == 2 and data.draw(st.booleans())}
    if by_scale:
        options["scale_factor"] = data.draw(tuples(st.sampled_from([2.0, 0.5, 1.7, 0.3, 3.0]), count))
    else:
        options["size"] = data.draw(tuples(st.integers(1, 30), count))
    x = tensor(1, 2, *data.draw(tuples(st.integers(2, 40 if count < 3 else 9), count)))
    resize = functools.partial(F.interpolate, **options)
    # Here ATen's antialiasing is itself wrong: it repeats one value down a result that is one column wide.
    assume(not (options.get("antialias") and runs(resize, x) and resize(x).shape[-1] == 1))
    check_window(resize, x, split=data.draw(splits(range(2, x.ndim))))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_to_one_column(mode):
    """The oracle is the channels-last kernel, which is right."""
    x = tensor(1, 2, 28, 40).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    simulate(lambda x: F.interpolate(x * 2, (6, 1), mode=mode, antialias=True), x, shard=2)


@given(st.sampled_from(["constant", "reflect", "replicate", "circular"]), small, st.data())
def test_padding(mode, count, data):
    x, pads = tensor(2, 2, *data.draw(tuples(sizes, count))), data.draw(tuples(st.integers(-1, 6), 2 * count))
    value = {"value": 1.5} if mode == "constant" else {}
    check_window(lambda x: F.pad(x, pads, mode, **value), x, split=data.draw(splits(range(2, x.ndim))))


def test_padding_that_is_wider_than_the_tensor_gathers_nothing():
    check_window(lambda x: F.pad(x, (0, 6, 0, 0), "replicate"), tensor(4, 5, 7, 2), split={"mesh": (3,), "shard": 3})


def assign(x, rows, columns):
    y = x.clone()
    y[..., rows, columns] = x[..., rows, columns].sin()
    return y


slices = st.builds(slice, st.integers(0, 4), st.sampled_from([None, -1, -3, 6]), small)
shifts = st.integers(-15, 15)
axes = st.sampled_from([-1, -2])
MOVES = st.one_of(
    st.builds(lambda rows, columns: lambda x: x[..., rows, columns], slices, slices),
    st.builds(lambda rows, columns: lambda x: assign(x, rows, columns), slices, slices),
    st.builds(lambda a, b: lambda x: x.roll((a, b), (-2, -1)), shifts, shifts),
    st.builds(lambda dim: lambda x: x.flip(dim) + x, axes),
    st.builds(lambda dim: lambda x: torch.cat([x, x.narrow(dim, 0, 1).cos(), x * 3], dim), axes),
    st.builds(lambda dim, parts: lambda x: torch.cat(x.chunk(parts, dim)[::-1], dim), axes, small),
    st.builds(lambda dim: lambda x: torch.stack([x, x.tanh()], dim).flatten(dim - 1, dim), axes),
    st.just(lambda x: F.pixel_shuffle(x.repeat(1, 4, 1, 1), 2)),
    st.just(lambda x: F.pixel_unshuffle(F.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2)), 2)),
    st.just(lambda x: F.avg_pool2d(x, 3, 2, 1)),
    st.just(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear")),
)
MIXES = st.one_of(
    st.builds(lambda dim: lambda x: x.softmax(dim), st.integers(0, 3)),
    st.builds(lambda dim: lambda x: x * x.max(dim, keepdim=True).values, st.integers(0, 3)),
    st.builds(lambda dim: lambda x: x + x.select(dim, 0).unsqueeze(dim), st.integers(0, 3)),
    st.builds(
        lambda dims: lambda x: x - x.var(dims, correction=0, keepdim=True), st.sampled_from([(2, 3), (0, 3), (1,)])
    ),
    st.builds(lambda start: lambda x: x.flatten(start).log_softmax(-1).view(x.shape), st.integers(0, 2)),
    st.just(lambda x: x.transpose(-1, -2)),
    st.just(
        lambda x: x.permute(0, 2, 3, 1).reshape(-1, x.shape[1]).sin().view(x.shape[0], *x.shape[2:], -1).movedim(-1, 1)
    ),
    st.just(lambda x: x * torch.arange(x[0, 0].numel(), dtype=x.dtype).view(x.shape[2:])),
    st.just(lambda x: F.group_norm(x, 1)),
    st.just(lambda x: F.layer_norm(x, x.shape[-2:])),
    st.just(lambda x: x @ x.mT @ x),
)


def chained(steps):
    def run(x):
        for step in steps:
            x = step(x)
        return x

    return run


@given(st.lists(MOVES, min_size=1, max_size=3), tuples(st.integers(3, 13), 2), splits([2, 3]))
def test_chains_of_moves(steps, size, split):
    check_window(chained(steps), tensor(2, 2, *size), split=split)


@given(st.lists(MOVES | MIXES | MIXES, min_size=2, max_size=4), tuples(st.integers(2, 9), 2), splits(range(4)))
def test_chains_of_anything(steps, size, split):
    x = tensor(2, 3, *size)
    assume(runs(chained(steps), x))
    plan = simulate(chained([torch.sin, *steps]), x, **split)
    assert not plan.fallbacks


@given(st.permutations([2, 2, 3, 3, 4]), st.sets(st.integers(1, 4)), st.sets(st.integers(1, 4)), st.data())
def test_views_that_merge_and_split(factors, old_cuts, new_cuts, data):
    def shape(cuts):
        edges = [0, *sorted(cuts), len(factors)]
        return [torch.Size(factors[a:b]).numel() for a, b in itertools.pairwise(edges)]

    x = tensor(*shape(old_cuts))
    plan = simulate(
        lambda x: x.sin().view(shape(new_cuts)).cos().view(x.shape) * x, x, **data.draw(splits(range(x.ndim)))
    )
    assert not plan.fallbacks
