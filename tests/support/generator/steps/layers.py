"""Steps that draw products, norms and attention."""

import sympy

from generator.builder import step
from generator.noisy_ops import magnitudes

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
    # With an infinity, a running mean is inf if it comes from a sum, and NaN if from Welford's method.
    statistics = f"{mean}, {variance}" if b.flag() and not x.tensor.isinf().any() else "None, None"
    return f"F.{kind}_norm({x}, {statistics}, {weight}, {bias}, {b.chance(0.8)})"


@step(2)
def attention(b, x):
    if "holes" in b.tensors["x0"]:
        raise ValueError("ATen's own kernels disagree on NaN")
    x = x.with_dims(b.one(3, 4, 4))
    tokens, key, value = x.shape[-2], b.one(x, b.partner(x, False)), b.one(x, b.partner(x, False))
    mask = b.constant(f"(torch.rand({tokens}, {tokens}) < 0.6) | torch.eye({tokens}).bool()")
    distance = f"(torch.arange({tokens}, device={x}.device)[:, None] - torch.arange({tokens}, device={x}.device))"
    band = b.one(
        f"{distance}.abs() <= {b.randint(0, 2)}", b.constant(f"torch.ones({tokens}, {tokens}).tril().triu(-2) > 0")
    )
    options = b.one(
        "",
        ", is_causal=True",
        f", {mask}",
        f", {band}",
        f", {band}",
        ", scale=0.3",
        f", {b.weight([tokens, tokens], x.dtype)}",
    )
    # A fused backward computes the scores again, so their rounding is an error in the exponent. A plain one does not.
    is_large = any(magnitudes(each.tensor).gt(30).any() for each in b.values)
    return f"F.scaled_dot_product_attention({x}, {key}, {value}{options}){'.detach()' * is_large}"
