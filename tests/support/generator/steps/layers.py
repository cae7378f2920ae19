"""Steps that draw products, norms and attention."""

import sympy
import torch

from generator.builder import step

ACTIVATED = ("{}", "{}", "F.gelu({})")  # a product's kernel may take the GELU on the way


@step(3.5)
def product(b, x):
    width, dtype, size = x.shape[-1], x.dtype, b.randint(1, 9)
    matrix, batch, operand = x.with_dims(2), x.with_dims(3), b.choice(ACTIVATED).format
    return b.one(
        f"{operand(x)} @ {b.weight([width, size], dtype)}",
        f"F.linear({operand(x)}, {b.weight([size, width], dtype)}, {b.weight([size], dtype)})",
        f"{b.weight([size, matrix.shape[0]], dtype)} @ {operand(matrix)}",
        f"{x} @ {b.partner(x, False)}.mT" if x.ndim > 1 else f"torch.dot({x}, {x})",
        f"torch.mv({matrix}, {b.weight([width], dtype)})",
        f"torch.{b.word('dot vdot')}({x}.flatten(), {b.partner(x, False)}.flatten())",
        f"torch.addmm({b.weight([1, size], dtype)}, {matrix}, {b.weight([width, size], dtype)}, beta=2, alpha=3)",
        f"torch.baddbmm({b.weight([size], dtype)}, {batch}, {b.weight([len(batch.tensor), width, size], dtype)})",
    )


@step(1.5)
def cancelling(b, x):
    """Draw a sum in half precision whose first terms cancel its last: in a product, or in a weight's gradient."""
    dtype, dim = b.one(torch.bfloat16, torch.bfloat16, torch.float16), b.dim(x)
    fall = b.constant(b.noise(x.shape, dtype, mean=200, slope=dim))
    y, width = f"torch.where({x} != 1, {fall}, -1)", x.shape[-1]  # sharded as `x` is, and not rounded
    ones, rows = (
        b.weight([x.shape[dim], 3], dtype, 1e-3, mean=1),
        f"{y}.movedim({dim}, -1).reshape(1, -1, {x.shape[dim]})",
    )
    return b.one(
        f"{y}.movedim({dim}, -1) @ {ones}",
        f"F.conv1d({rows}.mT, {ones}.mT[..., None])",
        f"{y}.{b.word('sum mean')}({dim})",
        f"F.linear({y}, {b.weight([3, width], dtype)}, {b.weight([3], dtype)}).sum({dim})",
        f"F.conv1d({rows}, {b.weight([2, x.tensor.numel() // x.shape[dim], 3], dtype)}, padding=1).sum(-1)",
    )


@step(2)
def composite(b, x):
    """Draw an op that reaches the rules only through torch's decompositions."""
    dim, other, image = b.dim(x), b.partner(x, False), x.with_dims(4)
    return b.one(
        f"torch.einsum('...ij,...kj->...ik', {x}, {other})",
        f"torch.tensordot({x}, {other}, dims=([{dim}], [{dim}]))",
        f"F.cosine_similarity({x}, {other}, {dim})",
        f"F.pairwise_distance({x}, {other})",
        f"torch.{b.word('trapezoid cumulative_trapezoid')}({x}, dim={dim})",
        f"torch.gradient({x}, dim={dim})[0]",
        f"{x}.nanmean({dim})",
        f"{x}.renorm(2, {dim}, 1)",
        f"{x}.tile({b.several(2, 1, 2)})",
        f"torch.outer({x}.flatten()[:9], {x}.flatten()[-7:])",
        f"F.local_response_norm({image}, {b.randint(1, 3)})",
        f"F.lp_pool2d({image}, 2, {b.randint(1, 3)})",
        f"F.prelu({image}, {b.weight([image.shape[1]], x.dtype)})",
        f"F.channel_shuffle({image}, {b.choice(sympy.divisors(image.shape[1]))})",
        f"F.one_hot({x}.gt(0).long(), 3)",
        f"F.kl_div({x}.log_softmax({dim}), {other}.softmax({dim}), reduction='sum')",
        f"torch.take_along_dim({x}, {x}.argmax({dim}, keepdim=True), {dim})",
    )


@step(3)
def norm(b, x):
    normalized = x.shape[-b.randint(1, min(x.ndim, 3)) :]
    x, kind = x.with_dims(max(x.ndim, 3)), b.word("layer rms batch batch instance group")
    channels = x.shape[1]
    shape = normalized if kind in ("layer", "rms") else [channels]
    weight, bias = (b.weight(shape, x.dtype) if b.chance(0.7) else None for _ in range(2))
    if kind in ("layer", "rms"):
        return f"F.{kind}_norm({x}, {normalized}, {weight}{f', {bias}' * (kind == 'layer')})"
    if kind == "group":
        return f"F.group_norm({x}, {b.choice(sympy.divisors(channels))}, {weight}, {bias})"
    mean, variance = (b.constant(f"torch.{name}({channels}, dtype={x.dtype})") for name in ("zeros", "ones"))
    # With an infinity, a running mean is inf or NaN by the order of its sum, also between ATen's own kernels.
    statistics = f"{mean}, {variance}" if b.flag() and not x.tensor.isinf().any() else "None, None"
    return f"F.{kind}_norm({x}, {statistics}, {weight}, {bias}, {b.chance(0.8)})"


@step(2)
def attention(b, x):
    if b.chance(0.2):
        return _attention_of_few_queries(b, x)
    x = x.with_dims(b.one(3, 4, 4))
    tokens, key, value = x.shape[-2], b.one(x, b.partner(x, False)), b.one(x, b.partner(x, False))
    mask = b.constant(f"(torch.rand({tokens}, {tokens}) < 0.6) | torch.eye({tokens}).bool()")
    distance = f"(torch.arange({tokens}, device={x}.device)[:, None] - torch.arange({tokens}, device={x}.device))"
    band = b.one(
        f"{distance}.abs() <= {b.randint(0, 2)}", b.constant(f"torch.ones({tokens}, {tokens}).tril().triu(-2) > 0")
    )
    causal = b.one(
        f"{distance} >= {b.randint(-2, 0)}",
        f"{distance} <= 0",
        f"torch.where({distance} >= 0, {distance} * {b.one(0, -0.5)}, -torch.inf).to({x}.dtype)",
    )
    options = b.one(
        "",
        ", is_causal=True",
        ", is_causal=True",
        f", {causal}",
        f", {mask}",
        f", {band}",
        f", {band}",
        ", scale=0.3",
        f", {b.weight([tokens, tokens], x.dtype)}",
    )
    operands = [x, key, value]
    if holes := b.holes(0.2):
        operands[b.randrange(3)] += f" + {b.constant(b.noise(x.shape, x.dtype, holes=holes))}"
    return f"F.scaled_dot_product_attention({', '.join(operands)}{options})"


def _attention_of_few_queries(b, x):
    x, count = x.with_dims(4), b.one(1, 1, 2)
    tokens = x.shape[-2]
    query = b.one(b.weight([*x.shape[:2], count, x.shape[3]], x.dtype), f"{x}[:, :, -{count}:]")
    rows = b.one(1, min(count, tokens))
    mask = b.constant(f"(torch.rand({rows}, {tokens}) < 0.6) | torch.eye({rows}, {tokens}).bool()")
    options = b.one("", "", ", is_causal=True", f", {mask}")
    return f"F.scaled_dot_product_attention({query}, {x}, {b.partner(x, False)}{options})"
