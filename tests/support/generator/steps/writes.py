"""Steps that draw writes to inputs, to intermediate values, and through views of both."""

import torch

from generator.builder import Statement, step


def _target(b, x):
    x = b.values[0] if b.chance(0.4) else b.choice(b.values) if b.flag() else x
    if not x.ndim or b.flag():
        return x
    dim = b.dim(x)
    return x.then(b.one(b.at(dim, b.span(x.shape[dim])), b.at(dim, 0), f".transpose(0, {dim})", ".view(-1)[1:]"))


def _source(b, x):
    """Pick a value to write, and copy it, since a write from memory that overlaps its target is undefined."""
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
def into_a_buffer(b, x):
    buffer = b.constant(b.noise(x.shape, x.dtype))
    return Statement(
        b.one(
            f"{buffer}.{b.word('add_ copy_')}({x}.detach())",
            f"torch.{b.word('add mul')}({x}.detach(), {buffer}, out={buffer})",
            f"{buffer}{b.at(b.dim(x), 0)} = {x}.detach().flatten()[-1]",
        )
    )


@step(0.7)
def on_the_host(b, x):
    """Draw a line that reads values on the host. Its conditions are exact, so that rounding picks no branch."""
    if b.mode == "graph":
        raise ValueError("one graph cannot read values")
    first = f"x0.flatten()[{b.one(0, -1)}]"
    return b.one(
        f"{x}.flip({b.dim(x)}) if {first}.item() == 0 else {x} * 2",
        f"{x} * 2 if (x0 == x0).all() else {x} + 1",
        f"{x}[{b.weight(x.shape, torch.bool)}]",
    )


@step(0.7)
def checkpointed(b, x):
    body = b.one("t.sin().roll(1, -1) * t", "F.gelu(t).flip(-1).softmax(-1)", "t * t.mean(-1, keepdim=True)")
    return f"torch.utils.checkpoint.checkpoint(lambda t: {body}, {x}, use_reentrant=False)"
