"""Puts a staged backward around a graph that takes and returns plain tensors, as under bare `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.frontend.aliasing import FunctionalGraph
from spmd_compiler.frontend.boundary import dims_to_shard
from spmd_compiler.frontend.gradient_paths import Stage, find_stages, may_have_stages
from spmd_compiler.frontend.inputs import first_line, has_random_ops
from spmd_compiler.frontend.obstacles import obstacle_to_compiling
from spmd_compiler.frontend.replay import Replay, Replayable
from spmd_compiler.frontend.staged_backward import StagedGraph
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.inputs import has_dimensions
from spmd_compiler.sharding.chunk_layouts import chunk_layout
from spmd_compiler.torch_private import autograd_engine, inductor, patches, traced_functions


class PlainStages:
    """The stages of a graph that takes and returns plain tensors. Compile `module`, and pass the result to `around`."""

    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], always: bool = False, is_symbolic: bool = False
    ) -> None:
        """With `always`, a single result that has a gradient is a stage too, so that `create_graph=True` works.

        A graph that `is_symbolic` is always made functional, since one program could not give views of all sizes.
        """
        self.given, self.examples, self.always, self.is_symbolic = module, examples, always, is_symbolic

    def forget_examples(self) -> None:
        """Let go of the user's tensors, once all that needs them is known."""
        _, self.examples = (self.stages, self.module), ()

    @functools.cached_property
    def are_possible(self) -> bool:
        return may_have_stages(self.given, self.always)

    @functools.cached_property
    def functional(self) -> FunctionalGraph:
        return FunctionalGraph(self.given, self.examples, is_whole_call=True)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return find_stages(self.functional, self.examples, self.always) if self.are_possible else []

    @property
    def is_functional(self) -> bool:
        """Whether `module` leaves it to us to replay views and to write inputs."""
        return bool(self.stages) or self.is_symbolic or (self.are_possible and self.functional.must_replay_views)

    @functools.cached_property
    def module(self) -> fx.GraphModule:
        return self.functional.with_inputs_copied() if self.is_functional else self.given

    @property
    def must_run_op_by_op(self) -> bool:
        """Whether the graph cannot be compiled, or writes an alias of another input, which stages would hide."""
        if obstacle_to_compiling(self.given):
            return True
        return self.are_possible and self.functional.writes_an_alias(self.examples)

    def around(
        self,
        compiled: Callable[..., Any],
        options: Options,
        ranks: MeshExecutor | None = None,
        main: tuple[int, tuple[int, ...]] | None = None,
    ) -> Callable[..., Any]:
        """Wrap the compiled graph. A replay runs on `ranks`, and shards `main`: an input's position and shape."""
        if not self.is_functional:
            return functools.partial(_run_as_one_node, compiled)
        if not self.stages:
            functional = self.functional
            return lambda *args: functional.outputs_for(args).finish(_run_as_one_node(compiled, *args))
        stages, module = self.stages, self.functional.module
        graph = Replayable(self.functional, first_line(module), has_random_ops(module), options.eager_random, ranks)
        if ranks and main is not None:
            at, shape = main
            shard = options.shard if options.shard and has_dimensions(shape, options.shard) else None
            graph.main = at, chunk_layout(shape, dims_to_shard(shape, shard, ranks.mesh), ranks.mesh)

        def run(*args: Any) -> Sequence[Any]:
            staged = StagedGraph(stages, Replay(graph))
            kept = staged.replay.keep(args)
            return staged.connect(args, kept, staged.run(compiled, args), lambda _, grad: grad)

        return run


def _run_as_one_node(compiled: Callable[..., Any], *args: Any) -> Any:
    results = compiled(*args)
    if torch.is_grad_enabled() and (node := patches.compiled_node(results, args)):
        autograd_engine.pass_on_missing_gradients(node)
    return results


def compile_unsharded(
    module: fx.GraphModule, examples: Sequence[Any], options: Options, always: bool = False
) -> Callable[..., Any]:
    """Compile a graph with plain Inductor, for a lone process or for a graph that has nothing to shard."""
    if (stages := PlainStages(module, examples, always)).must_run_op_by_op:
        return traced_functions.as_python(module, has_random_ops).forward
    return stages.around(inductor.plain_inductor(stages.module, examples, options.inductor), options)
