"""Steps that draw what autograd does not see: writes through `.data`, new state, addresses and errors."""

from generator.builder import Before, Statement, step


def _summary(b, x):
    """Return an expression without a gradient that is made of `x`, as a statistic is, and its shape."""
    dim = b.dim(x)
    return x.then(b.one(f".detach().mean({dim}, keepdim=True)", f".detach().amax({dim}, keepdim=True)", ".data * 2"))


@step(1.5)
def data_of_a_weight(b, x):
    """Draw a running mean, ActNorm's first call or PixelCNN's mask, and a line that reads the result."""
    x = x.floating()
    new = _summary(b, x)
    weight, mask = b.weight(new.shape, x.dtype), b.indices(2, new.shape)
    write = b.one(
        f"{weight}.data = {new}",
        f"{weight}.data = 0.5 * {weight}.data + {new}",
        f"{weight}.data *= {mask}",
        f"{weight}.data {b.word('+= -=')} {new}",
        f"{weight}.data.{b.one(f'copy_({new})', 'clamp_(-0.5, 0.5)')}",
        f"{weight} = {new}",
    )
    read = f"{x} {b.word('* + -')} {weight}"
    return b.one([Statement(write), read], [Statement(write), read], [read, Statement(write)])


@step(1.5)
def data_of_a_value(b, x):
    dim = b.dim(x)
    return Statement(
        b.one(
            f"{x}.data = {x}.data.flip({dim})",
            f"{x}.data = {x}.data.gt(0).to({x.dtype})",  # as a straight-through estimator does
            f"{x}.data {b.word('*= +=')} 2",
            f"{x}.data.{b.one('clamp_(0, 1)', f'add_({b.partner(x)}.data.clone())')}",
            f"{x}.data{b.at(dim, b.span(x.shape[dim]))} = 1",
        )
    )


@step(0.7)
def data_between_calls(b, x):
    """Change a tensor from the script, as an optimizer of old or a moving average does."""
    held = b.named("xw", b.case.tensors)
    write = b.one(f"{held}.data = {held}.data.flip(-1)", f"{held}.data.copy_({held}.data.roll(1, -1))")
    return Before(f"if call == {b.case.calls - 1}: {write}")


@step(0.7)
def new_state(b, x):
    """Make a parameter or a buffer in `forward`, in its first call or in each."""
    x, name = x.floating(), b.label("p")
    new = b.one(_summary(b, x), f"torch.ones({x.shape[-1:]}, dtype={x.dtype}, device={x}.device)")
    made = b.one(*[f"self.{name} = nn.Parameter({new})"] * 2, f"self.register_buffer('{name}', {new})")
    return [Statement(b.one("", f"if not hasattr(self, '{name}'): ") + made), f"{x} * self.{name}"]


@step(0.5)
def address(b, x):
    """Branch on whether two tensors start at one address. Torch leaves open whether `reshape` and the like copy."""
    other = b.one(f"{x}.clone()", f"{x}.detach()", f"{x}[None]", f"{x}{b.at(b.dim(x), '1:')}", b.weight([2], x.dtype))
    return f"{x} * 2 if {x}.data_ptr() == {other}.data_ptr() else {x} + 1"


@step(3)
def error(b, x):
    """Make one call raise, though not the last. The lines before this have then had their effects, and no others."""
    if b.case.calls == 1 or "self.fails" in b.case.source:
        raise ValueError("no later call would show the effects")
    call, dim = b.randrange(b.case.calls - 1), b.dim(x)
    rows = b.indices(1, [3])
    beyond = Before(f"{rows}.fill_({x.shape[dim]} if call == {call} else 0)")
    kind, *lines = b.one(
        ("ValueError", Statement("if self.fails: raise ValueError('a bad sample')")),
        ("AssertionError", Statement("assert not self.fails, 'a bad sample'")),
        ("ValueError", Statement("if (x0 == x0).any() and self.fails: raise ValueError('a bad sample')")),
        ("RuntimeError", f"{x}.reshape(-1, {x.tensor.numel() + 1} if self.fails else 1)"),
        ("(IndexError, RuntimeError)", beyond, f"{x}{b.at(dim, rows)}"),  # the type is the kernel's choice
    )
    written = b.one(b.values[0], b.constant(b.noise(x.shape, x.dtype)), x)
    write = [Statement(f"{written}.{b.word('mul_ add_')}(2)")] * b.chance(0.7)
    return [Before(f"self.fails = call == {call} and {kind}"), *write, *lines]
