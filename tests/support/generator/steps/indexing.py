"""Steps that draw ops whose indices are data."""

import torch

from generator.builder import step


def _resized(x, dim, size):
    return tuple(size if at == dim % x.ndim else old for at, old in enumerate(x.shape))


@step(2.5)
def read(b, x):
    dim, count = b.dim(x), b.randint(1, 9)
    size = x.shape[dim]
    rows, everywhere = b.indices(size, [count]), b.indices(size, _resized(x, dim, count))
    return b.one(
        f"{x}.gather({dim}, {everywhere})",
        f"{x}.gather({dim}, {everywhere})",
        f"{x}.index_select({dim}, {rows})",
        f"{x}{b.at(dim, f'{rows} - {b.one(0, size)}')}",
        f"{x}[..., {b.indices(x.shape[-2], [count, 1])}, {b.indices(x.shape[-1], [3])}]",
        f"aten._unsafe_index({x}, [{'None, ' * (dim % x.ndim)}{rows}])",
        f"F.embedding({x}.gt(0).long(), {b.weight([2, 3], x.floating().dtype)}, {b.one(None, 0)})",
        f"torch.bucketize({x}.contiguous(), {b.constant('torch.tensor([-1, 0, 1])')})",
    )


@step(2)
def write(b, x):
    dim, other = b.dim(x), b.partner(x, False)
    size, reduce = x.shape[dim], b.word("sum amax amin prod mean")
    # Where an index is repeated, which value stays is undefined.
    shuffled, order = b.constant(f"torch.rand({x.shape}).argsort({dim})"), b.constant(f"torch.randperm({size})")
    anywhere, rows, skipped = b.indices(size, x.shape), b.indices(size, [size]), "None, " * (dim % x.ndim)
    return b.one(
        f"{x}.scatter({dim}, {shuffled}, {other})",
        f"{x}.scatter({dim}, {anywhere}, 2)",
        f"{x}.scatter_add({dim}, {anywhere}, {other})",
        f"{other}{b.at(dim, ':1')}.scatter_add({dim}, {anywhere} * 0, {x})",
        f"{x}.scatter_reduce({dim}, {anywhere}, {other}, '{reduce}', include_self={b.flag()})",
        f"{x}.index_add({dim}, {rows}, {other})",
        f"{x}.index_copy({dim}, {order}, {other})",
        f"{x}.index_fill({dim}, {rows}[:2], 1)",
        f"aten.{b.word('index_put _unsafe_index_put')}({x}, [{skipped}{rows}], {other}, True)",
    )


def _sampled(b, x, grid, holes):
    mode, padding = b.word("bilinear bilinear nearest" + " bicubic" * (x.ndim == 4)), b.word("zeros border reflection")
    # With those paddings, ATen's backward casts a NaN to an index, which is undefined, and writes out of bounds.
    return f"F.grid_sample({x}, {grid}, '{mode}', '{padding}', {b.flag()})" + ".detach()" * (
        bool(holes) and padding != "zeros"
    )


@step(1.5)
def grid_sample(b, x):
    x, holes = x.with_dims(b.one(4, 5)), b.holes(0.15)
    grid = b.weight([x.shape[0], *b.several(x.ndim - 2, 1, 7), x.ndim - 2], x.dtype, 0.6, holes=holes)
    return _sampled(b, x, grid, holes)


@step(2.5)
def neighbours(b, x):
    """Draw an op with an index for each row: one near its own row, which a flow may move, or one anywhere."""
    dim = b.dim(x)
    size, skipped, other = x.shape[dim], "None, " * (dim % x.ndim), b.partner(x, False)
    ending = b.one(f".clamp(0, {size - 1})", f" % {size}")
    constant = b.constant(f"(torch.arange({size}) + torch.randint(-1, 2, ({size},))){ending}")
    offsets = b.constant(f"torch.randint(-9, 9, ({size},))")
    signs = f"({x}.movedim({dim}, 0).reshape({size}, -1)[:, 0] != 0).long()"
    at = f"torch.arange({size}, device={x}.device)"
    flow = b.constant(b.noise([size], torch.float64, holes=b.holes(0.7))) + b.word(".tanh() .sin() .clamp(-1,1)")
    moved = f"({at} + {flow}){b.one('.nan_to_num()', '.nan_to_num(2)', '')}"
    rows = b.one(
        constant,
        constant,
        f"({at} + {signs} - 1){ending}",
        f"({offsets} * 7 + {signs} * {size // 2}) % {size}",
        f"{moved}.long(){ending}",
    )
    everywhere = f"({rows}).view({[-1] + [1] * (-dim - 1)}).expand({x.shape})"
    return b.one(
        f"{x}{b.at(dim, rows)}",
        f"{x}{b.at(dim, f'torch.stack([{rows}, {constant}], 1)')}",
        f"{x}.gather({dim}, {everywhere})",
        f"{other}.scatter_add({dim}, {everywhere}, {x})",
        f"{other}.scatter_reduce({dim}, {everywhere}, {x}, '{b.word('amax mean sum')}', include_self={b.flag()})",
        f"aten.index_put({other}, [{skipped}{rows}], {x}, True)",
    )


@step(1.5)
def warp(b, x):
    x, holes = x.floating().with_dims(b.one(4, 4, 5)), b.holes(0.3)
    sizes, flow = x.shape[2:], b.weight([x.shape[0], *x.shape[2:], x.ndim - 2], x.dtype, holes=holes)
    axes = ", ".join(f"torch.linspace(-1, 1, {size}, dtype={x.dtype}, device={x}.device)" for size in sizes)
    grid = f"torch.stack(torch.meshgrid({axes}, indexing='ij')[::-1], -1)"
    # The product shards the grid as the input is.
    near = f"{flow}.{b.word('tanh() tanh() sin() clamp(-1,1)')} * {1 / max(sizes):.3f}"
    moved = b.one(near, near, flow) + f" + 0 * {x}[:, 0, ..., None].gt(0)"
    return _sampled(b, x, f"{grid} + {moved}", holes)
