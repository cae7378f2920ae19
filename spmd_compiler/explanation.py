"""`explain`: plan a model with no process group, no device and no real tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from . import pipeline, torch_private
from .capture import Captured, Halves, compile_joint
from .errors import SpmdError
from .fallbacks import report_fallbacks
from .inputs import InputRoles
from .options import Options, parse_options
from .plan import Plan, summarize
from .torch_private import pytree


def explain(
    model: Callable[..., Any],
    *inputs: Any,
    mesh: DeviceMesh | Sequence[int] | int = (2,),
    shard: Sequence[int] | int | None = None,
    strict: bool = False,
) -> Plan:
    """The plan that the backend would run for `model(*inputs)`. The model and inputs may be on the meta device."""
    options = parse_options({"mesh": mesh, "shard": shard, "strict": strict})
    shape = options.mesh_shape(2)
    plan = summarize(pipeline.partition(*joint_graph(model, inputs, options), shape, options))
    if strict:
        report_fallbacks(plan.fallbacks, strict=True)
    return plan


def joint_graph(
    model: Callable[..., Any], inputs: Sequence[Any], options: Options
) -> tuple[fx.GraphModule, InputRoles]:
    def stop(joint: fx.GraphModule, roles: InputRoles) -> Halves:
        raise Captured(joint, roles)

    model, inputs = _as_fakes(model, inputs)
    try:
        compile_joint(model, options, stop)(*inputs)
    except Captured as captured:
        return captured.args[0], captured.args[1]
    raise SpmdError("The model ran no tensor op, so there is nothing to plan.")


def _as_fakes(model: Any, inputs: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Copies in which each tensor on the meta device is a fake one on the device of the others."""
    owner = getattr(model, "__self__", model)
    modules = owner.modules() if isinstance(owner, torch.nn.Module) else ()
    leaves = pytree.tree_leaves([inputs, [dict(vars(module)) for module in modules]])
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
    if not any(tensor.is_meta for tensor in tensors.values()):
        return model, inputs
    device = next((tensor.device for tensor in tensors.values() if not tensor.is_meta), torch.device("cpu"))
    with torch_private.new_fake_mode():
        memo = {key: _fake(tensor, device) if tensor.is_meta else tensor for key, tensor in tensors.items()}
    return copy.deepcopy((model, inputs), memo)


def _fake(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake.requires_grad_(tensor.requires_grad)
