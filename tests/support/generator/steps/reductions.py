"""Steps that draw reductions, scans and Fourier transforms."""

from generator.builder import step
from spmd_compiler.testing.distances import is_inexact


def _over(b, x, dims=None):
    return f"{b.dims(x) if dims is None else dims}, keepdim={b.flag()}"


@step(2)
def total(b, x):
    name = b.word("sum sum mean mean nansum logsumexp")
    return x + b.one(
        f".{name}({_over(b, x)})",
        f".{name}({_over(b, x)})",
        f".{b.word('sum mean')}()",
        f".sum({b.dim(x)}, dtype={b.word('torch.float64 torch.float32 torch.float16')})",
        f".count_nonzero({b.dim(x)})",
    )


@step(1.5)
def product(b, x):
    if x.tensor.isinf().any():
        raise ValueError("whether an infinity meets a product that has underflowed depends on the order")
    if is_inexact(x.dtype) and not x.tensor.all() and x.tensor.abs().float().clamp_min(1).prod().isinf():
        raise ValueError("whether a zero meets a product that has overflowed depends on the order")
    return x + b.one(f".prod({_over(b, x, b.dim(x))})", f".prod({_over(b, x, b.dim(x))})", ".prod()")


@step(2)
def extreme(b, x):
    return x + b.one(
        f".{b.word('amax amin any all')}({_over(b, x)})",
        f".{b.word('max min any all argmax argmin')}()",
        f".{b.word('argmax argmin')}({_over(b, x, b.dim(x))})",
        f".{b.word('any all')}({_over(b, x, b.dim(x))})",
        f".{b.word('max min')}({_over(b, x, b.dim(x))})[{b.one(0, 1)}]",
        f".aminmax(dim={b.dim(x)})[{b.one(0, 1)}]",
    )


@step(2.5)
def spread(b, x):
    options = f"{_over(b, x)}, correction={b.one(0, 1)}"
    means = "[:1]" * bool(x.tensor.isinf().any())  # eager mode's mean is inf if that comes last, and else NaN
    return b.one(
        f"{x}.{b.word('var std')}({options})",
        f"{x}.{b.word('var std')}({options})",
        f"torch.stack(torch.{b.word('var_mean std_mean')}({x}, {options}){means})",
        f"torch.linalg.vector_norm({x}, {b.word('2 2 1 3 inf')}, {_over(b, x)})",
    )


@step(1.5)
def softmax(b, x):
    dim = b.dim(x)
    return b.one(
        f"{x}.{b.word('softmax log_softmax')}({dim})",
        f"{x}.masked_fill({b.indices(4, x.shape)} == 0, -inf).softmax({dim})",
        f"F.normalize({x}, dim={dim})",
        f"F.{b.word('mse_loss l1_loss smooth_l1_loss binary_cross_entropy_with_logits')}({x}, {b.partner(x, False)})",
        f"F.cross_entropy({x}, {b.indices(x.shape[1], x.shape[:1] + x.shape[2:])})",
    )


@step(1.5)
def scan(b, x):
    dim, part = b.dim(x), b.one(0, 0, 1)
    x = x.then(".contiguous()") if 0 in x.tensor.stride() else x  # along a stride of 0, ATen's median is garbage
    return x + b.one(
        f".{b.word('cumsum cumprod logcumsumexp')}({dim})",
        f".{b.word('cummax cummin median nanmedian mode')}({dim})[{part}]",
        f".{b.word('cummax cummin median nanmedian mode')}({dim})[{part}]",
        f".sort(dim={dim}, descending={b.flag()}, stable=True)[{part}]",
        f".{b.word('topk kthvalue')}({b.randint(1, x.shape[dim])}, {dim})[0]",
    )


@step()
def fourier(b, x):
    name = b.word("fftn ifftn rfftn irfftn fftshift")
    norm = "" if name == "fftshift" else b.one("", ", norm='ortho'")
    return f"torch.fft.{name}({x}, dim={b.dims(x)}{norm})"
