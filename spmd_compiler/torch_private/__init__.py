"""Every use of torch's private API, so that following a torch release is a change to this file alone."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._decomp
import torch._dynamo
import torch._inductor.config
import torch.distributed as dist
import torch.distributed._functional_collectives
import torch.nn.attention
import torch.utils._device
import torch.utils._pytree as pytree
import torch.utils.checkpoint
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import source as sources
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import descriptors
from torch._functorch.partitioners import default_partition, must_recompute
from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from spmd_compiler import package
from spmd_compiler.errors import SpmdError

__all__ = ["Op", "default_partition", "pytree"]

aten = torch.ops.aten
Decompositions = Mapping[Op, Callable[..., Any]]
FUNCTIONAL = torch.ops._c10d_functional


# Ops and their schemas


def functional_overloads(ops: Iterable[Any]) -> list[Op]:
    """Expand packets to those overloads that the dispatcher has, and that write to no argument."""
    found = []
    for op in ops:
        if not isinstance(op, OpOverloadPacket):
            found.append(op)
            continue
        overloads = (getattr(op, name) for name in op.overloads())
        found += [
            each for each in overloads if not each._schema.is_mutable and torch._C._dispatch_has_kernel(each.name())
        ]
    return found


def as_overload(op: Any) -> Op | None:
    """The overload behind a `torch.ops` entry or a `torch.library.custom_op` function."""
    if isinstance(op, OpOverloadPacket) and len(op.overloads()) == 1:
        op = getattr(op, op.overloads()[0])
    op = getattr(op, "_opoverload", op)
    return op if isinstance(op, Op) else None


def is_mutable(op: object) -> bool:
    return isinstance(op, Op) and op._schema.is_mutable


def has_effects(node: fx.Node) -> bool:
    """Whether its place in a graph matters, beyond its operands. Control flow may hide anything."""
    return node.is_impure() or isinstance(node.target, torch._ops.HigherOrderOperator)


def is_composite(op: Op) -> bool:
    """Whether torch replaces the op by others before any graph records it."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def bind(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments by schema name, defaults included."""
    given = dict(zip(argument_names(op), args)) | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in op._schema.arguments}


def call(op: Op, arguments: Mapping[str, Any], stand_in: Callable[..., Any] | None = None) -> Any:
    """The inverse of `bind`. Graph patterns expect positional arguments, and no keyword that is at its default."""
    schema = op._schema.arguments
    keywords = {a.name: arguments[a.name] for a in schema if a.kwarg_only and arguments[a.name] is not a.default_value}
    return (stand_in or op)(*(arguments[a.name] for a in schema if not a.kwarg_only), **keywords)


# Decompositions


def stock_decomposition(op: Op) -> Callable[..., Any]:
    return torch._decomp.decomposition_table[op]


def inductor_decompositions() -> dict[Op, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())


@functools.cache
def stock_decompositions() -> dict[Op, Callable[..., Any]]:
    """Torch's device-neutral decompositions of the ops that Inductor would take apart anyway."""
    from torch._inductor.decomposition import decompositions, extra_random_decomps

    table: dict[Any, Callable[..., Any]] = torch._decomp.decomposition_table
    ops: list[Any] = [*decompositions, *extra_random_decomps]
    return {op: table[op] for op in ops if op in table}


@contextlib.contextmanager
def redefined(composites: Mapping[Op, Callable[..., Any] | None]) -> Iterator[None]:
    """While tracing, replace ops' definitions above autograd. None restores the op's C++ definition."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    saved = {op: dict(op.py_kernels) for op in composites}

    def install(op: Op, kernels: Mapping[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()

    for op, function in composites.items():
        others = {key: kernel for key, kernel in saved[op].items() if key not in keys}
        install(op, others | (dict.fromkeys(keys, function) if function else {}))
    try:
        yield
    finally:
        for op, kernels in saved.items():
            install(op, kernels)


# Fake tensors and tracing


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def fake_mode_of(graph: fx.Graph) -> FakeTensorMode:
    values = (value for node in graph.nodes for value in pytree.tree_leaves(node.meta.get("val")))
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None) or new_fake_mode()


def is_factory(function: object) -> bool:
    """Whether it makes a tensor on the default device, as `torch.zeros` does."""
    return function in torch.utils._device._device_constructors()


def default_device() -> torch.device | None:
    """That of the innermost `with torch.device(...)`. The public function would start the GPU."""
    return torch.utils._device.CURRENT_DEVICE


def any_fake(values: Sequence[Any]) -> bool:
    return FakeTensor in map(type, values)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step out of tracing, to compute a constant."""
    with _disable_current_modes(), unset_fake_temporarily(), torch._C._DisablePythonDispatcher():
        yield


def stock_result(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A fake of what torch's own definition of an op returns, while `redefined` is in force."""

    def fake(x: torch.Tensor) -> torch.Tensor:
        shape, strides = tuple(map(int, x.shape)), tuple(map(int, x.stride()))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    # A user's checkpoint must not count what these fakes save.
    with real_tensors(), FakeTensorMode(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        args, kwargs = pytree.tree_map_only(torch.Tensor, fake, (args, kwargs))
        return function(*args, **kwargs)


def stock_calls(function: Callable[..., Any], *args: Any) -> set[Op]:
    """The ops that torch's own definitions come down to."""
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.add(op)
            return op(*args, **kwargs or {})

    def recorded(*fakes: Any) -> None:
        with Recorder():
            function(*fakes)

    stock_result(recorded, *args)
    return called


def attention_settings() -> object:
    """What `sdpa_kernel` sets."""
    return [each.name for each in torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)]


def stock_composite(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the C++ definition of an op that `redefined` has replaced."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def trace(
    function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode, decompositions: Decompositions
) -> fx.GraphModule:
    with (
        mode,
        enable_python_dispatcher(),
        without_autocast(),
        torch.no_grad(),
        torch._guards.tracing(None),
        _allowing_constants(mode),
    ):
        return proxy_tensor.make_fx(function, dict(decompositions))(*inputs)


@contextlib.contextmanager
def _allowing_constants(mode: FakeTensorMode) -> Iterator[None]:
    previous, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs = previous


def graph_being_traced() -> fx.Graph:
    return proxy_tensor.get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def node_of(tensor: torch.Tensor) -> fx.Node:
    return proxy_tensor.get_proxy_slot(tensor, proxy_tensor.get_proxy_mode().tracer).proxy.node  # type: ignore[union-attr]


without_autocast = torch._C._DisableAutocast
untraced = proxy_tensor.disable_proxy_modes_tracing


def symbolic_expression(value: Any) -> Any:
    """The sympy expression of a SymInt, SymFloat or SymBool."""
    return value.node.expr


def specialize(value: torch.SymInt) -> int | None:
    """Guard on a size's current value. None if it depends on tensor data."""
    return int(value) if value.node.has_hint() else None


# Dynamo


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


def allow_specializing(examples: Sequence[Any]) -> None:
    """Let every input size have a program of its own, with no drop to eager and no complaint from `mark_dynamic`."""
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = sys.maxsize
    context = torch._guards.TracingContext.try_get()
    for example in examples:
        symbolic = context.tensor_to_context.get(example) if context and isinstance(example, torch.Tensor) else None
        for constraints in (getattr(symbolic, "constraint_sizes", None), getattr(symbolic, "constraint_strides", None)):
            if constraints:
                constraints[:] = [None] * len(constraints)


@contextlib.contextmanager
def unwrapping_backend_errors() -> Iterator[None]:
    """Raise what a backend raised, without Dynamo's wrapper."""
    try:
        yield
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise error.inner_exception from error.inner_exception.__cause__


# AOTAutograd's joint graph


def is_root_graph(graph: fx.Graph) -> bool:
    """Inductor also runs graph passes on the branches of control flow ops."""
    return "desc" in graph.output_node().meta


def input_index(placeholder: fx.Node) -> int | None:
    """The position of a joint graph's placeholder among the inputs of the Dynamo graph."""
    description = placeholder.meta.get("desc")
    description = getattr(description, "base_of", None) or getattr(description, "base", description)
    return description.idx if isinstance(description, descriptors.PlainAOTInput) else None


def is_tangent(placeholder: fx.Node) -> bool:
    return isinstance(placeholder.meta.get("desc"), descriptors.TangentAOTInput)


def differentiated_inputs(graph: fx.Graph) -> dict[int, fx.Node]:
    """For each position of the output that holds a gradient, the placeholder that it belongs to."""
    placeholders = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    descriptions = graph.output_node().meta.get("desc") or ()
    return {
        position: placeholders[description.grad_of]
        for position, description in enumerate(descriptions)
        if isinstance(description, descriptors.GradAOTOutput)
    }


def output_numbers(graph: fx.Graph) -> list[int | None]:
    """For each output, its position among the outputs of the Dynamo graph, if it is one."""
    descriptions = graph.output_node().meta["desc"]
    return [each.idx if isinstance(each, descriptors.PlainAOTOutput) else None for each in descriptions]


def retracing() -> contextlib.AbstractContextManager[Any]:
    return torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def around_backward(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    context: Callable[[Sequence[Any], int], contextlib.AbstractContextManager[None]],
) -> None:
    """Make every backward of the compiled graph that returned `outputs` run inside `context`.

    The context gets the incoming gradients, and the position among them of the first output's.
    """
    upstream = {x.grad_fn for x in inputs if isinstance(x, torch.Tensor)}
    pending = [x.grad_fn for x in (*outputs, *inputs) if isinstance(x, torch.Tensor)]
    while pending:
        node = pending.pop()
        if node is None or node in upstream:
            continue
        function = getattr(node, "_forward_cls", None)
        if not hasattr(function, "metadata"):  # a view that was replayed on the graph's true output
            pending += [source for source, _ in node.next_functions]
            continue
        function.backward = staticmethod(_inside(context, function))  # type: ignore[union-attr]
        return


def _inside(context: Callable[..., contextlib.AbstractContextManager[None]], function: Any) -> Callable[..., Any]:
    original, offset = function.backward, function.metadata.num_mutated_inp_runtime_indices

    def backward(ctx: Any, *grads: Any) -> Any:
        with context(grads[0] if getattr(function, "boxed_grads_call", False) else grads, offset):
            return original(ctx, *grads)

    return backward


def is_tagged_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def checkpoint_of(node: fx.Node) -> int | None:
    """The number of the user's activation checkpoint that drops this value, if any does."""
    return node.meta.get("ac_graph_id", 0) if must_recompute(node) else None


def phase_tag(backward: bool) -> dict[str, str]:
    return {"partitioner_tag": "is_backward" if backward else "is_forward"}


def with_joint_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    decompositions: Decompositions,
    receive: Callable[[fx.GraphModule], tuple[Callable[..., Any], Callable[..., Any]]],
) -> Callable[..., Any]:
    """Run AOTAutograd without Inductor. `receive` turns the joint graph into a forward and a backward function.

    The forward function takes the primals and gives the forward outputs. The backward one takes the tangents and
    gives the gradients. What passes between the two is their own business.
    """
    halves: list[Callable[..., Any]] = []
    saved = 0

    def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **_: Any) -> Any:
        nonlocal saved
        halves.extend(receive(copy_module(joint)))
        for node in joint.graph.nodes:
            node.meta.pop("recompute", None)
        forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs)
        saved = len(forward.graph.output_node().args[0]) - num_fwd_outputs  # type: ignore[arg-type]
        return forward, backward

    def boxed(function: Callable[[list[Any]], Any]) -> Any:
        function._boxed_call = True  # type: ignore[attr-defined]
        return function

    def inference(joint: fx.GraphModule, _: Any) -> Any:
        forward = receive(copy_module(joint))[0]
        return boxed(lambda primals: forward(*primals))

    with torch._functorch.config.patch(enable_autograd_cache=False, donated_buffer=False):
        return aot_autograd(
            fw_compiler=lambda *_: boxed(
                lambda primals: [*halves[0](*primals), *(torch.empty(0) for _ in range(saved))]
            ),
            bw_compiler=lambda *_: boxed(lambda arguments: halves[1](*arguments[saved:])),
            inference_compiler=inference,
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )(module, examples)


def copy_module(module: fx.GraphModule) -> fx.GraphModule:
    """A graph that can be changed freely. Fake values and constants are shared."""
    graph = fx.Graph()
    output = graph.output(graph.graph_copy(module.graph, {}))
    output.meta.update(module.graph.output_node().meta)
    return fx.GraphModule(module, graph)


# Inductor


def inductor_options(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's config patches for a mode and options, checked as `torch.compile` checks them."""
    wrapper = torch._TorchCompileInductorWrapper(mode, dict(options), None)
    return wrapper.config


def inductor_option_names() -> list[str]:
    return list(torch._inductor.config.get_config_copy())


def inductor_setting(name: str, patches: Mapping[str, Any]) -> Any:
    return patches.get(name, operator.attrgetter(name)(torch._inductor.config))


def force_stride_order() -> Op:
    """An op that has Inductor store its operand in the order of the strides that it is given."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order


def materialized(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Have Inductor store `x`, instead of computing it again in each loop that reads it."""
    return force_stride_order()(x, list(strides))


def prefers_channels_last(forward: Sequence[fx.Node], is_inference: bool) -> bool:
    """Whether Inductor would run the 2-D convolutions among these nodes channels-last."""
    from torch._inductor.graph import GraphLowering

    module: Any = types.SimpleNamespace(graph=types.SimpleNamespace(nodes=forward))
    return GraphLowering.decide_layout_opt(module, is_inference=is_inference)


@functools.cache
def lower_as_collectives(ops: tuple[Op, ...]) -> None:
    """Inductor then keeps these ops in order, and their operands untouched until the result is awaited."""
    from torch._inductor import ir, lowering

    def lower(op: Op, x: Any, *args: Any) -> Any:
        x = ir.ExternKernel.require_contiguous(x)
        result = ir._CollectiveKernel.create_out_of_place(op, x, *args)
        return ir.TensorBox.create(result)  # type: ignore[arg-type]

    for op in ops:
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


@functools.cache
def lower_as_call(op: Op, target: Op) -> None:
    """For `op`, Inductor then calls `target`, on operands in the memory order that the graph records."""
    from torch._inductor import lowering

    lowering.add_layout_constraint(op, lowering.constrain_to_fx_strides)
    lowering.register_lowering(op, type_promotion_kind=None)(
        lowering.fallback_handler(target, add_to_fallback_set=False)
    )


def compiled_library(source: str) -> ctypes.CDLL:
    from torch._inductor.codecache import CppCodeCache

    return CppCodeCache.load(source)


def inductor_cache_dir() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


class _GraphPass(CustomGraphPass):
    """Ours, then those that the user had set."""

    def __init__(self, function: Callable[[fx.Graph], None], key: str, theirs: Any) -> None:
        self.function, self.key = function, key
        self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []

    def __call__(self, graph: fx.Graph) -> None:
        for graph_pass in (self.function, *self.theirs):
            graph_pass(graph)

    def uuid(self) -> Any:
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.theirs]
        return None if None in keys else (self.key, *keys)

    def __reduce__(self) -> Any:
        # Inductor pickles and copies its config for logs and cache keys; only the key matters there.
        return type(self), (id, self.key, self.theirs)

    def __deepcopy__(self, memo: Any) -> _GraphPass:
        return self


class _SchedulerPass(_GraphPass, getattr(custom_graph_pass, "CustomSchedulerPass", object)):  # type: ignore[misc]
    """It changes the scheduler's nodes in place."""

    def __call__(self, nodes: Any) -> Any:
        for schedule_pass in (self.function, *self.theirs):
            nodes = schedule_pass(nodes)
        return nodes


def _chain_calls(nodes: Any) -> Any:
    from torch._inductor import dependencies, ir

    calls = [each for each in nodes if isinstance(each.node, ir.ExternKernel) and type(each.node) is not ir.MultiOutput]
    for earlier, later in itertools.pairwise(calls):
        first, second = (next(iter(each.get_buffer_names())) for each in (earlier, later))
        later.add_fake_dep(dependencies.WeakDep(first, mutating_buf=second, is_fake=True))
    if calls:
        calls[0].scheduler.compute_ancestors()
    return nodes


def keeping_order_of_calls(patches: Mapping[str, Any]) -> dict[str, Any]:
    """Patches under which collectives, waits and library calls run in the graph's order.

    To free memory early, the scheduler would move a wait right behind its collective.
    """
    name = "_pre_fusion_custom_pass"
    return {name: _SchedulerPass(_chain_calls, "keeping the order of calls", inductor_setting(name, patches))}


def capturing_whole_graphs(enabled: bool) -> dict[str, Any]:
    """Patches under which a CUDA graph holds a whole forward or backward, or nothing."""
    return {"triton.cudagraphs": enabled, "triton.cudagraph_trees": True, "graph_partition": False}


def plain_inductor(module: fx.GraphModule, examples: Sequence[Any], patches: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, examples, config_patches=dict(patches))  # type: ignore[return-value]


def inductor_with_passes(
    module: fx.GraphModule,
    examples: Sequence[Any],
    patches: Mapping[str, Any],
    decompositions: Decompositions,
    on_joint_graph: Callable[[fx.Graph], None],
    on_final_graph: Callable[[fx.Graph], None],
    cache_key: str,
) -> Callable[..., Any]:
    """Compile with Inductor. `decompositions` hold up to `on_joint_graph`, which must apply Inductor's own."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table

    def inner_compile(*args: Any, **kwargs: Any) -> Any:
        if "get_decomp_fn" in kwargs:
            kwargs["get_decomp_fn"] = select_decomp_table
        return compile_fx_inner(*args, **kwargs)

    hooks = {"joint_custom_pre_pass": on_joint_graph, "post_grad_custom_post_pass": on_final_graph}
    ours: dict[str, Any] = {
        name: _GraphPass(f, cache_key, inductor_setting(name, patches)) for name, f in hooks.items()
    }
    required = {name: value for name, value in _REQUIRED_SETTINGS.items() if name in inductor_option_names()}
    # A backward that is compiled lazily could fail on one rank, while the others wait for it in a collective.
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True), _taking_affine_indices_as_they_are():
        return compile_fx(  # type: ignore[return-value]
            module,
            examples,
            inner_compile=inner_compile,
            config_patches={**patches, **ours, **required},
            decompositions=dict(decompositions),
        )


def _taking_affine_indices_as_they_are() -> contextlib.AbstractContextManager[Any]:
    """To find a loop's strides, the C++ backend has sympy simplify each index. That can take most of its time."""
    from torch._inductor import sizevars

    if not (original := getattr(sizevars, name := "simplify_index_in_vec_range", None)):
        return contextlib.nullcontext()

    def simplify(index: Any, *args: Any) -> Any:
        is_affine = index.is_Add and all(term.is_Symbol or term == 1 for term in index.as_coefficients_dict())
        return index if is_affine else original(index, *args)

    return mock.patch.object(sizevars, name, simplify)


# Our passes must run, and those of Inductor that expect the same graph on every rank must not.
_REQUIRED_SETTINGS = {
    "use_joint_graph_passes": True,
    "use_post_grad_passes": True,
    "freezing": False,
    "reorder_for_compute_comm_overlap": False,
    "aten_distributed_optimizations.enable_overlap_scheduling": False,
    "aten_distributed_optimizations.spmd_check": False,
}


def conflicting_settings(patches: Mapping[str, Any]) -> list[str]:
    return [name for name, value in _REQUIRED_SETTINGS.items() if patches.get(name, value) != value]


# CUDA graphs

Agree = Callable[[str], "int | None"]
_question = threading.local()  # `agree`, until the running graph has asked it
_captures: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()  # each with its manager


@contextlib.contextmanager
def asking_before_captures(agree: Agree) -> Iterator[None]:
    """Call `agree` exactly once, before the graph in this context sends anything, with how it is about to run.

    If that answers None, the graph runs plainly, and a recording that it would have replayed is never used again.
    """
    _intercept_captures()
    _question.agree = agree
    try:
        yield
        announce_plain_run()
    finally:
        _question.agree = None


def _take_question() -> Agree | None:
    agree, _question.agree = getattr(_question, "agree", None), None
    return agree


def announce_plain_run() -> None:
    if agree := _take_question():
        agree("run")


@functools.cache
def _intercept_captures() -> None:
    """Outside `asking_before_captures`, Inductor's manager of CUDA graphs acts as it did."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager, ExecutionState

    record, replay = CUDAGraphTreeManager.record_function, CUDAGraphTreeManager.execute_node

    def record_if_agreed(manager: Any, inputs: Any, function: Any) -> Any:
        if not (agree := _take_question()):
            return record(manager, inputs, function)
        if (occasion := agree("record")) is None:
            return manager.run_eager(inputs, function)
        outputs = record(manager, inputs, function)
        _captures[manager.current_node] = manager, occasion
        return outputs

    def replay_if_agreed(manager: Any, node: Any, inputs: Any) -> Any:
        if not (agree := _take_question()) or agree(f"replay {_captures[node][1]}") is not None:
            return replay(manager, node, inputs)
        _retire(manager, node)
        if manager.path_state == ExecutionState.EXECUTION:
            manager.apply_checkpoint_execution_state_in_allocator()
        return manager.run_eager(inputs, node.wrapped_function.id)

    CUDAGraphTreeManager.record_function = record_if_agreed  # type: ignore[method-assign, assignment]
    CUDAGraphTreeManager.execute_node = replay_if_agreed  # type: ignore[method-assign, assignment]


def _retire(manager: Any, node: Any) -> None:
    """The manager no longer finds the recording, but still frees it when it shuts down."""
    siblings = manager.roots if node.parent is None else node.parent.children
    if siblings is not None and node in (recordings := siblings[node.wrapped_function.id]):
        recordings.remove(node)
        siblings[None].append(node)


def release_captures() -> None:
    """Destroy the CUDA graphs that may hold our collectives. The user's other graphs stay."""
    while _captures:
        node, (manager, _) = _captures.popitem()
        _retire(manager, node)
        if node.graph is not None:
            node.graph.reset()


# Process groups


def group_name(group: dist.ProcessGroup) -> str:
    return group.group_name


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def is_fake_world() -> bool:
    """Whether this process only pretends to have peers."""
    return dist.get_backend() == "fake"


def _backends(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def backend_names(group: dist.ProcessGroup) -> dict[str, str]:
    """By device type."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))  # type: ignore[misc]


def _is_nccl(backend: Any) -> bool:
    return dist.is_nccl_available() and isinstance(backend, dist.ProcessGroupNCCL)


def is_nccl(group: dist.ProcessGroup) -> bool:
    return any(map(_is_nccl, _backends(group)))


def nccl_may_have_started() -> bool:
    """Whether torch has made a communicator. It numbers its NCCL groups, so a gap tells of one that is gone."""
    live = {b.uid: b for group in dist.distributed_c10d._world.pg_map for b in _backends(group) if _is_nccl(b)}
    return sorted(live) != list(range(len(live))) or any(backend._is_initialized() for backend in live.values())


def new_nccl_group(name: str, store: dist.Store, members: Sequence[int], timeout: float) -> dist.ProcessGroup:
    """Unlike `new_group`, this involves no other ranks, and leaves the names of the user's later groups as they are."""
    rank, options = members.index(dist.get_rank()), dist.ProcessGroupNCCL.Options()
    options._timeout, options.global_ranks_in_group, options.group_name = timedelta(seconds=timeout), [*members], name  # type: ignore[assignment]
    group, kind = dist.ProcessGroup(store, rank, len(members)), dist.ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    group._register_backend(torch.device("cuda"), kind, dist.ProcessGroupNCCL(store, rank, len(members), options))
    group._set_group_name(name)  # type: ignore[arg-type]
    torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]
    return group


def end_group(group: dist.ProcessGroup) -> None:
    """For one that `new_nccl_group` made."""
    group.shutdown()
    torch._C._distributed_c10d._unregister_process_group(group.group_name)


def before_shutdown(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """From now on, `destroy_process_group` tells `callback` of each group that it is about to end."""
    shutdown = dist.ProcessGroup.shutdown

    def announced(group: dist.ProcessGroup) -> None:
        callback(group)
        shutdown(group)

    dist.ProcessGroup.shutdown = announced  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def timing_out(groups: Sequence[dist.ProcessGroup], seconds: float) -> Iterator[None]:
    """A collective keeps the time-out that its group had when it started."""
    backends = [b for group in groups for b in _backends(group) if _is_nccl(b) or isinstance(b, dist.ProcessGroupGloo)]
    saved = [backend.options._timeout for backend in backends]
    for backend in backends:
        _set_timeout(backend, timedelta(seconds=seconds))
    try:
        yield
    finally:
        for backend, timeout in zip(backends, saved):
            _set_timeout(backend, timeout)


def _set_timeout(backend: Any, timeout: timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)  # renamed after torch 2.11


def post_messages(
    group_name: str,
    sends: Iterable[tuple[torch.Tensor, int]],
    receives: Iterable[tuple[torch.Tensor, int]],
    result: torch.Tensor,
) -> None:
    """Start the messages as one kernel of the group's own communicator. `wait_tensor(result)` awaits them."""
    group: Any = torch._C._distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    if batches := group._get_backend(result.device).supports_coalescing:
        group._start_coalescing(result.device)
    works = [group.send([x], peer, 0) for x, peer in sends] + [group.recv([x], peer, 0) for x, peer in receives]
    for work in [group._end_coalescing(result.device)] if batches else works:
        torch._C._distributed_c10d._register_work(result, work)


def _gloo_of(group: dist.ProcessGroup) -> Any:
    return next((backend for backend in _backends(group) if isinstance(backend, dist.ProcessGroupGloo)), None)


def chosen_timeout() -> float | None:
    """The default process group's time-out in seconds, unless it is one that torch chose."""
    options = getattr(_backends(dist.distributed_c10d._get_default_group())[0], "options", None)
    timeout = getattr(options, "_timeout", None)
    return None if timeout in (None, dist.default_pg_timeout) else timeout.total_seconds()


_UNUSED_TAG = 0x5D3D


def has_hung_up(rank: int) -> bool:
    """Gloo refuses at once to receive from a closed connection. Otherwise the request is dropped, unanswered."""
    gloo = _gloo_of(dist.distributed_c10d._get_default_group())
    try:
        with real_tensors():
            _ = gloo and gloo.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def hang_up(groups: Sequence[dist.ProcessGroup]) -> None:
    """Make the collectives that other ranks wait in fail now. Gloo closes all connections when a receive times out."""
    for gloo in filter(None, map(_gloo_of, groups)):
        for peer in range(gloo.size()):
            with contextlib.suppress(RuntimeError):
                if peer != gloo.rank():
                    gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    if not (backends := [backend for group in groups for backend in _backends(group) if _is_nccl(backend)]):
        return
    release_captures()
    # One at a time, an abort could wait for a kernel of another communicator that is stuck too.
    with contextlib.suppress(RuntimeError):
        backends[0]._group_start()
        try:
            for backend in backends:
                backend.abort()
        finally:
            backends[0]._group_end()


def waited(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor, from what may be the pending result of a functional collective."""
    if not isinstance(tensor, torch.distributed._functional_collectives.AsyncCollectiveTensor):
        return tensor
    return tensor.clone() if tensor.requires_grad else tensor.wait()


# Modules


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def module_contents(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that another module must share to have the same parameters, buffers and children."""
    return {name: vars(module)[name] for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")}
