"""Steps that draw hooks, and gradients of values inside the program."""

import re

from generator.builder import Before, Statement, step

# Most are not linear, so that a hook that gets a partial sum, or only one path's term, is noticed.
CHANGES = ("-{0}", "{0} * 3", "{0}.tanh()", "{0} - {0}.mean()", "{0}.flip(-1)", "{0} / ({0}.abs().max() + 1)")


def _recorded(b, x):
    return f"self.seen.append(('{b.label('h')}', {x}))"


def _gradient_hook(b):
    return f"lambda g: {b.one(_recorded(b, 'g'), b.choice(CHANGES).format('g'))}"


def _registered(b, call):
    """Register a hook from the script: before the first call or a later one, and perhaps remove it again."""
    first, handle = b.randrange(b.case.calls), f"self.handles['{b.label('h')}']"
    lines = [Before(f"if call == {first}: {handle} = {call}")]
    if first < b.case.calls - 1 and b.flag():
        lines.append(Before(f"if call == {first + 1}: {handle}.remove()"))
    return lines


@step(4)
def tensor_hook(b, x):
    return Statement(f"{b.named(b.one('v', 'xwv'))}.register_hook({_gradient_hook(b)})")


@step(2)
def hook_from_the_script(b, x):
    accumulated = f"register_post_accumulate_grad_hook(lambda p: {_recorded(b, 'p.grad.clone()')})"
    held, plain = b.named("xw"), f"register_hook({_gradient_hook(b)})"
    return _registered(b, f"{held}.{accumulated if held[0] != 'x' and b.chance(0.3) else plain}")


@step(3)
def kept(b, x):
    """Keep a value in the module, as Grad-CAM does, or have autograd keep its gradient."""
    x = b.named("v") if b.case.order else b.choice(b.values[1:])
    return [Statement(f"{x}.retain_grad()")] * b.flag() + [Statement(f"self.kept['{b.label('k')}'] = {x}")]


@step(2)
def gradient(b, x):
    end = b.named("v")
    start = b.named("xwv", [name for name in b.trained if re.search(rf"{end} = .*\b{name}\b", b.case.source)] or ["x0"])
    keeps = "create_graph" if b.mode != "graph" and b.chance(0.3) else "retain_graph"
    return f"torch.autograd.grad({end}.sin().sum(), {start}, {keeps}=True)[0]"


@step(3)
def hooked_module(b, x):
    """Draw a submodule with hooks, which may also watch the whole model."""
    x = x.floating().with_dims(max(x.ndim, 1))
    rows, change = x.with_dims(3), b.choice(CHANGES).format
    is_finite = not x.tensor.isinf().any()  # as in `layers.norm`
    x, layer = b.one(
        (x, b.one("nn.Identity()", "nn.Tanh()", f"nn.Softmax({b.dim(x)})")),
        (x, f"nn.Linear({x.shape[-1]}, {b.randint(1, 9)}, dtype={x.dtype})"),
        (rows, f"nn.Conv1d({rows.shape[1]}, 2, 3, padding=1, dtype={x.dtype})"),
        (rows, f"nn.BatchNorm1d({rows.shape[1]}, dtype={x.dtype}, track_running_stats={is_finite})"),
    )
    module, lines = b.module(layer), []
    hooks = [
        f"{module}.register_forward_hook(lambda m, i, o: {_recorded(b, 'o.detach()')})",
        f"{module}.register_forward_hook(lambda m, i, o: self.kept.update({b.label('k')}=o))",
        f"{module}.register_forward_hook(lambda m, i, o: {change('o')})",
        f"{module}.register_forward_hook(lambda m, i, o: o.register_hook({_gradient_hook(b)}) and None)",
        f"{module}.register_forward_pre_hook(lambda m, i: {change('i[0]')})",
        f"{module}.register_full_backward_hook(lambda m, i, o: {_recorded(b, b.one('i[0]', 'o[0]'))})",
        f"{module}.register_full_backward_hook(lambda m, i, o: ({change('i[0]')},))",
        f"{module}.register_full_backward_pre_hook(lambda m, o: ({change('o[0]')},))",
        b.one(
            f"self.register_forward_pre_hook(lambda m, i: {_recorded(b, 'i[0].detach().clone()')})",
            f"self.register_full_backward_hook(lambda m, i, o: {_recorded(b, 'i[0]')})",
        ),
    ]
    for hook in b.sample(hooks, b.one(1, 1, 2)):
        lines += _registered(b, hook)
    return [*lines, f"{module}({x})"]
