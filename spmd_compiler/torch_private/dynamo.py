"""Dynamo's graphs, errors and guards."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import fx
from torch._dynamo import source as sources

from spmd_compiler import package
from spmd_compiler.errors import SpmdError


def is_model_state(placeholder: fx.Node, example: torch.Tensor) -> bool:
    """Whether Dynamo reached this input through a module or an optimizer."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None) or getattr(placeholder, "_dynamo_source", None)
    holders = (sources.NNModuleSource, sources.OptimizerSource, sources.GradSource)
    while source is not None and not isinstance(source, holders):
        source = getattr(source, "base", None)
    return source is not None or isinstance(example, torch.nn.Parameter | torch.nn.Buffer)


def input_name(placeholder: fx.Node) -> str:
    """As the user would write it, such as `stem.0.weight`."""
    source = getattr(placeholder, "_dynamo_source", None)
    path = placeholder.name if source is None else source.name() if callable(source.name) else source.name
    words = [word for word in re.findall(r"\w+", path) if word not in _PATH_NOISE]
    return ".".join(words[words[:1] in (["self"], ["fn"], ["function"], ["model"]) :]) or path


_PATH_NOISE = ("L", "G", "_modules", "_parameters", "_buffers", "__self__", "getattr")


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """What was passed to `torch.compile`, if anything was."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return model._orig_mod
    return getattr(model, "_torchdynamo_orig_callable", model)


def was_written(tensor: torch.Tensor) -> bool:
    return tensor._version > 0 if not tensor.is_inference() else False


def is_control_flow(error: BaseException) -> bool:
    """Whether torch raises this to itself: for Dynamo to trace again, or for a checkpoint to stop recomputing."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch.utils.checkpoint._StopRecomputationError)


def would_run_eagerly(error: BaseException) -> bool:
    """Whether Dynamo answers this error of a backend by running the graph eagerly, on this rank alone."""
    return isinstance(error, torch._dynamo.exc.exceptions_allowed_to_be_fallback)


@contextlib.contextmanager
def naming_graph_breaks() -> Iterator[None]:
    """The context for a call that must be one graph."""
    try:
        with unwrapping_backend_errors(), _one_graph_under_ddp():
            yield
    except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError) as error:
        root = Path(torch.__file__).parent
        frames = [
            each for each in getattr(error, "real_stack", None) or () if not Path(each.filename).is_relative_to(root)
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""
        if re.match(r"\s*(Observed exception|Data-dependent assertion failed)", str(error)):
            raised = re.search(r"raised exception (.*)", str(error))
            cause = re.sub(r"ConstantVariable\(\w+: (.*)\)\]", r"\1]", raised[1]) if raised else "an error"
            is_theirs = frames and not package.is_ours(frames[-1].filename)
            raise SpmdError(f"The model raises {cause}{place if is_theirs else ''}. Check its inputs.") from error
        raise SpmdError(
            f"The model has a graph break{place}: {str(error).strip().splitlines()[0]}. Tensors cannot stay sharded "
            "across one. Move that line out of the compiled code, or rewrite it with tensor ops."
        ) from error


def ignoring_prints() -> contextlib.AbstractContextManager[Any]:
    """Have Dynamo move `print` calls behind the graph, instead of breaking it."""
    return torch._dynamo.config.patch(reorderable_logging_functions={print})


def brief(error: BaseException) -> str:
    """One line for an error that Dynamo has wrapped in advice."""
    text = str(error).strip()
    inner = re.search(r"got \w+\((['\"])(.*?)\1\)", text, re.DOTALL)
    return (inner[2] if inner else f"{type(error).__name__}: {text}").splitlines()[0]


def _one_graph_under_ddp() -> contextlib.AbstractContextManager[Any]:
    """Dynamo would cut the graph at DDP's buckets, and tensors are whole at every cut."""
    under_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    return torch._dynamo.config.patch(optimize_ddp=False) if under_ddp else contextlib.nullcontext()


def traced_value(placeholder: fx.Node) -> Any:
    return placeholder.meta.get("example_value")


def is_part_of_broken_graph(module: fx.GraphModule) -> bool:
    """Whether Dynamo ended this graph at a break, or began it after one."""
    context = torch._guards.TracingContext.try_get()
    resumed = bool(context and context.traced_code) and "torch_dynamo_resume_in" in context.traced_code[0].co_name  # type: ignore[union-attr]
    return resumed or getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


@contextlib.contextmanager
def unwrapping_backend_errors() -> Iterator[None]:
    """Raise what a backend raised, without Dynamo's wrapper."""
    try:
        yield
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise error.inner_exception from error.inner_exception.__cause__


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    """Add a guard to the graph that Dynamo is compiling."""
    from torch._dynamo.guards import install_guard

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    install_guard(sources.GlobalStateSource().make_guard(add))
