"""Steps that draw views, and ops that move rows."""

import sympy
import torch

from generator.builder import DTYPES, step


@step(2)
def reshape(b, x):
    factors = [prime for size in x.shape for prime in sympy.factorint(size, multiple=True)]
    shape, factors = [1], b.one(factors, factors, b.sample(factors, len(factors)))
    for factor in factors:
        shape = [*shape, int(factor)] if b.chance(0.4) else [*shape[:-1], shape[-1] * int(factor)]
    dim = b.dim(x)
    return x + b.one(
        f".{b.word('view reshape')}({shape})",
        f".flatten({dim})",
        f".flatten({dim - 1}, {dim})",
        f".unflatten({dim}, ({b.choice(sympy.divisors(x.shape[dim]))}, -1))",
        f".unsqueeze({dim})",
        b.one(".squeeze()", f".squeeze({dim})"),
    )


@step(1.5)
def permute(b, x):
    one, other = b.dim(x), b.dim(x)
    return x + b.one(
        f".permute({b.sample(range(x.ndim), x.ndim)})",
        f".transpose({one}, {other})",
        f".movedim({one}, 0)",
        ".mT",
        ".t()",
    )


@step(0.7)
def spread(b, x):
    dim = b.dim(x)
    return x + b.one(
        f".unsqueeze({dim}).expand({[3 if at == x.ndim + 1 + dim else -1 for at in range(x.ndim + 1)]})",
        f".repeat({b.several(x.ndim, 1, 2)})",
        f".repeat_interleave(2, {dim})",
    )


@step(0.7)
def reinterpret(b, x):
    same_size = [dtype for dtype in DTYPES if dtype.itemsize == x.dtype.itemsize and dtype != torch.bool]
    return b.one(
        f"torch.view_as_real({x}{'' if x.dtype.is_complex else ' * 1j'})",
        f"torch.view_as_complex(torch.stack([{x}, {b.partner(x, False)}], -1))",
        f"x0.detach().view({b.one(torch.uint8, torch.int16, *same_size)})",
        f"{x}.diagonal({b.randint(-1, 1)}, {b.dim(x)}, {b.dim(x)})",
        f"{x}.contiguous().as_strided({x.shape[::-1]}, {x.tensor.contiguous().stride()[::-1]}) * 1",
        f"{x}.diagonal(0, 0, 1) * 1",
        f"{x}.{b.word('tril triu')}({b.randint(-1, 1)})",
    )


@step(2.5)
def cut(b, x):
    dim = b.dim(x)
    size = x.shape[dim]
    return x + b.one(
        b.at(dim, b.span(size)),
        b.at(dim, b.span(size)),
        b.at(dim, b.randrange(-size, size)),
        f".chunk({b.randint(2, 3)}, {dim})[{b.one(0, -1)}]",
        f".split([1, {size - 1}], {dim})[1]",
        f".unbind({dim})[-1]" if size < 9 else f".narrow({dim}, 2, 5)",
    )


@step(1.5)
def join(b, x):
    dim, other = b.dim(x), b.partner(x, False)
    return b.one(
        f"torch.cat([{x}, {other}], {dim})",
        f"torch.cat([{other}{b.at(dim, b.span(x.shape[dim]))}, {x}, {x}{b.at(dim, ':1')}], {dim})",
        f"torch.stack([{other}, {x}], {dim})",
        f"torch.slice_scatter({x}, {other}{b.at(dim, '1::2')}, {dim}, 1, None, 2)",
        f"torch.select_scatter({x}, {other}.select({dim}, 0), {dim}, -1)",
        f"F.glu({x}, {dim})",
    )


@step(1.5)
def shift(b, x):
    dims = b.dims(x)
    padded, later, earlier = f"F.pad({x}, [1] * {2 * x.ndim})", b.at(dims[0], "2:"), b.at(dims[0], ":-2")
    return b.one(
        f"(lambda p: p{later} - p{earlier} * 2)({b.one(padded, f'{x}.roll(1, {dims[0]})')})",
        f"{x}.roll({b.several(len(dims), -9, 9)}, {dims})",
        f"{x}.roll({b.randint(-9, 9)})",
        f"{x}.flip({dims})",
        f"{x}.rot90(1, (-2, -1))",
        f"{x}.diff(dim={dims[0]})",
        f"F.pixel_{b.word('shuffle unshuffle')}({x}, 2)",
    )


@step(1.2)
def pinned(b, x):
    return f"pin({x}, {tuple(b.sample([*range(-x.ndim, 0), *[None] * len(b.shard)], len(b.shard)))})"


@step(2.5)
def pad(b, x):
    mode, count = b.word("constant reflect replicate circular"), b.randint(1, 3)
    x = x if mode == "constant" else x.with_dims(count + b.one(1, 2))
    pads = [b.one(0, 1, 2, -1, -2, b.randint(0, size)) for size in x.shape[::-1][:count] for _ in range(2)]
    sides = zip(x.shape[::-1], pads[::2], pads[1::2])
    if mode == "circular" and any(max(pair) > size + min(*pair, 0) for size, *pair in sides):
        raise ValueError("eager mode reads memory that it has not written if it wraps more than it keeps")
    return f"F.pad({x}, {pads}, '{mode}'{f', {b.one(0, 1, 2)}' * (mode == 'constant')})"
