"""Compile one rank's program with Inductor. Nothing here communicates, since a cache hit skips most of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from . import compile_cache, pipeline, torch_private
from .compile_cache import PlanRecord
from .fallbacks import report_fallbacks
from .inputs import InputRoles
from .kernels import local_decompositions
from .options import Options
from .passes.localize import localize
from .passes.lower_collectives import lower_collectives
from .process_groups import MeshPosition
from .splice import replace_body


def compile_rank(
    module: fx.GraphModule, examples: Sequence[Any], roles: InputRoles, options: Options, position: MeshPosition
) -> tuple[Callable[..., Any], PlanRecord]:
    settings = (
        compile_cache.compiler_digest(),
        options.shard,
        options.strict,
        roles.main,
        sorted(roles.weights),
        position.shape,
    )
    cache_key = compile_cache.digest(settings, position.coordinate, position.group_names)
    record_key = compile_cache.digest(settings, options.eager_random, compile_cache.graph_digest(module, examples))
    records: list[PlanRecord] = []

    def on_joint_graph(graph: fx.Graph) -> None:
        if not torch_private.is_root_graph(graph):
            return
        tracing.close()
        assert graph.owning_module is not None
        program = pipeline.partition(torch_private.copy_module(graph.owning_module), roles, position.shape, options)
        records.append(PlanRecord.of(program))
        if options.strict:
            report_fallbacks(records[0].fallbacks, strict=True)
        records[0].store(record_key)
        replace_body(graph, localize(program, position.coordinate, position.group_names, local_decompositions()))

    def run_inductor() -> Callable[..., Any]:
        tracing.enter_context(pipeline.tracing())
        table = pipeline.decompositions(options)
        return torch_private.inductor_with_passes(
            module, examples, options.inductor, table, on_joint_graph, lower_collectives, cache_key
        )

    with contextlib.ExitStack() as tracing:
        compiled = run_inductor()
        tracing.close()
        record = records[0] if records else PlanRecord.load(record_key)
        if record is None:  # a cache from elsewhere had the program, but not our record of its plan
            with torch_private.retracing():
                compiled = run_inductor()
    return compiled, record or records[0]
