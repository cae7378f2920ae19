"""Inductor's settings, lowerings and hooks for passes."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._ops import OpOverload as Op

from spmd_compiler.torch_private.combo_kernels import combining_small_kernels, small_kernel_settings
from spmd_compiler.torch_private.cpp_batches import batching_cpp_kernels
from spmd_compiler.torch_private.dynamo import TRUSTED_FUNCTIONS
from spmd_compiler.torch_private.even_pieces import joining_even_pieces
from spmd_compiler.torch_private.node_meta import remember_tags
from spmd_compiler.torch_private.output_aliases import owners_of_outputs, separate_outputs
from spmd_compiler.torch_private.patches import (
    freeing_large_buffers,
    selecting_unsigned_integers,
    skipping_affine_simplification,
)
from spmd_compiler.torch_private.repeated_work import sparing_repeated_work
from spmd_compiler.torch_private.schemas import Decompositions
from spmd_compiler.torch_private.symbolic_inductor import keeping_sizes_symbolic
from spmd_compiler.torch_private.wrapper_events import add_events


def inductor_options(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return Inductor's config patches for a mode and options, validated as `torch.compile` validates them."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def inductor_option_names() -> list[str]:
    return list(torch._inductor.config.get_config_copy())


def inductor_setting(name: str, patches: Mapping[str, Any]) -> Any:
    return patches.get(name, operator.attrgetter(name)(torch._inductor.config))


def force_stride_order() -> Op:
    """Return the op that makes Inductor store its operand in the order of the given strides."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order


def materialized(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Make Inductor store `x`, instead of computing it again in each loop that reads it."""
    return force_stride_order()(x, list(strides))


def prefers_channels_last(forward: Sequence[fx.Node], is_inference: bool) -> bool:
    """Return whether Inductor would run the 2-D convolutions among these nodes channels-last."""
    from torch._inductor.graph import GraphLowering

    module: Any = types.SimpleNamespace(graph=types.SimpleNamespace(nodes=forward))
    return GraphLowering.decide_layout_opt(module, is_inference=is_inference)


@functools.cache
def lower_as_collectives(ops: tuple[Op, ...]) -> None:
    """Lower `ops` as collectives: Inductor keeps them in order, and leaves their operands intact until the wait."""
    from torch._inductor import ir, lowering

    def lower(op: Op, x: Any, *args: Any) -> Any:
        x = ir.ExternKernel.require_contiguous(x)
        result = ir._CollectiveKernel.create_out_of_place(op, x, *args)
        return ir.TensorBox.create(result)  # type: ignore[arg-type]

    for op in ops:
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


@functools.cache
def lower_as_call(op: Op, target: Op) -> None:
    """Lower `op` to a call of `target`, on operands in the memory order that the graph records."""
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
    """A custom pass of Inductor that runs our function, and then the passes that the user had set."""

    def __init__(self, function: Callable[[fx.Graph], None], key: str, user_passes: Any) -> None:
        self.function, self.key = function, key
        self.user_passes = (
            list(user_passes) if isinstance(user_passes, list | tuple) else [user_passes] if user_passes else []
        )

    def __call__(self, graph: fx.Graph) -> None:
        for graph_pass in (self.function, *self.user_passes):
            graph_pass(graph)

    def uuid(self) -> Any:
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.user_passes]
        return None if None in keys else (self.key, *keys)

    def __reduce__(self) -> Any:
        # Inductor pickles and copies its config for logs and cache keys; only the key matters there.
        return type(self), (id, self.key, self.user_passes)

    def __deepcopy__(self, memo: Any) -> _GraphPass:
        return self


class _SchedulerPass(_GraphPass, getattr(custom_graph_pass, "CustomSchedulerPass", object)):  # type: ignore[misc]
    """A `_GraphPass` over the scheduler's nodes instead of an FX graph."""

    def __call__(self, nodes: Any) -> Any:
        for schedule_pass in (self.function, *self.user_passes):
            nodes = schedule_pass(nodes)
        return nodes


def _chain_calls(nodes: Any) -> Any:
    """Make each library call, collective and wait depend on the one before, so that the scheduler cannot swap them.

    Kernels that write into a concatenation depend on the last call too. See `keeping_order_of_calls` for the faults.
    """
    from torch._inductor import dependencies, ir

    call = None
    for node in nodes:
        is_call = isinstance(node.node, ir.ExternKernel) and type(node.node) is not ir.MultiOutput
        # In a flat bucket, chain only the zero fills. Other parts may fuse with an early sum, and pull all calls ahead.
        layouts = (each.node.get_output_spec() for each in node.get_outputs())
        is_filled = not node.read_writes.reads
        is_part = any(isinstance(each, ir.NonOwningLayout) and (len(each.size) > 1 or is_filled) for each in layouts)
        if call and (is_call or is_part) and node.node is not None:  # a group of nodes takes no dependency
            name = next(iter(call.get_buffer_names()))
            node.add_fake_dep(dependencies.WeakDep(name, mutating_buf=name, is_fake=True))
        call = node if is_call else call
    _update_ancestors(nodes)
    return nodes


def _update_ancestors(nodes: Any) -> None:
    """Recompute each node's ancestors. The scheduler's own method fails on grouped nodes, as of a `cat` on a GPU."""
    earlier: dict[str, Any] = {}
    for node in nodes:
        for dependency in node.unmet_dependencies:
            if (name := node.scheduler.name_to_buf[dependency.name].defining_op_name()) in earlier:
                node.ancestors.add(name)
                node.ancestors |= earlier[name].ancestors
        earlier.update(dict.fromkeys(node.get_operation_names(), node))


def _protect_parts(nodes: Any) -> Any:
    from torch._inductor import ir

    for buffer in (buffer for each in nodes for buffer in each.get_outputs()):
        if isinstance(buffer.node.get_output_spec(), ir.NonOwningLayout):
            buffer.users = [dataclasses.replace(user, can_inplace=False) for user in buffer.users]
    return nodes


def protecting_parts_of_concatenations(patches: Mapping[str, Any]) -> dict[str, Any]:
    """Return config patches that stop ops from running in place on a tensor that lives inside a concatenation.

    Inductor would forget that the result lives there, and give the concatenation's memory to another tensor.
    """
    name = "_pre_fusion_custom_pass"
    return {name: _SchedulerPass(_protect_parts, "protecting parts", inductor_setting(name, patches))}


def keeping_order_of_calls(patches: Mapping[str, Any]) -> dict[str, Any]:
    """Return config patches that make collectives, waits and library calls run in the graph's order.

    To free memory early, the scheduler would move a wait right behind its collective. It also counts the parts of a
    concatenation as free, so it would write the padding of every halo first, which allocates all the halos at once.
    """
    name = "_pre_fusion_custom_pass"
    return {name: _SchedulerPass(_chain_calls, "keeping the order of calls", inductor_setting(name, patches))}


def profiling_collectives(patches: Mapping[str, Any], number_of: Callable[[fx.Node], int | None]) -> dict[str, Any]:
    """Return config patches that put the events of `wrapper_events.py` around the collectives that have a number."""
    name, schedule_pass = "_pre_fusion_custom_pass", functools.partial(add_events, number_of)
    return {name: _SchedulerPass(schedule_pass, "profiling collectives", inductor_setting(name, patches))}


def capturing_whole_graphs(enabled: bool) -> dict[str, Any]:
    """Return config patches under which a CUDA graph holds a whole forward or backward, or nothing."""
    return {"triton.cudagraphs": enabled, "triton.cudagraph_trees": True, "graph_partition": False}


def plain_inductor(module: fx.GraphModule, examples: Sequence[Any], patches: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    # With donated buffers, `retain_graph=True` may be refused. A backward that is compiled late could add no guard.
    is_symbolic = any(isinstance(x, torch.SymInt) for x in examples)
    with (
        torch._functorch.config.patch(donated_buffer=False, force_non_lazy_backward_lowering=is_symbolic),
        keeping_sizes_symbolic() if is_symbolic else contextlib.nullcontext(),
    ):
        return compile_fx(module, examples, config_patches=dict(patches))  # type: ignore[return-value]


def _drop_unused_random_ops(backward: fx.GraphModule) -> None:
    """Erase unused random ops from the backward. The partitioner copies them there, and they advance the generator."""
    for node in reversed(backward.graph.nodes):
        if not node.users and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            backward.graph.erase_node(node)
    backward.recompile()


def inductor_with_passes(
    module: fx.GraphModule,
    examples: Sequence[Any],
    patches: Mapping[str, Any],
    decompositions: Decompositions,
    on_joint_graph: Callable[[fx.Graph], None],
    on_final_graph: Callable[[fx.Graph], None],
    cache_key: str,
    on_cpu: bool,
    defaults_for: Callable[[fx.Graph], Mapping[str, Any]],
) -> Callable[..., Any]:
    """Compile with Inductor. `decompositions` hold up to `on_joint_graph`, which must apply Inductor's own.

    `defaults_for` gives the options for a forward or a backward alone. `patches` override them.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table

    are_backwards = [False]  # of the parts that Inductor has been given

    def inner_compile(part: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        are_backwards.append(bool(kwargs.get("is_backward")))
        if kwargs.get("is_backward"):
            _drop_unused_random_ops(part)
        if "get_decomp_fn" in kwargs:
            kwargs["get_decomp_fn"] = select_decomp_table
        own = {name: patches.get(name, value) for name, value in defaults_for(part.graph).items()}
        with torch._inductor.config.patch(own):
            return compile_fx_inner(part, *args, **kwargs)

    # When Inductor drops a no-op such as `x * 1`, x inherits its tags, and a collective could then be recomputed.
    restorers: dict[fx.Graph, Callable[[], None]] = {}
    owners: list[int] = []

    def before_joint_passes(graph: fx.Graph) -> None:
        on_joint_graph(graph)
        restorers[graph] = remember_tags(graph)
        owners[:] = owners_of_outputs(graph)  # the root graph comes last

    def after_inductors_passes(graph: fx.Graph) -> None:
        on_final_graph(graph)
        if not are_backwards[-1]:
            separate_outputs(graph, owners)

    hooks: dict[str, Callable[[fx.Graph], None]] = {
        "joint_custom_pre_pass": before_joint_passes,
        "joint_custom_post_pass": lambda graph: restorers.pop(graph, lambda: None)(),
        "post_grad_custom_post_pass": after_inductors_passes,
    }
    ours: dict[str, Any] = {
        name: _GraphPass(f, cache_key, inductor_setting(name, patches)) for name, f in hooks.items()
    }
    if trusted := module.meta.get(TRUSTED_FUNCTIONS):
        ours[TRUSTED_FUNCTIONS] = {**inductor_setting(TRUSTED_FUNCTIONS, patches), **trusted}
    defaults = {} if on_cpu else small_kernel_settings()
    required = {name: value for name, value in _REQUIRED_SETTINGS.items() if name in inductor_option_names()}
    # A backward that is compiled lazily could fail on one rank, while the others wait for it in a collective.
    # One that overwrites what the forward has saved could not run twice.
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False),
        skipping_affine_simplification(on_cpu),
        keeping_sizes_symbolic() if trusted else contextlib.nullcontext(),
        freeing_large_buffers(on_cpu),
        selecting_unsigned_integers(),
        batching_cpp_kernels(),
        combining_small_kernels(),
        joining_even_pieces(),
        sparing_repeated_work(on_cpu),
    ):
        return compile_fx(  # type: ignore[return-value]
            module,
            examples,
            inner_compile=inner_compile,
            config_patches={**defaults, **patches, **ours, **required},
            decompositions=dict(decompositions),
        )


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
