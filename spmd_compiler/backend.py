"""The `torch.compile` backend: plan the joint graph, and hand this rank's program to Inductor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from . import compile_cache, pipeline, process_groups, torch_private
from .fallbacks import Fallback, find_fallbacks, report_fallbacks
from .inputs import InputRoles, check_shard, classify_inputs, specialize_sizes
from .options import Options, parse_options
from .passes.localize import localize
from .passes.lower_collectives import lower_collectives
from .process_groups import MeshPosition
from .splice import replace_body

# The `options` dicts that have compiled a graph. Holding them keeps their ids unique.
_options_in_use: dict[int, Mapping[str, Any] | None] = {}


def spmd_backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    parsed = parse_options(options, mode)
    if not process_groups.is_distributed():
        return torch_private.plain_inductor(module, examples, parsed.inductor)
    roles = classify_inputs(module, examples)
    is_later_graph = id(options) in _options_in_use or torch_private.is_part_of_broken_graph(module)
    if roles.main is not None and not is_later_graph:
        check_shard(examples[roles.main].shape, parsed.shard)
    _options_in_use[id(options)] = options
    device = _device_of(examples, roles)
    process_groups.join_world(device)
    return compile_rank(module, examples, roles, parsed, process_groups.find_position(parsed, device))


def _device_of(examples: Sequence[Any], roles: InputRoles) -> torch.device:
    if roles.main is not None:
        return examples[roles.main].device
    devices = [example.device for example in examples if isinstance(example, torch.Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def program_digest(module: fx.GraphModule, examples: Sequence[Any], roles: InputRoles, options: Options) -> str:
    """Equal on ranks that are about to plan the same program."""
    inputs = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in examples if isinstance(x, torch.Tensor)]
    settings = options.shard, options.strict, options.eager_random, torch.is_grad_enabled()
    return compile_cache.digest(compile_cache.compiler_digest(), module.code, inputs, roles.main, settings)


def compile_rank(
    module: fx.GraphModule, examples: Sequence[Any], roles: InputRoles, options: Options, position: MeshPosition
) -> Callable[..., Any]:
    """Compile this rank's program. Nothing in here communicates, since a cache hit skips most of it."""
    if roles.main is not None:
        specialize_sizes(module, examples)
    settings = compile_cache.compiler_digest(), options.shard, options.strict, roles.main, sorted(roles.weights)
    key = compile_cache.digest(settings, position.shape, position.coordinate, position.group_names)
    lines = [node.meta.get("stack_trace") for node in module.graph.nodes]
    warning_key = compile_cache.digest(program_digest(module, examples, roles, options), position.shape, lines)
    fallbacks: list[Fallback] | None = None

    def on_joint_graph(graph: fx.Graph) -> None:
        nonlocal fallbacks
        if not torch_private.is_root_graph(graph):
            return
        tracing.close()
        assert graph.owning_module is not None
        program = pipeline.partition(torch_private.copy_module(graph.owning_module), roles, position.shape, options)
        fallbacks = find_fallbacks(program)
        if options.strict:
            report_fallbacks(fallbacks, strict=True)
        compile_cache.store_fallbacks(warning_key, fallbacks)
        inductor = torch_private.inductor_decompositions()
        replace_body(graph, localize(program, position.coordinate, position.group_names, inductor))

    with contextlib.ExitStack() as tracing:
        tracing.enter_context(pipeline.tracing())
        table = pipeline.decompositions(options)
        compiled = torch_private.inductor_with_passes(
            module, examples, options.inductor, table, on_joint_graph, lower_collectives, key
        )
    report_fallbacks(compile_cache.load_fallbacks(warning_key) if fallbacks is None else fallbacks, options.strict)
    return compiled
