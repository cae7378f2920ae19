"""`explain`: plan a model with no process group, no device and no real tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd_compiler import ir
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.errors import GraphBreak, NeedsValues, SpmdError
from spmd_compiler.executors.dry_run import RecordingTeam
from spmd_compiler.frontend.capture import compile_joint
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.options.parse import OPTIMIZER_STATES, Options, parse_optimizer, parse_options, wants_sharded
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.joint_graphs import Captured, Halves
from spmd_compiler.plans import stand_ins, weight_layouts
from spmd_compiler.plans.plan import Plan
from spmd_compiler.plans.segments import summarize_runs
from spmd_compiler.plans.summary import summarize, with_optimizer
from spmd_compiler.torch_private import subclasses

NO_OPS = "The model ran no tensor op, so there is nothing to plan."


def explain(
    model: Callable[..., Any],
    *inputs: Any,
    mesh: DeviceMesh | Sequence[int] | int = (2,),
    shard: Sequence[int] | int | None = None,
    strict: bool = False,
    machine: str | Mapping[str, Any] | None = None,
    memory_budget: int | str | None = None,
    dtensors: bool = False,
    weights: str = "replicated",
    optimizer: str | None = None,
    gradient_dtype: torch.dtype | str | None = None,
) -> Plan:
    """The plan that the backend would run for `model(*inputs)`. The model and inputs may be on the meta device,
    unless its control flow reads their values.

    With `dtensors`, inputs and outputs stay sharded, as under `spmd_compiler.compile`. `weights="sharded"` plans as
    after `shard_weights`. With an `optimizer`, "adam" or "momentum", the peaks include its state.
    """
    given = {"mesh": mesh, "shard": shard, "strict": strict, "machine": machine, "memory_budget": memory_budget}
    options = planning_options({**given, "gradient_dtype": gradient_dtype}, dtensors, weights)
    states = OPTIMIZER_STATES[parse_optimizer(optimizer)]
    options.mesh_shape(2)  # refuses an absurd mesh before any tracing
    planned = trace(model, inputs, options)
    if isinstance(planned, RecordingTeam):
        plan = summarize_runs(planned)
    else:
        plan = summarize(planned.partition(planned.choose_mesh(2)))
    if strict:
        report_fallbacks(plan.fallbacks, strict=True)
    return with_optimizer(plan, states)


def planning_options(given: Mapping[str, Any], dtensors: bool, weights: str = "replicated") -> Options:
    options = parse_options(given)
    # The tensors only stand in for those of a machine with GPUs, where the CPU's kernels would not run.
    is_for_gpus = options.machine is not None and options.machine.has_gpus
    options = dataclasses.replace(options, sharded_edges=dtensors, sharded_weights=wants_sharded(weights))
    return dataclasses.replace(options, kernels=not is_for_gpus)


def trace(model: Callable[..., Any], inputs: Sequence[Any], options: Options) -> pipeline.Planner | RecordingTeam:
    """A planner if the model is one graph, and otherwise what its ranks would run."""
    if not (subclasses.dynamo_is_off() or stand_ins.dtensors_of(model, inputs)):
        with contextlib.suppress(GraphBreak):
            return pipeline.Planner(*joint_graph(model, inputs, options), options)
    try:
        return record(model, inputs, options)
    except NeedsValues:
        with contextlib.suppress(SpmdError, *subclasses.NEEDS_VALUES):  # as `fullgraph=True` would run it
            return pipeline.Planner(*joint_graph(model, inputs, options, captures_values=True), options)
        raise


def joint_graph(
    model: Callable[..., Any], inputs: Sequence[Any], options: Options, captures_values: bool = False
) -> tuple[fx.GraphModule, InputRoles]:
    def stop(joint: fx.GraphModule, roles: InputRoles) -> Halves:
        raise Captured(joint, roles)

    try:
        with stand_ins.meta_as_fake(model, inputs) as faked:
            compile_joint(model, options, stop, captures_values)(*faked)
    except Captured as captured:
        return captured.args[0], captured.args[1]
    raise SpmdError(NO_OPS)


def record(model: Callable[..., Any], inputs: Sequence[Any], options: Options) -> RecordingTeam:
    """One forward and backward of a model that is not one graph. It runs on real tensors only if it reads values."""
    try:
        return _record(model, inputs, options, fakes=True)
    except Exception as error:
        if not subclasses.lacks_values(error):
            raise
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        if stand_ins.has_meta(model, inputs) or stand_ins.dtensors_of(model, inputs):
            raise NeedsValues(
                f"The model reads tensor values at {ir.users_line(frames)}, so its plan depends on them. Pass real "
                "inputs and a model with real weights, all of them plain tensors."
            ) from error
    return _record(model, inputs, options, fakes=False)


def _record(model: Callable[..., Any], inputs: Sequence[Any], options: Options, fakes: bool) -> RecordingTeam:
    if options.mesh is None and options.shard:  # the search for the fewest ranks is still to give one
        options = dataclasses.replace(options, mesh=(2, *[1] * (len(options.shard) - 1)))
    if dtensors := stand_ins.dtensors_of(model, inputs):  # their placements fix the mesh's axes
        options = dataclasses.replace(options, only_counts_ranks=False)
    team = RecordingTeam(dataclasses.replace(options, sharded_edges=False, sharded_weights=False))
    with stand_ins.disposable(model, inputs, fakes) as (given, twins):
        weight_layouts.place_dtensors(team, twins, dtensors)
        outputs = [x for x in tensors_in(weight_layouts.wrap(team, model, options)(*given)) if x.requires_grad]
        leaves = [x for x in twins.values() if x.requires_grad]
        team.end_forward()
        if outputs and leaves:
            torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)
    if not team.runs:
        raise SpmdError(NO_OPS)
    return team
