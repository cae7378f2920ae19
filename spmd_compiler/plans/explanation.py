"""`explain`: plan a model with no process group, no device and no real tensors."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler import torch_private
from spmd_compiler.errors import SpmdError
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.capture import Captured, Halves, compile_joint, modules_used_by
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.plans.plan import Plan
from spmd_compiler.plans.summary import summarize
from spmd_compiler.torch_private import pytree


def explain(
    model: Callable[..., Any],
    *inputs: Any,
    mesh: DeviceMesh | Sequence[int] | int = (2,),
    shard: Sequence[int] | int | None = None,
    strict: bool = False,
    machine: str | Mapping[str, Any] | None = None,
    memory_budget: int | str | None = None,
    dtensors: bool = False,
) -> Plan:
    """The plan that the backend would run for `model(*inputs)`. The model and inputs may be on the meta device.

    With `dtensors`, inputs and outputs stay sharded, as under `spmd_compiler.compile`.
    """
    given = {"mesh": mesh, "shard": shard, "strict": strict, "machine": machine, "memory_budget": memory_budget}
    options = planning_options(given, dtensors)
    options.mesh_shape(2)  # refuses an absurd mesh before any tracing
    planner = pipeline.Planner(*joint_graph(model, inputs, options), options)
    plan = summarize(planner.partition(planner.choose_mesh(2)))
    if strict:
        report_fallbacks(plan.fallbacks, strict=True)
    return plan


def planning_options(given: Mapping[str, Any], dtensors: bool) -> Options:
    options = parse_options(given)
    # The tensors only stand in for those of a machine with GPUs, where the CPU's kernels would not run.
    is_for_gpus = options.machine is not None and options.machine.has_gpus
    return dataclasses.replace(options, sharded_edges=dtensors, kernels=not is_for_gpus)


def joint_graph(
    model: Callable[..., Any], inputs: Sequence[Any], options: Options
) -> tuple[fx.GraphModule, InputRoles]:
    def stop(joint: fx.GraphModule, roles: InputRoles) -> Halves:
        raise Captured(joint, roles)

    try:
        with _meta_as_fake(model, inputs) as faked:
            compile_joint(model, options, stop)(*faked)
    except Captured as captured:
        return captured.args[0], captured.args[1]
    raise SpmdError("The model ran no tensor op, so there is nothing to plan.")


@contextlib.contextmanager
def _meta_as_fake(model: Any, inputs: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """For a while, each tensor on the meta device is a fake one on the device of the others. Yields the inputs."""
    leaves = pytree.tree_leaves(inputs)
    roots = [each for each in (model, *leaves) if isinstance(each, torch.nn.Module)] + modules_used_by(model)
    modules = [module for root in roots for module in root.modules()]
    functions = [model, *{type(module).forward for module in modules}]
    tables = [*map(vars, modules), *(getattr(function, "__globals__", {}) for function in functions)]
    slots = [(table, name, value) for table in tables for name, value in table.items() if _tensors_in(value)]
    tensors = {id(x): x for value in (leaves, *(value for _, _, value in slots)) for x in _tensors_in(value)}
    device = next((x.device for x in tensors.values() if not x.is_meta), torch.device("cpu"))
    with torch_private.new_fake_mode():
        fakes = {key: _fake(x, device) for key, x in tensors.items() if x.is_meta}

    def faked(value: Any) -> Any:
        has_meta = any(id(leaf) in fakes for leaf in pytree.tree_leaves(value))
        return pytree.tree_map(lambda leaf: fakes.get(id(leaf), leaf), value) if has_meta else value

    try:
        for table, name, value in slots:
            table[name] = faked(value)
        yield faked(inputs)
    finally:
        for table, name, value in slots:
            table[name] = value


def _tensors_in(value: Any) -> list[torch.Tensor]:
    is_searched = isinstance(value, torch.Tensor | list | tuple | dict)
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)] if is_searched else []


def _fake(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake.requires_grad_(tensor.requires_grad)
