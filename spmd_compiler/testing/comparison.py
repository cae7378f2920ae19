"""Compare simulated ranks with one eager process."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler import torch_private
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.eager.tensor import whole
from spmd_compiler.errors import GraphBreak, SpmdError
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.capture import Halves, compile_joint
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.search import Split
from spmd_compiler.plans import stand_ins
from spmd_compiler.plans.plan import Plan
from spmd_compiler.plans.segments import summarize_runs
from spmd_compiler.plans.summary import summarize
from spmd_compiler.testing.simulated_ranks import SimulatedTeam, report_unless_drawn
from spmd_compiler.testing.simulator import Simulator
from spmd_compiler.torch_private import pytree

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
NO_OPS = "The model ran no tensor op, so there is nothing to check."
Results = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Report:
    """A check that passed."""

    plan: Plan
    errors: dict[str, float]  # for each output, gradient and buffer, relative to its largest element


def check(
    model: Callable[..., Any],
    *inputs: Any,
    mesh: DeviceMesh | Sequence[int] | int = (2,),
    shard: Sequence[int] | int | None = None,
    strict: bool = False,
    tolerance: float | None = None,
    dtensors: bool = False,
    calls: int = 1,
) -> Report:
    """Run `model(*inputs)` forward and backward on simulated ranks, and raise AssertionError unless outputs,
    gradients and buffers equal those of one eager process. Neither the model nor the inputs are changed.

    Random ops draw eager mode's numbers here, as under Inductor's `fallback_random`, so that they can be compared.
    With `dtensors`, inputs and outputs are split as DTensors are. With several `calls`, each finds the state that the
    last has left, and one backward runs through all.
    """
    if type(calls) is not int or calls < 1:
        raise SpmdError(f"calls={calls!r} must be a number, 1 or more.")
    options = parse_options({"mesh": mesh, "shard": shard, "strict": strict, "fallback_random": True})
    if not (dtensors or calls > 1 or torch_private.dynamo_is_off()):
        with contextlib.suppress(GraphBreak):
            return simulate_and_compare(model, inputs, options, tolerance)
    return simulate_calls(model, inputs, dataclasses.replace(options, sharded_edges=dtensors), tolerance, calls)


def simulate_calls(
    model: Callable[..., Any], inputs: Sequence[Any], options: Options, tolerance: float | None = None, calls: int = 1
) -> Report:
    """As `spmd_compiler.compile` runs a model: in any number of graphs, and op by op between them."""
    team = SimulatedTeam(dataclasses.replace(options, sharded_edges=False))
    expected = run_step(model, inputs, lambda function: function, calls)
    got = run_step(model, inputs, lambda function: team.wrap(function, options.sharded_edges), calls, team.end_forward)
    if not team.runs:
        raise SpmdError(NO_OPS)
    errors = compare(got, expected, tolerance)
    return Report(summarize_runs(team), errors)


def simulate_and_compare(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    options: Options,
    tolerance: float | None = None,
    tracer: Callable[..., Callable[..., Any]] = compile_joint,
    split: Split | None = None,
) -> Report:
    plans = []

    def simulate(joint: fx.GraphModule, roles: InputRoles) -> Halves:
        planner = pipeline.Planner(joint, roles, options)
        program = planner.run(split) if split else planner.partition(planner.choose_mesh(2))
        plans.append(summarize(program))
        report_unless_drawn(plans[-1].fallbacks, program, options.strict)
        simulator = Simulator(program)
        return simulator.forward, simulator.backward

    expected = run_step(model, inputs, lambda function: function)
    got = run_step(model, inputs, lambda function: tracer(function, options, simulate))
    if not plans:
        raise SpmdError(NO_OPS)
    return Report(plans[0], compare(got, expected, tolerance))


def run_step(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    wrap: Callable[[Any], Callable[..., Any]],
    calls: int = 1,
    before_backward: Callable[[], None] = lambda: None,
) -> Results:
    """The forwards and one backward on copies, with every result by name."""
    if isinstance(getattr(model, "__self__", model), torch.nn.Module):
        model = copy.deepcopy(model)
    module = getattr(model, "__self__", model)
    state = module if isinstance(module, torch.nn.Module) else torch.nn.Module()
    inputs = stand_ins.copied(inputs, lambda x: x.detach().clone().requires_grad_(x.requires_grad))
    named = _named("input", inputs) | dict(state.named_parameters())
    leaves, call = {name: x for name, x in named.items() if x.requires_grad}, wrap(model)
    outputs: Results = {}
    with torch.random.fork_rng():
        for number in range(1, calls + 1):
            outputs |= _named("output" if calls == 1 else f"output of call {number}", call(*inputs))
    before_backward()
    results = outputs | _named("input", inputs) | dict(state.named_buffers())
    ends = [output for output in outputs.values() if output.requires_grad]
    if ends and leaves:
        generator = torch.Generator().manual_seed(0)
        tangents = [
            torch.randn(end.shape, dtype=torch.promote_types(end.dtype, torch.float64), generator=generator).to(end)
            for end in ends
        ]
        gradients = torch.autograd.grad(ends, list(leaves.values()), tangents, materialize_grads=True)
        results |= {f"{name}.grad": gradient for name, gradient in zip(leaves, gradients)}
    return {name: whole(value.detach()) for name, value in results.items()}


def _named(prefix: str, tree: Any) -> Results:
    try:
        leaves = [(pytree.keystr(path), leaf) for path, leaf in pytree.tree_flatten_with_path(tree)[0]]
    except ValueError:  # a container that does not name its parts, such as the outputs of diffusers
        leaves = [(f"[{number}]", leaf) for number, leaf in enumerate(pytree.tree_leaves(tree))]
    found = {prefix + name: leaf for name, leaf in leaves if isinstance(leaf, torch.Tensor)}
    for name, leaf in leaves:
        if not isinstance(leaf, torch.Tensor):  # a dataclass, or any other object
            found |= {f"{prefix}{name}.{number}": x for number, x in enumerate(tensors_in(leaf))}
    return found


def compare(got: Results, expected: Results, tolerance: float | None = None) -> dict[str, float]:
    """The relative error of each result. Raises AssertionError for the worst, if any is beyond the tolerance."""
    # A gradient that cancels to zero is all rounding, so it is judged against the largest one.
    floor = 1e-3 * max((_largest(value) for name, value in expected.items() if name.endswith(".grad")), default=0)
    errors, failures = {}, []
    for name, want in expected.items():
        if (have := got.get(name)) is None:
            raise AssertionError(f"{name} is missing.")
        if (have.shape, have.dtype) != (want.shape, want.dtype):
            raise AssertionError(f"{name} is {have.dtype} {tuple(have.shape)}, not {want.dtype} {tuple(want.shape)}.")
        same = (have == want) | (have.isnan() & want.isnan())
        wide = torch.promote_types(want.dtype, torch.float64)
        distance = (have.to(wide) - want.to(wide)).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf)
        scale = max(_largest(want), floor if name.endswith(".grad") else 0, 1e-3 * _is_state(name), 1e-30)
        errors[name] = distance.max().item() / scale if distance.numel() else 0.0
        exact = not (want.is_floating_point() or want.is_complex())
        limit = 0 if exact else TOLERANCES[want.dtype.to_real()] if tolerance is None else tolerance
        if errors[name] > limit:
            failures.append(
                (errors[name], f"{name} differs from one process by {errors[name]:.1e} (tolerance {limit:.0e})")
            )
    if failures:
        raise AssertionError(f"{max(failures)[1]}; {len(failures)} of {len(expected)} results differ.")
    return errors


def _is_state(name: str) -> bool:
    return not name.startswith(("output", "input")) and not name.endswith(".grad")


def _largest(x: torch.Tensor) -> float:
    magnitudes = x.to(torch.promote_types(x.dtype, torch.float64)).abs().nan_to_num(0, 0)
    return magnitudes.max().item() if x.numel() else 0.0
