"""Steps that draw convolution, pooling and resampling."""

from generator.builder import step
from generator.case import NAMES


def _spatial(b, x, most=3):
    """Give `x` a batch and channels, and return it with the number of its spatial dimensions."""
    count = min(max(x.ndim - 2, 1), most) if b.chance(0.7) else b.randint(1, most)
    return x.with_dims(count + 2), count


@step(4)
def convolution(b, x):
    x, count = _spatial(b, x)
    channels, transposed = x.shape[1], b.chance(0.25)
    groups = b.one(1, 1, channels, 2 - channels % 2)
    outputs, kernel = (
        groups * b.one(1, 1, 2, 3),
        b.one(b.several(count, 1, 4), (3,) * count, (1,) * count, (2,) * count),
    )
    stride, dilation = (b.one((1,) * count, b.several(count, 1, 3)) for _ in range(2))
    stride, padding = b.one(stride, stride, kernel), b.one((0,) * count, b.several(count, 0, 3))
    shape = (channels, outputs // groups) if transposed else (outputs, channels // groups)
    weight, bias = b.weight((*shape, *kernel), x.dtype), b.weight([outputs], x.dtype) if b.flag() else None
    options = f"{stride}, {padding}, dilation={dilation}, groups={groups}"
    if transposed:
        options += f", output_padding={tuple(b.randrange(max(pair)) for pair in zip(stride, dilation))}"
    return f"F.conv{'_transpose' * transposed}{count}d({x}, {weight}, {bias}, {options})"


@step(3)
def block(b, x):
    """Draw norms, activations and residual sums between convolutions, whose collectives can be coalesced."""
    x, count = _spatial(b, x.floating())
    channels, kernel, dims = x.shape[1], b.one((3,) * count, b.several(count, 1, 5)), (0, *range(2, x.ndim))

    def convolved(y):
        own, groups = b.one(kernel, kernel, kernel, (3,) * count), b.one(1, 1, channels)
        weight = b.weight((channels, channels // groups, *own), x.dtype, 0.3)
        return f"F.conv{count}d({y}, {weight}, padding='same', groups={groups})"

    def normed(y):
        affine = ", ".join(str(b.weight([channels], x.dtype) if b.flag() else None) for _ in range(2))
        return b.one(
            f"F.batch_norm({y}, None, None, {affine}, True)",
            f"F.group_norm({y}, {b.one(1, channels)}, {affine})",
            f"({x} - {y}.mean({dims}, True))",
            y,
        )

    def activated(y):
        return f"F.{b.word('relu silu gelu leaky_relu tanh softplus hardswish')}({y})"

    first = b.one(x, convolved(x))
    inner = activated(b.one(normed(first), f"{normed(first)} + {x}", f"{normed(first)} + {normed(convolved(x))}"))
    return b.one(
        convolved(inner),
        f"(lambda y: {activated(normed(convolved('y')) + ' + y')})({inner})",
        f"(lambda y: {convolved(activated(normed(convolved('y')) + ' + y'))})({inner})",
        f"(lambda y: {convolved('y')} * {convolved('y')})({inner})",
        f"F.{b.word('max avg')}_pool{count}d({inner}, 3, 2, 1)",
    )


@step(2)
def stacked_windows(b, x):
    """Draw layers with windows and no statistics between them, which one wide halo can serve."""
    x, count = _spatial(b, x.floating())
    channels, width = x.shape[1], x.shape[-1]

    def weight(groups=1):
        return b.weight((channels, channels // groups, *b.one((3,) * count, b.several(count, 1, 3))), x.dtype, 0.3)

    def convolved(groups):
        return f"F.conv{count}d(y, {weight(groups)}, padding='same', groups={groups})"

    def by_pixel():
        normed = f"F.layer_norm({convolved(channels)}.movedim(1, -1), [{channels}], {b.weight([channels], x.dtype)})"
        return f"y + F.gelu(F.linear({normed}, {b.weight((channels, channels), x.dtype, 0.3)})).movedim(-1, 1)"

    layers = [
        lambda: f"{convolved(1)}.tanh()",
        lambda: f"y + F.dropout({convolved(b.one(1, channels))}, {b.one(0, 0.3)})",
        by_pixel,
        lambda: f"F.conv{count}d(y, {weight()}, stride={b.one(1, 2)}, padding=1)",
        lambda: f"F.conv_transpose{count}d(y, {weight()}, stride={b.one(1, 2)})",
        lambda: f"F.conv{count}d(F.pad(y, {(1, 1) * count}, '{b.word('constant reflect replicate')}'), {weight()})",
        lambda: f"F.{b.word('max avg')}_pool{count}d(y, {b.one('3, 1, 1', '3, 2, 1', '2')})",
        lambda: f"F.interpolate(y, scale_factor=2, mode='{b.one('nearest', ('', 'bi', 'tri')[count - 1] + 'linear')}')",
    ]
    line = x if width > 11 else f"{x}.repeat_interleave(4, -1)"
    for _ in range(b.randint(2, 4)):
        line = f"(lambda y: {b.choice(layers)()})({line})"
    return line


@step(0.4)
def convolution_of_interleaved_channels(b, x):
    """Draw a grouped convolution whose sharded channels fit no group, so that it has to reshard and come back."""
    x, axes = x.with_dims(2), (0, *[None] * (len(b.shard) - 1))
    weight = b.weight((2 * x.shape[0], 2, 3), x.dtype)
    return f"F.conv_transpose1d(torch.stack([pin({x}, {axes})] * 2).flatten(0, 1)[None], {weight}, groups=2)"


def _pooling(b, count):
    kernel = b.several(count, 1, 4)
    return f"{kernel}, {b.several(count, 1, 3)}, {tuple(b.randint(0, k // 2) for k in kernel)}, ceil_mode={b.flag()}"


@step(2.5)
def average_pool(b, x):
    x, count = _spatial(b, x)
    divisor = ", divisor_override=3" * (count > 1 and b.chance(0.2))
    return f"F.avg_pool{count}d({x}, {_pooling(b, count)}, count_include_pad={b.flag()}{divisor})"


@step(2)
def max_pool(b, x):
    x, count = _spatial(b, x)
    if b.chance(0.3):
        return f"F.max_unpool{count}d(*F.max_pool{count}d({x}, {b.one(1, 2)}, 2, return_indices=True), 2)"
    options = f"{_pooling(b, count)}, dilation={b.one(1, 1, 2)}"
    if eval(f"F.max_pool{count}d(torch.ones({x.shape}), {options})", NAMES).isinf().any():
        raise ValueError("for a window of nothing but padding, eager mode gives an index outside the tensor")
    return f"F.max_pool{count}d({x}, {options}" + b.one(")", ")", ", return_indices=True)[1]")


@step(1.2)
def adaptive_pool(b, x):
    x, count = _spatial(b, x)
    size = tuple(b.one(1, b.randint(1, size + 2)) for size in x.shape[2:])
    return b.one(
        f"F.adaptive_avg_pool{count}d({x}, {size})",
        f"F.adaptive_max_pool{count}d({x}, {size}, return_indices=True)[{b.one(0, 0, 1)}]",
    )


@step(3.5)
def interpolation(b, x):
    x, count = _spatial(b, x)
    mode = b.one("nearest", "nearest", "nearest-exact", "nearest-exact", "area", *["linear", "cubic"] * 2)
    options = ""
    if mode in ("linear", "cubic"):
        mode, options = ("", "bi", "tri")[count - 1] + mode, f", align_corners={b.flag()}"
        options += ", antialias=True" * (count == 2 and b.chance(0.3))
    if b.flag():
        size = tuple(b.one(size, 2 * size, b.randint(2, 2 * size + 2), b.randint(2, 140)) for size in x.shape[2:])
        return f"F.interpolate({x}, {size}, mode='{mode}'{options})"
    scales = tuple(b.one(2, 0.5, 1.5, 1.01, round(b.uniform(0.3, 3), 2)) for _ in range(count))
    if "antialias" in options and x.shape[-1] * scales[-1] < 2:
        raise ValueError("ATen's antialiasing is itself wrong for a result of one column")
    return f"F.interpolate({x}, scale_factor={scales}, mode='{mode}'{options})"


@step(0.5)
def resized_picture(b, x):
    picture, size = (
        f"{x.floating().with_dims(4)}.gt(0).mul(255).byte().clone(memory_format=torch.contiguous_format)",
        b.several(2, 2, 40),
    )
    return f"F.interpolate({picture}, {size}, mode='{b.word('bilinear bicubic')}', antialias={b.flag()})"


@step()
def sliding_view(b, x):
    image, geometry = x.with_dims(4), f"{b.several(2, 1, 3)}, {b.one(1, 2)}, {b.one(0, 1)}, {b.several(2, 1, 2)}"
    return b.one(
        f"{x}.unfold({b.dim(x)}, {b.randint(1, 4)}, {b.randint(1, 3)}) * 1",
        f"F.unfold({image}, {geometry})",
        f"F.fold(F.unfold({image}, {geometry}), {image.shape[2:]}, {geometry})",
    )
