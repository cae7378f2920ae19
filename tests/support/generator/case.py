"""Defines a test case: a program, its inputs and how to shard it."""

import dataclasses
import linecache
import math
import re
import zlib

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from spmd_compiler import pin

NAME = re.compile(r"\b[xwvm]\d+\b")
# Machines beside the presets. On "distant", collectives are always worth coalescing. On "throttled", a halo exchange
# is always worth overlapping with compute.
MACHINES = {
    "distant": {"preset": "cpu", "latency": 1e3},
    "throttled": {"preset": "cpu", "latency": 0, "link_bandwidth": 1, "flops": 1},
}
BREAK = "torch._dynamo.graph_break()"
RETURN = "# the call returns, and the script goes on"


def noise(*shape, dtype=torch.float64, scale=1.0, mean=0.0, holes=None, slope=None):
    """Make a random tensor. Floats are normal, and integers uniform within `scale` of zero, as far as the dtype goes.

    The value `holes` replaces a few elements. Along the dimension `slope`, the mean falls from `mean` to `-mean`.
    """
    if slope is not None:
        fall = torch.linspace(1, -1, shape[slope], dtype=torch.double).view(-1, *[1] * (-slope - 1))
        return noise(*shape, dtype=dtype, scale=scale, mean=mean * fall)
    if holes is not None:
        return noise(*shape, dtype=dtype, scale=scale, mean=mean).masked_fill(torch.rand(shape) < 0.04, holes)
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        return (torch.randn(shape, dtype=torch.cdouble if dtype.is_complex else torch.double) * scale + mean).to(dtype)
    low, high = max(torch.iinfo(dtype).min, -int(scale)), min(torch.iinfo(dtype).max, int(scale))
    if dtype == torch.uint64 and high >= 1 << 62:  # so that the top bit is drawn too
        low = -high
    return torch.randint(low, high + 1, shape).to(dtype)


NAMES = {
    "torch": torch,
    "F": F,
    "nn": torch.nn,
    "aten": torch.ops.aten,
    "prims": torch.ops.prims,
    "inf": math.inf,
    "nan": math.nan,
    "noise": noise,
    "pin": pin,
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A program as Python source, with the options to run it under.

    The `lines` are the body of a module's `forward`, and assign v0, v1 and so on. Those after a `RETURN` line run
    outside the compiled call. `outputs` names the variables to compare. So is what a line or a hook puts into the dict
    `self.kept`, whose tensors are differentiated for too, or appends with a name to the list `self.seen`. The script
    catches errors of the type `self.fails`.
    """

    tensors: dict  # an expression for each name: x0... are arguments, w0... parameters or buffers, and m0... modules
    lines: list
    outputs: list
    mesh: tuple = (2,)
    shard: tuple | None = (-1,)
    mode: str = "graph"  # "graph" is one graph, "compile" allows graph breaks, and "ops" runs op by op
    dtensors: bool = False  # whether the arguments and outputs are DTensors
    kernels: bool = True
    machine: str = "cpu"
    halo_depth: int | None = None
    budget: float | None = None  # the memory budget, as a multiple of the least that the program needs
    autocast: str | None = None
    own_random: bool = False  # random numbers are ours, so the oracle is our program on one rank
    dynamic: bool = False  # whether Dynamo traces symbolic sizes, so that real ranks compile one program for many
    calls: int = 1  # each call sees the arguments and buffers as the one before has left them
    order: int = 1  # of the derivative; 0 runs under no_grad
    leaves: bool = True  # if not, arguments that require grad are computed, and may be written
    sharded_weights: bool = False  # as after `shard_weights`, which here finds any size worth dividing
    before: tuple = ()  # lines that the script runs before each call, whose number is `call`
    unused: tuple = ()  # outputs that the loss leaves out
    wrt: tuple = ()  # outputs whose own gradients are compared too
    by: str = "grad"  # "grad" is `autograd.grad`, "backward" is `backward()`, and "inputs" is `backward(inputs=)`

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def looks_outside(self):
        """Say whether the script uses what a call hands out, or leaves in the module, for more than its value."""
        sets_state = re.search(r"self\.kept|self\.\w+(\.data)? \S?= ", self.source)
        return RETURN in self.lines or bool(self.before or self.wrt or sets_state)

    @property
    def source(self):
        """Write `forward`, a function `go_on` for the lines after `RETURN`, and `prepare` for those of `before`."""
        arguments = "".join(f", {name}" for name in self.tensors if name[0] == "x")
        at = self.lines.index(RETURN) if RETURN in self.lines else len(self.lines)
        made = [name for line in self.lines[:at] if re.fullmatch(r"v\d+", name := line.partition(" = ")[0])]
        later = set(NAME.findall(" ".join([*self.lines[at:], *self.outputs])))
        returned = [name for name in made if name in later] if RETURN in self.lines else self.outputs

        def function(header, lines, results):
            body = [*lines, f"return ({''.join(f'{name}, ' for name in results)})"]
            return f"def {header}:\n" + "".join(f"    {line}\n" for line in body)

        source = function(f"forward(self{arguments})", self.lines[:at], returned)
        if RETURN in self.lines:
            results = "".join(f", {name}" for name in returned)
            source += function(f"go_on(self{arguments}{results})", self.lines[at:], self.outputs)
        return source + function(f"prepare(self, call{arguments})", self.before, [])

    def as_test(self, name):
        """Write a test function that verifies this case, to paste into `tests/generated/`."""
        fields = [(each.name, getattr(self, each.name), each.default) for each in dataclasses.fields(self)]
        shown = {name: repr(value) for name, value, default in fields[2:] if value != default}
        if self.before:
            shown["before"] = "(\n" + "".join(f"            {line!r},\n" for line in self.before) + "        )"
        options = "".join(f"        {name}={text},\n" for name, text in shown.items())
        tensors = "".join(f"            {name!r}: {text!r},\n" for name, text in self.tensors.items())
        lines = "".join(f"            {line!r},\n" for line in self.lines)
        case = f"        {{\n{tensors}        }},\n        [\n{lines}        ],\n{options}"
        return f"def test_{name}():\n    case = Case(\n{case}    )\n    verify(case)\n"

    def build(self, device="cpu"):
        """Create the module, and return it with its arguments by name."""
        file = f"<program {zlib.crc32(self.source.encode()):x}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        names = {**NAMES, "__name__": "program"}
        exec(compile(self.source, file, "exec"), names)
        methods = {name: names.get(name) for name in ("forward", "go_on", "prepare")}
        module, arguments = type("Program", (torch.nn.Module,), methods)(), {}
        module.kept, module.seen, module.handles, module.fails = {}, [], {}, False
        for name, text in self.tensors.items():
            torch.manual_seed(zlib.crc32(name.encode()))
            x = eval(text, dict(NAMES))
            if name[0] == "m":
                module.add_module(name, x.to(device))
            elif name[0] == "x":
                arguments[name] = _moved(x, device)
            elif x.requires_grad:
                module.register_parameter(name, torch.nn.Parameter(_moved(x, device)))
            else:
                module.register_buffer(name, _moved(x, device))
        return module, arguments


def _moved(x, device):
    """Move `x` to `device`, keeping its strides and storage offset."""
    moved = torch.empty(0, dtype=x.dtype, device=device)
    moved.set_(x.untyped_storage().to(device=torch.device(device)), x.storage_offset(), x.shape, x.stride())
    return moved.requires_grad_(x.requires_grad)
