"""`explain`: plans a model with no process group, no device and no real tensors."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from typing_extensions import Unpack

from spmd_compiler import ir
from spmd_compiler.cost.memory import global_bytes
from spmd_compiler.cost.optimizers import StepMemory, step_memory
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.errors import GraphBreak, NeedsValues, OverBudget, SpmdError
from spmd_compiler.executors.dry_run import CallRecorded, DryRunExecutor
from spmd_compiler.frontend.recording import recorded_as_one_graph
from spmd_compiler.ir.fallbacks import report_fallbacks
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.options.keywords import PlanOptions
from spmd_compiler.options.parse import Options, parse_optimizer, parse_options, wants_sharded
from spmd_compiler.plans import stand_ins, weight_layouts
from spmd_compiler.plans.report import Plan
from spmd_compiler.plans.segments import step_memory_of_runs, summarize_runs
from spmd_compiler.plans.summary import summarize, with_optimizer
from spmd_compiler.torch_private import subclasses

NO_OPS = "The model ran no tensor op, so there is nothing to plan."


def explain(
    model: Callable[..., Any],
    *inputs: Any,
    dtensors: bool = False,
    weights: str = "replicated",
    optimizer: str | None = None,
    **options: Unpack[PlanOptions],
) -> Plan:
    """Return the plan that the ranks would run for `model(*inputs)`, without starting any.

    Args:
        model: A module or a function. Its weights may be on the meta device, unless its control flow reads values.
        *inputs: Its arguments, which may be on the meta device too.
        dtensors: Plan for inputs and outputs that stay sharded, as DTensors do under `spmd_compiler.compile`.
        weights: "replicated", or "sharded" to plan as after `shard_weights`.
        optimizer: "adam" or "momentum", to count that optimizer's state and update in the peaks.
        **options: `mesh` (by default `(2,)`), `shard`, `strict`, `machine`, `memory_budget`, `gradient_dtype` and
            `halo_depth`, as for the backend. `PlanOptions` describes them.

    Returns:
        A `Plan`, with the layouts, the collectives, and the predicted memory and time. Printing it gives a table.

    Example:
        >>> model = torch.nn.Conv2d(3, 16, 3, padding=1, device="meta")
        >>> plan = spmd_compiler.explain(model, torch.empty(1, 3, 4096, 4096, device="meta"), mesh=(8,), shard=-1)
        >>> plan.mesh, plan.shard
        ((8,), (3,))
    """
    parsed = planning_options({"mesh": (2,), **options}, dtensors, weights)
    optimizer = parse_optimizer(optimizer)
    parsed.mesh_shape(2)  # refuses an absurd mesh before any tracing
    plan = plan_of(record(model, inputs, parsed), optimizer)
    if parsed.strict:
        report_fallbacks(plan.fallbacks, strict=True)
    return plan


def planning_options(given: Mapping[str, Any], dtensors: bool, weights: str = "replicated") -> Options:
    """Parse the options of a dry run."""
    options = parse_options(given)
    options = dataclasses.replace(options, sharded_io=dtensors, sharded_weights=wants_sharded(weights))
    # The tensors only stand in for those of a machine with GPUs, where the CPU's kernels would not run.
    is_for_gpus = options.machine is not None and options.machine.has_gpus
    return dataclasses.replace(options, kernels=False) if is_for_gpus else options


def plan_of(executor: DryRunExecutor, optimizer: str) -> Plan:
    """Summarize a recorded call. Its peaks count the optimizer."""
    if run := executor.only_graph:
        steps = (step_memory_of_graph(executor, run.program, run.planner.options, each) for each in (False, True))
        return with_optimizer(summarize(run.program), next(steps), next(steps), optimizer)
    plan, budget = summarize_runs(executor, optimizer), executor.options.memory_budget
    if budget and (peak := step_memory_of_runs(executor).peak) > budget:
        raise OverBudget(
            f"memory_budget is {format_size(budget)}, but a rank needs {format_size(peak)}, since what crosses a graph "
            "break or runs op by op is kept. Raise the budget, or use more ranks.",
            peak,
        )
    return plan


def step_memory_of_graph(
    executor: DryRunExecutor, program: ir.Program, options: Options, on_one_device: bool = False
) -> StepMemory:
    """Return the memory of a call that is one graph, with the model's weights that the graph does not read."""
    unread = sum(each.one_device for each in executor.weights.values()) - sum(map(global_bytes, program.weights))
    ranks = math.prod(program.mesh) if options.sharded_weights and not on_one_device else 1
    return step_memory(program, on_one_device).beside(max(unread, 0) // ranks)


def record(model: Callable[..., Any], inputs: Sequence[Any], options: Options) -> DryRunExecutor:
    """Record one call: as `torch.compile` runs it if it is one graph, and otherwise as `spmd_compiler.compile` does.

    The call runs on fake tensors. Only if the model reads tensor values does it run on real ones.
    """
    if options.mesh is None and options.shard:  # `--fit` has yet to choose the mesh
        options = dataclasses.replace(options, mesh=(2, *[1] * (len(options.shard) - 1)))
    tensors = stand_ins.Holdings(model, inputs).in_use()
    dtensors = [x for x in tensors.values() if isinstance(x, DTensor)]
    if dtensors:  # their placements fix the mesh's axes
        options = dataclasses.replace(options, only_counts_ranks=False)
    if not (subclasses.dynamo_is_off() or dtensors):
        with contextlib.suppress(GraphBreak):
            return _record_one_graph(model, inputs, options)
    lacking = next((name for name, x in tensors.items() if stand_ins.lacks_values(x)), None)
    for fakes in (True,) if lacking else (True, False):
        try:
            return _record_step(model, inputs, options, dtensors, fakes)
        except Exception as error:
            if not subclasses.lacks_values(error):
                raise
            frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if not dtensors:
        with contextlib.suppress(SpmdError, *subclasses.NEEDS_VALUES):  # as `fullgraph=True` would run it
            return _record_one_graph(model, inputs, options, captures_values=True)
    if lacking is None:
        remedy = "Pass real, plain tensors in place of the DTensors and meta tensors that it reads."
    elif tensors[lacking].is_meta:
        remedy = f"Pass real tensors: {lacking} is on the meta device."
    else:
        remedy = (
            f"Pass real, plain tensors: {lacking} is a DTensor. Its full_tensor() will do, with dtensors=True for an "
            'input, or weights="sharded" for a weight.'
        )
    raise NeedsValues(
        f"The model reads tensor values at {ir.users_line(frames)}, so its plan depends on them. {remedy}"
    )


def _record_one_graph(
    model: Callable[..., Any], inputs: Sequence[Any], options: Options, captures_values: bool = False
) -> DryRunExecutor:
    """Here the planner itself chooses the layouts that `sharded_io` and `sharded_weights` ask for."""
    executor = DryRunExecutor(options)
    with stand_ins.meta_as_fake(model, inputs) as given, contextlib.suppress(CallRecorded):
        weights = (
            x
            for each in stand_ins.Holdings(model, given).modules
            for x in (*each.parameters(False), *each.buffers(False))
        )
        executor.weights = executor.sizes_of(weights)
        recorded_as_one_graph(executor, model, captures_values)(*given)
    if not executor.runs:
        raise SpmdError(NO_OPS)
    return executor


def _record_step(
    model: Callable[..., Any], inputs: Sequence[Any], options: Options, dtensors: Sequence[DTensor], fakes: bool
) -> DryRunExecutor:
    """Run a forward and a backward, in any number of graphs, and then undo their effects."""
    executor = DryRunExecutor(dataclasses.replace(options, sharded_io=False, sharded_weights=False))
    with stand_ins.disposable(model, inputs, fakes) as (given, stand_in_for):
        weight_layouts.place_dtensors(executor, stand_in_for, dtensors)
        leaves = [x for x in stand_in_for.values() if x.requires_grad]
        executor.fake = next(iter(stand_in_for.values()), None) if fakes else None
        with executor.watching():
            results = weight_layouts.wrap(executor, model, options)(*given)
            outputs = [x for x in tensors_in(results) if x.requires_grad]
            gradients: Sequence[torch.Tensor | None] = ()
            if outputs and leaves:
                gradients = torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)
        reached = (x for x, gradient in zip(leaves, gradients) if gradient is not None)
        executor.trained = executor.sizes_of(x for x in reached if isinstance(x, torch.nn.Parameter))
        executor.at_end = executor.live.total
    if not executor.runs:
        raise SpmdError(NO_OPS)
    return executor
