"""Products, norms and attention."""

import sympy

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
    statistics = b.one(f"{mean}, {variance}", "None, None")
    return f"F.{kind}_norm({x}, {statistics}, {weight}, {bias}, {b.chance(0.8)})"


@step(1.2)
def attention(b, x):
    x = x.with_dims(b.one(3, 4, 4))
    tokens, key, value = x.shape[-2], b.one(x, b.partner(x, False)), b.one(x, b.partner(x, False))
    mask = b.constant(f"(torch.rand({tokens}, {tokens}) < 0.6) | torch.eye({tokens}).bool()")
    options = b.one("", ", is_causal=True", f", {mask}", ", scale=0.3", f", {b.weight([tokens, tokens], x.dtype)}")
    return f"F.scaled_dot_product_attention({x}, {key}, {value}{options})"
