"""Writes to inputs, to intermediate values, and through views of both."""

from generator.builder import Statement, step


def _target(b, x):
    x = b.values[0] if b.chance(0.4) else b.choice(b.values) if b.flag() else x
    if not x.ndim or b.flag():
        return x
    dim = b.dim(x)
    return x.then(b.one(b.at(dim, b.span(x.shape[dim])), b.at(dim, 0), f".transpose(0, {dim})", ".view(-1)[1:]"))


def _source(b, x):
    """A copy, since a write from memory that overlaps its target is undefined."""
    return f"{b.partner(x)}.clone()"


@step(4)
def in_place(b, x):
    x = _target(b, x)
    return Statement(
        x
        + b.one(
            f".{b.word('mul_ add_ sub_ fill_')}(2)",
            f".{b.word('mul_ add_ sub_ copy_')}({_source(b, x)})",
            f".{b.word('relu_ neg_ tanh_ zero_ abs_')}()",
            f".masked_fill_({x} > 0, 1)",
        )
    )


@step(1.5)
def assignment(b, x):
    x = b.one(x, b.values[0])
    dim = b.dim(x)
    index, rows = b.at(dim, b.span(x.shape[dim])), b.at(dim, b.constant(f"torch.randperm({x.shape[dim]})[:2]"))
    return Statement(
        b.one(
            f"{x}{index} = {_source(b, x.then(index))}",
            f"{x}{index} += 1",
            f"{x}[{x} > 0] = 1",
            f"{x}{rows} = {x}{rows} * 2",
        )
    )


@step(0.7)
def checkpointed(b, x):
    body = b.one("t.sin().roll(1, -1) * t", "F.gelu(t).flip(-1).softmax(-1)", "t * t.mean(-1, keepdim=True)")
    return f"torch.utils.checkpoint.checkpoint(lambda t: {body}, {x}, use_reentrant=False)"
