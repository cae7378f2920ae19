"""Defines a test case (a program, its inputs and how to shard it), and runs one training step of it."""

import contextlib
import dataclasses
import linecache
import math
import re
import zlib
from unittest import mock

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from spmd_compiler import pin
from spmd_compiler.passes import shard_weights

NAME = re.compile(r"\b[xwv]\d+\b")
SHARING = "shared memory"  # the result that says which of the others have one storage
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
    outside the compiled call. `outputs` names the variables to compare.
    """

    tensors: dict  # an expression for each name: x0, x1... are arguments, and w0, w1... parameters or buffers
    lines: list
    outputs: list
    mesh: tuple = (2,)
    shard: tuple | None = (-1,)
    mode: str = "graph"  # "graph" is one graph, "compile" allows graph breaks, and "ops" runs op by op
    dtensors: bool = False  # whether the arguments and outputs are DTensors
    kernels: bool = True
    machine: str = "cpu"
    budget: float | None = None  # the memory budget, as a multiple of the least that the program needs
    autocast: str | None = None
    own_random: bool = False  # random numbers are ours, so the oracle is our program on one rank
    calls: int = 1  # each call sees the arguments and buffers as the one before has left them
    order: int = 1  # of the derivative; 0 runs under no_grad
    leaves: bool = True  # if not, arguments that require grad are computed, and may be written
    sharded_weights: bool = False  # as after `shard_weights`, which here finds any size worth dividing

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def source(self):
        """Write `forward`, and a function `go_on` for the lines after `RETURN`, if there is one."""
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
        return source

    def as_test(self, name):
        """Write a test function that verifies this case, to paste into `tests/generated/`."""
        fields = [(each.name, getattr(self, each.name), each.default) for each in dataclasses.fields(self)]
        options = "".join(f"        {name}={value!r},\n" for name, value, default in fields[2:] if value != default)
        tensors = "".join(f"            {name!r}: {text!r},\n" for name, text in self.tensors.items())
        lines = "".join(f"            {line!r},\n" for line in self.lines)
        case = f"        {{\n{tensors}        }},\n        [\n{lines}        ],\n{options}"
        return f"def test_{name}():\n    case = Case(\n{case}    )\n    verify(case)\n"

    def build(self, device="cpu"):
        """Create the module, and return it with its arguments and weights by name."""
        file = f"<program {zlib.crc32(self.source.encode()):x}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        names = {**NAMES, "__name__": "program"}
        exec(compile(self.source, file, "exec"), names)
        methods = {"forward": names["forward"], "go_on": names.get("go_on")}
        module, tensors = type("Program", (torch.nn.Module,), methods)(), {}
        for name, text in self.tensors.items():
            torch.manual_seed(zlib.crc32(name.encode()))
            tensors[name] = x = _moved(eval(text, dict(NAMES)), device)
            if name[0] == "w" and x.requires_grad:
                module.register_parameter(name, torch.nn.Parameter(x))
                tensors[name] = getattr(module, name)
            elif name[0] == "w":
                module.register_buffer(name, x)
        return module, tensors


def _moved(x, device):
    """Move `x` to `device`, keeping its strides and storage offset."""
    moved = torch.empty(0, dtype=x.dtype, device=device)
    moved.set_(x.untyped_storage().to(device=torch.device(device)), x.storage_offset(), x.shape, x.stride())
    return moved.requires_grad_(x.requires_grad)


@torch.enable_grad()
def _prepare_arguments(case, tensors, place):
    """Return the model's arguments by name. Eager mode and the ranks both get theirs here, so their strides agree."""
    arguments = {}
    for name, x in tensors.items():
        if name[0] != "x":
            continue
        if case.dtensors and RETURN in case.lines:
            x = x.clone()  # a DTensor's shards are dense, which code outside the call can observe
        x = place(x)
        if x.requires_grad and not case.leaves:
            x = x.clone()  # autograd forbids writes to a leaf
        arguments[name] = x
    return arguments


def example_arguments(case, device="cpu", place=lambda x: x):
    """Make a second set of arguments for `shard_weights`, whose own call may write to them."""
    _, tensors = case.build(device)
    return list(_prepare_arguments(case, tensors, place).values())


def run_step(case, wrap=lambda module: module, device="cpu", place=lambda x: x, full_tensor=lambda x: x, within=None):
    """Run a forward and a backward, and return the outputs, arguments, weights and gradients by name.

    By default this is eager mode. `wrap` compiles the module, `place` shards an argument, and `full_tensor` gathers a
    result. The step runs inside the context manager `within`.
    """
    module, tensors = case.build(device)
    with within or contextlib.nullcontext(), mock.patch.object(shard_weights, "MIN_ELEMENTS", 2):
        with torch.set_grad_enabled(case.order > 0):  # `shard_weights` makes a call
            model = wrap(module)
        tensors |= {name: getattr(module, name) for name in tensors if name[0] == "w"}

        def script(*inputs):
            return module.go_on(*inputs, *model(*inputs)) if module.go_on else model(*inputs)

        return _step(case, script, tensors, device, place, full_tensor)


def _step(case, model, tensors, device, place, full_tensor):
    leaves = {name: x for name, x in tensors.items() if x.requires_grad}
    arguments = _prepare_arguments(case, tensors, place)
    tensors |= arguments
    torch.manual_seed(0)
    with torch.autocast(torch.device(device).type, getattr(torch, case.autocast or "bfloat16"), bool(case.autocast)):
        for _ in range(case.calls):
            with torch.set_grad_enabled(case.order > 0):
                outputs = model(*arguments.values())
    with torch.set_grad_enabled(case.order > 0):
        results = dict(zip(case.outputs, outputs, strict=True)) | tensors
        results = {name: full_tensor(x) for name, x in results.items()}
    storages = [x.untyped_storage() for x in results.values()]
    results[SHARING] = torch.tensor([[one is other and one.size() > 0 for one in storages] for other in storages])
    ends = [results[name] for name in case.outputs if results[name].requires_grad]
    if ends and case.order:
        gradients = _differentiate(ends, list(leaves.values()), case.order)
        for (name, leaf), gradient in zip(leaves.items(), gradients):
            results[f"{name}.grad"] = full_tensor(torch.zeros_like(leaf) if gradient is None else gradient)
    return {name: x.detach().resolve_conj().resolve_neg().cpu() for name, x in results.items()}


def _differentiate(ends, leaves, order):
    """Return the leaves' gradients for random output gradients. For order 2, return those of their squared norm."""
    torch.manual_seed(1)
    tangents = [noise(*end.shape, dtype=end.dtype).to(end.device) for end in ends]
    gradients = torch.autograd.grad(ends, leaves, tangents, create_graph=order > 1, allow_unused=True)
    differentiable = [x for x in gradients if x is not None and x.requires_grad]
    if not differentiable:
        return gradients
    return torch.autograd.grad(sum(x.abs().square().sum() for x in differentiable), leaves, allow_unused=True)
