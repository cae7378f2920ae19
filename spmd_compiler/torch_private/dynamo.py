"""Dynamo's graphs, errors and guards."""

import contextlib
import itertools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import fx
from torch._dynamo import source as sources

from spmd_compiler import package
from spmd_compiler.errors import GraphBreak, SpmdError
from spmd_compiler.torch_private import subclasses
from spmd_compiler.torch_private.dtensor import root_of

TRUSTED_FUNCTIONS = "unsafe_marked_cacheable_functions"  # a setting of Inductor
_PATH_NOISE = ("L", "G", "_modules", "_parameters", "_buffers", "__self__", "getattr")


def _sources(placeholder: fx.Node) -> Iterator[Any]:
    """Yield the chain of sources by which Dynamo reached this input, from the last access to the first."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None) or getattr(placeholder, "_dynamo_source", None)
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def is_model_state(placeholder: fx.Node, example: torch.Tensor) -> bool:
    """Return whether this input is a parameter or a buffer, or was reached through a module or an optimizer."""
    holders = (sources.NNModuleSource, sources.OptimizerSource, sources.GradSource)
    is_held = any(isinstance(source, holders) for source in _sources(placeholder))
    return is_held or isinstance(example, torch.nn.Parameter | torch.nn.Buffer)


def is_optimizer_state(placeholder: fx.Node) -> bool:
    return any(isinstance(source, sources.OptimizerSource | sources.GradSource) for source in _sources(placeholder))


def is_captured(placeholder: fx.Node) -> bool:
    """Return whether this input is a global variable, or one that a function closes over."""
    return any(
        isinstance(source, sources.GlobalSource) or getattr(source, "is_derefed_cell_contents", False)
        for source in _sources(placeholder)
    )


def path_of(source: Any) -> str:
    """Return the expression by which Dynamo reached a value."""
    return source.name() if callable(source.name) else source.name  # a method in older releases


def input_name(placeholder: fx.Node) -> str:
    """Name an input as the user would write it, such as `stem.0.weight`."""
    source = getattr(placeholder, "_dynamo_source", None)
    path = placeholder.name if source is None else path_of(source)
    words = [word for word in re.findall(r"\w+", path) if word not in _PATH_NOISE]
    if words and words[0] in ("self", "fn", "function", "model"):
        del words[0]
    return ".".join(words) or path


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """Return the model or function that was passed to `torch.compile`, or `model` itself if it is not compiled."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return uncompiled(model._orig_mod)
    return getattr(model, "_torchdynamo_orig_callable", model)


def forget_modules(names: Iterable[str]) -> None:
    """Let these modules be imported anew. Dynamo caches them, and leaves aliases in the globals of what it traced."""
    torch._dynamo.symbolic_convert._import_module.cache_clear()
    aliases = {f"__import_{name.replace('.', '_dot_')}" for name in names}
    for scope in [vars(each) for each in list(sys.modules.values()) if type(each) is types.ModuleType]:
        for alias in aliases & scope.keys():
            del scope[alias]


def was_written(tensor: torch.Tensor) -> bool:
    """Return whether the code that Dynamo has traced writes this fake tensor."""
    return not tensor.is_inference() and tensor._version > getattr(root_of(tensor), "spmd_first_version", 0)


def hides_its_history(x: object) -> bool:
    """Return whether autograd refuses to name the `grad_fn` of `x`, a view from `no_grad` whose base was written."""
    try:
        getattr(x, "grad_fn", None)
    except RuntimeError:
        return True
    return False


def break_graph(cause: str) -> None:
    """Make Dynamo end its graph, and leave to eager mode what it is tracing."""
    hints = ["Leave out fullgraph=True. Under spmd_compiler.compile, tensors stay sharded across the graph break."]
    torch._dynamo.exc.unimplemented(gb_type=cause, context="", explanation="Eager mode must run this.", hints=hints)


def is_control_flow(error: BaseException) -> bool:
    """Return whether torch raises this error to itself: for Dynamo to trace again, or for a checkpoint to stop."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch.utils.checkpoint._StopRecomputationError)


def would_run_eagerly(error: BaseException) -> bool:
    """Return whether Dynamo answers this error of a backend by running the graph eagerly, on this rank alone."""
    return isinstance(error, torch._dynamo.exc.exceptions_allowed_to_be_fallback)


@contextlib.contextmanager
def allowing_graph_breaks() -> Iterator[None]:
    """Raise what a backend raises without Dynamo's wrapper, and stop Dynamo from cutting the graph at DDP's buckets."""
    under_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    try:
        with torch._dynamo.config.patch(optimize_ddp=False) if under_ddp else contextlib.nullcontext():
            yield
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise error.inner_exception from error.inner_exception.__cause__


@contextlib.contextmanager
def naming_graph_breaks() -> Iterator[None]:
    """Turn Dynamo's errors under `fullgraph=True` into ours, which name the user's line."""
    try:
        with allowing_graph_breaks():
            yield
    except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError) as error:
        root = Path(torch.__file__).parent
        stack = getattr(error, "real_stack", None) or ()
        frames = [each for each in stack if not Path(each.filename).is_relative_to(root)]
        place = f" at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""
        if re.match(r"\s*(Observed exception|Data-dependent assertion failed)", str(error)):
            raised = re.search(r"raised exception (.*)", str(error))
            cause = re.sub(r"ConstantVariable\(\w+: (.*)\)\]", r"\1]", raised[1]) if raised else "an error"
            is_users_line = frames and not package.is_ours(frames[-1].filename)
            raise SpmdError(f"The model raises {cause}{place if is_users_line else ''}. Check its inputs.") from error
        raise GraphBreak(
            f"The model has a graph break{place}: {str(error).strip().splitlines()[0]}. Leave out fullgraph=True, move "
            "that line out of the compiled code, or rewrite it with tensor ops."
        ) from error


def brief(error: BaseException) -> str:
    """Summarize in one line an error that Dynamo has wrapped in advice."""
    text = str(error).strip()
    inner = re.search(r"got \w+\((['\"])(.*?)\1\)", text, re.DOTALL)
    return (inner[2] if inner else f"{type(error).__name__}: {text}").splitlines()[0]


def graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """List a graph and all that are nested in it, such as the body of a checkpoint."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def nodes_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for each in graphs_in(module) for node in each.graph.nodes)


def copy_dynamo_graph(module: fx.GraphModule) -> fx.GraphModule:
    """Copy a Dynamo graph with its inputs' sources. They tell AOTAutograd which inputs are weights, for CUDA graphs."""
    graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    graph.output(graph.graph_copy(module.graph, copies))
    for old in module.graph.find_nodes(op="placeholder"):
        copies[old]._dynamo_source = getattr(old, "_dynamo_source", None)
        copies[old].meta.pop("grapharg", None)  # it holds the real tensor
    copy = fx.GraphModule(module, graph)
    copy.meta.update(module.meta)
    copy._param_name_to_source = getattr(module, "_param_name_to_source", {})  # type: ignore[assignment]
    return copy


def calling(function: Callable[..., Any], module: fx.GraphModule, count: int) -> fx.GraphModule:
    """Make a graph that only calls `function`. It has the outputs of a Dynamo graph, and its inputs and more: `count`.

    AOTAutograd's cache is told to trust it, so the caller's key must cover what the function does.
    """
    graph, old = fx.Graph(), module.graph.find_nodes(op="placeholder")
    inputs = [graph.placeholder(f"input_{at}") for at in range(count)]
    for new, like in itertools.zip_longest(inputs, old):
        new._dynamo_source = getattr(like, "_dynamo_source", None)
        new.meta.update({"tensor_dict": like.meta["tensor_dict"]} if like and "tensor_dict" in like.meta else {})
    call, outputs = graph.call_function(function, tuple(inputs)), range(len(module.graph.output_node().args[0]))  # type: ignore[arg-type]
    graph.output(tuple(graph.call_function(operator.getitem, (call, at)) for at in outputs))
    result = fx.GraphModule(torch.nn.Module(), graph)
    result._param_name_to_source = {}  # type: ignore[assignment]
    if "dynamo_compile_id" in module.meta:  # only then does AOTAutograd look for the weights, which CUDA graphs need
        result.meta["dynamo_compile_id"] = module.meta["dynamo_compile_id"]
    result.meta[TRUSTED_FUNCTIONS] = {f"{function.__module__}.{function.__name__}": ""}
    return result


def has_inlined_hooks(module: fx.GraphModule) -> bool:
    """Return whether Dynamo has left saved-tensor hooks on a graph, for AOTAutograd to inline."""
    return hasattr(module, "saved_tensors_hooks_pack_0")


def graph_break_of(module: fx.GraphModule) -> tuple[list[tuple[str, int | None]], str]:
    """Return the user's frames and the reason, if a graph break ended this graph. Otherwise both are empty."""
    return _frames_and_cause(getattr(module, "compile_subgraph_reason", None))


@contextlib.contextmanager
def recording_graph_breaks(found: list[tuple[list[tuple[str, int | None]], str]]) -> Iterator[None]:
    """Add the graph breaks in this context to `found`, even those with no op before them, which no backend sees."""
    reasons = torch._dynamo.utils.graph_break_reasons
    known = len(reasons)
    yield
    found += map(_frames_and_cause, reasons[known:])


def _frames_and_cause(reason: Any) -> tuple[list[tuple[str, int | None]], str]:
    if not (reason and reason.graph_break):
        return [], ""
    return [(frame.filename, frame.lineno) for frame in reason.user_stack], reason.reason.strip().splitlines()[0]


def traced_function_name() -> str:
    """Return the name of the function that Dynamo is compiling, or ""."""
    context = torch._guards.TracingContext.try_get()
    return context.traced_code[0].co_name if context and context.traced_code else ""


def stop_tracing_frame() -> None:
    """Make Dynamo run the frame that it is compiling eagerly from now on. It still traces what that frame calls."""
    torch._dynamo.eval_frame.skip_code(torch._guards.TracingContext.get().traced_code[0])


def traced_value(placeholder: fx.Node) -> Any:
    return placeholder.meta.get("example_value")


def set_traced_value(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def is_known_contiguous(node: fx.Node) -> bool:
    """Return whether the node's tensor is contiguous, without a guard on sizes that depend on data."""
    return torch._prims_common.is_contiguous_or_false(traced_value(node))


@contextlib.contextmanager
def fresh_fake_inputs(module: fx.GraphModule, examples: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield inputs on which to run a Dynamo graph again, with no autograd history. Symbolic sizes stay so."""
    values = list(map(traced_value, module.graph.find_nodes(op="placeholder")))
    mode = next(x.fake_mode for x in values if hasattr(x, "fake_mode"))

    def fresh(x: Any, example: Any) -> Any:
        if not (isinstance(x, torch.Tensor) and x.requires_grad):
            return x
        return x.detach().requires_grad_(example.requires_grad)

    with (
        subclasses.tracing_context_of(values),
        mode,
        subclasses.python_dispatcher(),
        mode.shape_env.ignore_fresh_unbacked_symbols(),
    ):
        yield list(map(fresh, values, examples))


def is_part_of_broken_graph(module: fx.GraphModule) -> bool:
    """Return whether Dynamo ended this graph at a break, or began it after one."""
    return "torch_dynamo_resume_in" in traced_function_name() or bool(graph_break_of(module)[1])


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    """Add a guard to the graph that Dynamo is compiling."""
    from torch._dynamo.guards import install_guard

    if not torch._guards.TracingContext.try_get():
        return

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    install_guard(sources.GlobalStateSource().make_guard(add))


def recompile_unless_input(placeholder: fx.Node, holds: Callable[[Any], bool], description: str) -> None:
    """Add a guard on the value of one input to the graph that Dynamo is compiling."""
    from torch._dynamo.guards import install_guard

    def add(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [description], None)

    install_guard(next(_sources(placeholder)).make_guard(add))
