"""Runs Inductor, with a rank's graph in the place of the joint graph, and our later passes as its custom passes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from spmd_compiler import ir
from spmd_compiler.cost.memory import MAX_SHARED_READS
from spmd_compiler.ir.splice import replace_body
from spmd_compiler.kernels import wide_gradients
from spmd_compiler.options.parse import Options
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.rank_pipeline import finish
from spmd_compiler.runtime import progress
from spmd_compiler.torch_private import autograd, inductor
from spmd_compiler.transport import neighbours
from spmd_compiler.transport.comm_config import CommConfig


def run_inductor(
    module: fx.GraphModule,
    examples: Sequence[Any],
    cache_key: str,
    rank_graph: Callable[[fx.Graph], fx.GraphModule],
    on_miss: Callable[[], None],
    options: Options,
    comm_config: CommConfig,
    on_cpu: bool,
) -> Callable[..., Any]:
    """Compile `module`. `rank_graph` gets its joint graph, unless Inductor's cache has the result under that key.

    `on_miss` is called once if Inductor has to generate code.
    """
    # The compiled backward keeps the passes alive, and these two hold the call's inputs.
    pending: dict[str, Any] = {"rank_graph": rank_graph, "on_miss": on_miss}

    def on_joint_graph(graph: fx.Graph) -> None:
        if autograd.is_root_graph(graph):
            end_tracing()
            replace_body(graph, pending["rank_graph"](graph))
            stack.enter_context(progress.stage("Inductor is generating and building kernels"))

    def on_final_graph(graph: fx.Graph) -> None:
        if report := pending.pop("on_miss", None):
            report()
        finish(graph, comm_config=comm_config)

    table, patches = pipeline.decompositions(options), _inductor_patches(options, comm_config)
    with pipeline.tracing() as end_tracing, contextlib.ExitStack() as stack:
        stack.callback(pending.clear)
        return inductor.inductor_with_passes(
            module, examples, patches, table, on_joint_graph, on_final_graph, cache_key, on_cpu, _defaults_for
        )


def _inductor_patches(options: Options, comm_config: CommConfig) -> dict[str, Any]:
    patches = {"realize_reads_threshold": MAX_SHARED_READS, **options.inductor}
    patches |= inductor.protecting_parts_of_concatenations(patches)
    patches |= inductor.keeping_order_of_calls(patches)
    patches |= inductor.profiling_collectives(patches, _number_of)
    inductor.lower_as_collectives(neighbours.RUNTIME_OPS)
    if options.cuda_graphs:
        patches |= inductor.capturing_whole_graphs(comm_config.captured)
    return patches


def _number_of(node: fx.Node) -> int | None:
    label = ir.info(node).label
    return label.number if label else None


def _defaults_for(graph: fx.Graph) -> dict[str, Any]:
    """The host limits a backward through convolutions in half precision, and a mix-order reduction ends in ATen ops."""
    has_convolutions = graph.find_nodes(op="call_function", target=wide_gradients.weight_gradient)
    return {"triton.mix_order_reduction": False} if has_convolutions else {}
