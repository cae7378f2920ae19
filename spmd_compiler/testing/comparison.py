"""Compare simulated ranks with one eager process."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler.errors import SpmdError
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.capture import Halves, compile_joint
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.search import Split
from spmd_compiler.plans.plan import Plan
from spmd_compiler.plans.summary import summarize
from spmd_compiler.testing.simulator import Simulator
from spmd_compiler.torch_private import pytree

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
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
) -> Report:
    """Run `model(*inputs)` forward and backward on simulated ranks, and raise AssertionError unless outputs,
    gradients and buffers equal those of one eager process. Neither the model nor the inputs are changed.

    Random ops draw eager mode's numbers here, as under Inductor's `fallback_random`, so that they can be compared.
    """
    options = parse_options({"mesh": mesh, "shard": shard, "strict": strict, "fallback_random": True})
    return simulate_and_compare(model, inputs, options, tolerance)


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
        # Here random ops run whole. In a real run most of them do not, so they are not worth a warning.
        drawn = pipeline.random_nodes(program)
        report_fallbacks([each for each in plans[-1].fallbacks if each.node not in drawn], options.strict)
        simulator = Simulator(program)
        return simulator.forward, simulator.backward

    expected = run_step(model, inputs, lambda function: function)
    got = run_step(model, inputs, lambda function: tracer(function, options, simulate))
    if not plans:
        raise SpmdError("The model ran no tensor op, so there is nothing to check.")
    return Report(plans[0], compare(got, expected, tolerance))


def run_step(model: Callable[..., Any], inputs: Sequence[Any], wrap: Callable[[Any], Callable[..., Any]]) -> Results:
    """One forward and backward on copies, with every result by name."""
    if isinstance(getattr(model, "__self__", model), torch.nn.Module):
        model = copy.deepcopy(model)
    inputs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), inputs)
    module = getattr(model, "__self__", model)
    state = module if isinstance(module, torch.nn.Module) else torch.nn.Module()
    with torch.random.fork_rng():
        outputs = _named("output", wrap(model)(*inputs))
    results = outputs | _named("input", inputs) | dict(state.named_buffers())
    leaves = {
        name: x for name, x in (_named("input", inputs) | dict(state.named_parameters())).items() if x.requires_grad
    }
    ends = [output for output in outputs.values() if output.requires_grad]
    if ends and leaves:
        generator = torch.Generator().manual_seed(0)
        tangents = [
            torch.randn(end.shape, dtype=torch.promote_types(end.dtype, torch.float64), generator=generator).to(end)
            for end in ends
        ]
        gradients = torch.autograd.grad(ends, list(leaves.values()), tangents, materialize_grads=True)
        results |= {f"{name}.grad": gradient for name, gradient in zip(leaves, gradients)}
    return {name: value.detach() for name, value in results.items()}


def _named(prefix: str, tree: Any) -> Results:
    try:
        leaves = [(pytree.keystr(path), leaf) for path, leaf in pytree.tree_flatten_with_path(tree)[0]]
    except ValueError:  # a container that does not name its parts, such as the outputs of diffusers
        leaves = [(f"[{number}]", leaf) for number, leaf in enumerate(pytree.tree_leaves(tree))]
    return {prefix + name: leaf for name, leaf in leaves if isinstance(leaf, torch.Tensor)}


def compare(got: Results, expected: Results, tolerance: float | None = None) -> dict[str, float]:
    """The relative error of each result. Raises AssertionError for the worst, if any is beyond the tolerance."""
    # A gradient that cancels to zero is all rounding, so it is judged against the largest one.
    floor = 1e-3 * max((_largest(value) for name, value in expected.items() if name.endswith(".grad")), default=0)
    errors, failures = {}, []
    for name, want in expected.items():
        have = got[name]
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
