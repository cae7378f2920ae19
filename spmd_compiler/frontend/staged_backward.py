"""Gives a compiled graph with several results the autograd graph that eager mode would have between them.

Each stage (gradient_paths.py) gets a node. So a backward reaches only the weights that it would reach in eager mode,
and a result that fed another lies on that one's path.

The nodes normally just collect their gradients, and the compiled backward runs once, when the first input needs it. If
someone looks at a gradient inside the graph, each node computes its own part instead, from a replay of the forward.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler.eager import special_functions, tensor
from spmd_compiler.eager.observers import Observers
from spmd_compiler.eager.tensor import Sharded, untraced
from spmd_compiler.frontend.gradient_paths import Stage, StagedRun
from spmd_compiler.frontend.replay import WRITTEN, CannotReplay, Replay
from spmd_compiler.frontend.saved_tensors import SavedByGraph, SavedInputs
from spmd_compiler.frontend.single_backward import ToLocal
from spmd_compiler.torch_private import autograd_engine, subclasses, tracing

Gradient = torch.Tensor | None
OBSERVED = "the gradient of a result from which the same graph computes another"
IDLE_NAN = "a NaN in its gradients, which a result that the loss does not use may have caused"


class StagedGraph:
    """One run of a compiled graph. Its nodes keep it alive until their backward, so it holds none of them."""

    def __init__(self, stages: Sequence[Stage], replay: Replay) -> None:
        self.stages, self.replay = stages, replay
        self.results = [stage for stage in stages if stage.result is not None]
        self.tangents: list[Gradient] = []
        self.saved_by_graph = SavedByGraph()
        self.observers: dict[Stage, Observers] = {}
        self.entries: weakref.WeakValueDictionary[Stage, torch.Tensor] = weakref.WeakValueDictionary()
        self.backwards: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()

    def run(self, compiled: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Sequence[Any]:
        """Run the compiled forward on detached inputs, so that autograd does not reach its backward by itself."""
        leaves = [x.detach().requires_grad_() if isinstance(x, torch.Tensor) and x.requires_grad else x for x in args]
        with self.saved_by_graph.collecting():
            results = compiled(*leaves)
        tracked = sorted({at for stage in self.stages for at in stage.inputs})
        self.leaves = {at: torch.autograd.graph.get_gradient_edge(leaves[at]) for at in tracked}
        ends = [results[stage.result] for stage in self.stages if stage.result is not None]
        with torch.enable_grad():
            self.root: Any = _Root.apply(self.tangents, *ends)  # None once the compiled backward has freed its tensors
        self.has_values = not (tracing.any_fake(ends) or any(x.is_meta for x in ends))
        return results

    @torch.enable_grad()
    def connect(self, args: Sequence[Any], kept: Sequence[Any], outputs: Sequence[Any], to_local: ToLocal) -> list[Any]:
        """Give the global `outputs` their history, and return those of the Dynamo graph.

        `kept` is what the replay needs. `to_local` converts the gradient of a result for the compiled backward.
        """
        functional, self.to_local = self.replay.functional, to_local
        self.inputs = SavedInputs(kept)
        groups: dict[tuple[Stage, ...], list[int]] = defaultdict(list)
        for at in self.leaves:
            groups[tuple(stage for stage in self.results if at in stage.all_inputs)].append(at)
        tokens = {
            users: _Inputs.apply(weakref.ref(self), positions, *(args[at] for at in positions))
            for users, positions in groups.items()
            if users
        }
        ancestors = {each for stage in self.results for each in stage.ancestors}
        entries: dict[Stage, torch.Tensor] = {}
        leaving = functional.outputs_for(args)
        for stage in self.stages:
            if stage.result is not None:
                sources = [entries[each] for each in stage.parents]
                sources += [token for users, token in tokens.items() if stage in users]
                leaving.take(stage.result, _Result.apply(self, stage, [outputs[stage.result]], *sources))
            if stage in ancestors:
                self.observers[stage] = Observers(x := leaving.value_of(stage.node))
                self.entries[stage] = entries[stage] = _Entry.apply(x)
        return leaving.finish(outputs)

    def backward(self) -> "_Backward":
        """Return the state for the running backward pass. Autograd drops it when that ends or raises."""
        if (state := self.backwards.get(number := subclasses.backward_number())) is None:
            state = self.backwards[number] = _Backward(self)
            if self.replay.later and not autograd_engine.keeps_graph():  # an optimizer may take each weight's `.data`
                self.replay.later.stop_watching()
            subclasses.after_backward(lambda: state)
        return state


class _Backward:
    """What one backward pass has done in a `StagedGraph`."""

    def __init__(self, graph: StagedGraph) -> None:
        self.graph = graph
        self.collected: dict[Stage, torch.Tensor] = {}  # gradients that the compiled backward has yet to get
        self.found: dict[int, torch.Tensor] = {}  # gradients of inputs, by position
        self.replayed: _Replayed | None = None
        self.stepped = graph.inputs.stepped()

    def of_result(self, stage: Stage, grad: torch.Tensor) -> Sequence[Gradient]:
        """Take a result's gradient, and return those of its parents."""
        graph = self.graph
        if self.stepped & stage.reads:
            raise RuntimeError(
                f"A weight of the graph at {graph.replay.graph.line} has been modified by an inplace operation since "
                "its forward. Run all backwards that need it before the optimizer's step."
            )
        if torch.is_grad_enabled():
            self._replay("create_graph=True")
        elif any(graph.observers[each].is_observed for each in stage.ancestors):
            self._replay(OBSERVED)
        elif self.replayed is None and (self.stepped or graph.replay.is_outdated()):
            self._replay(WRITTEN)
        if self.replayed is not None:
            return self.replayed.differentiate(stage, grad, self.found)
        self.collected[stage] = grad
        return [None] * len(stage.parents)

    def of_inputs(self, positions: Sequence[int]) -> list[Gradient]:
        if self.collected and self.graph.root is None:
            self._run_replayed("a second backward without retain_graph=True")
        elif self.collected:
            self._run_compiled()
        return [self.found.pop(at, None) for at in positions]

    def _run_compiled(self) -> None:
        """Run the compiled backward, which takes zeros for the gradient of an unused result."""
        graph, root = self.graph, self.graph.root
        used = set(self.collected).union(*(stage.ancestors for stage in self.collected))
        reached = {at for stage in used for at in stage.inputs}
        # An unused result adds 0 times its derivative, which is NaN where that is not finite.
        doubtful = reached & {at for stage in graph.results if stage not in used for at in stage.all_inputs}
        grads = ((each.result, self.collected.get(each)) for each in graph.results)
        graph.tangents[:] = [grad if grad is None else graph.to_local(at, grad) for at, grad in grads]  # type: ignore[arg-type]
        if not doubtful:
            self.collected.clear()
        if not (retains := autograd_engine.keeps_graph()):
            graph.root = None
        edges = [graph.leaves[at] for at in sorted(reached)]
        # Anomaly detection would raise at a NaN that an unused result has caused.
        with graph.saved_by_graph.unpacked(retains), autograd_engine.allowing_nan(bool(doubtful)):
            computed = torch.autograd.grad([root], edges, [root], retain_graph=retains, allow_unused=True)
        found = {at: grad for at, grad in zip(sorted(reached), computed) if grad is not None}
        if graph.has_values and _have_nan([found[at] for at in sorted(doubtful) if at in found]):
            try:
                return self._run_replayed(IDLE_NAN)
            except CannotReplay as error:  # an overflow under a GradScaler must not end the job
                warnings.warn(str(error), stacklevel=2)
        self.collected.clear()
        for at, grad in found.items():
            _add(self.found, at, grad)

    def _run_replayed(self, reason: str) -> None:
        replayed = self._replay(reason)
        for stage in reversed(self.graph.stages):
            if (grad := self.collected.pop(stage, None)) is not None:
                for parent, each in zip(stage.parents, replayed.differentiate(stage, grad, self.found)):
                    _add(self.collected, parent, each)

    def _replay(self, reason: str) -> "_Replayed":
        self.replayed = self.replayed or _Replayed(self.graph, reason)
        return self.replayed


class _Replayed:
    """The graph's forward, run again op by op, with autograd's graph cut after each stage."""

    def __init__(self, graph: StagedGraph, reason: str) -> None:
        self.ends: dict[Stage, torch.Tensor] = {}
        self.cuts: dict[Stage, torch.Tensor] = {}

        def cut(stage: Stage, x: torch.Tensor) -> torch.Tensor:
            entry = graph.entries.get(stage)
            self.ends[stage] = x
            self.cuts[stage] = x.detach().requires_grad_() if entry is None else _Cut.apply([x], entry)
            return self.cuts[stage]

        run = StagedRun(graph.replay.functional, graph.stages, cut).run
        self.inputs, _ = graph.replay.run(graph.inputs.unpack, reason, run)

    def differentiate(self, stage: Stage, grad: torch.Tensor, found: dict[int, torch.Tensor]) -> Sequence[Gradient]:
        """Add a stage's part to the inputs' gradients in `found`, and return the gradients of its parents."""
        positions, creates = sorted(stage.inputs), torch.is_grad_enabled()
        sources = [*(self.inputs[at] for at in positions), *(self.cuts[each] for each in stage.parents)]
        grads = special_functions.grad(
            self.ends[stage], sources, grad, retain_graph=True, create_graph=creates, allow_unused=True
        )
        for at, each in zip(positions, grads):
            _add(found, at, each)
        return grads[len(positions) :]


def _add(sums: dict[Any, torch.Tensor], key: Any, grad: Gradient) -> None:
    if grad is not None:
        sums[key] = sums[key] + grad if key in sums else grad


def _have_nan(grads: Sequence[torch.Tensor]) -> bool:
    """Return whether any gradient holds a NaN. All ranks get the same answer."""
    plain = [x for x in grads if not isinstance(x, Sharded) and x.layout == torch.strided and x.numel()]
    by_device = defaultdict(list)
    for norm in autograd_engine.norms(plain):
        by_device[norm.device].append(norm)
    totals = [*map(torch.stack, by_device.values()), *(x.abs().sum() for x in grads if isinstance(x, Sharded))]
    return any(bool(each.isnan().any()) for each in totals)


class _Root(torch.autograd.Function):
    """Joins the compiled graph's results. It hands the backward their gradients, so that no caller holds those."""

    @staticmethod
    def forward(ctx: Any, tangents: list[Gradient], *results: torch.Tensor) -> torch.Tensor:
        ctx.tangents = tangents
        return _token(results[0])

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[Gradient, ...]:
        tangents, ctx.tangents[:] = tuple(ctx.tangents), []
        return None, *tangents


class _Inputs(torch.autograd.Function):
    """Stands for the inputs that the same stages use. Its result holds nothing, and only orders the backward."""

    @staticmethod
    def forward(ctx: Any, graph: weakref.ref[StagedGraph], positions: list[int], *inputs: Any) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.positions = graph, positions
        ctx.ranks = list(map(tensor.ranks_of, inputs))
        return _token(inputs[0])

    @staticmethod
    @untraced
    def backward(ctx: Any, _: Any) -> tuple[Gradient, ...]:
        grads = ctx.graph().backward().of_inputs(ctx.positions)
        return None, None, *map(tensor.as_gradient_on, ctx.ranks, grads)


class _Result(tensor.Entrance):
    """Takes the entries of a stage's parents and the tokens of its inputs, and returns its tensor."""

    @staticmethod
    def forward(ctx: Any, graph: StagedGraph, stage: Stage, value: list[torch.Tensor], *sources: Any) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.stage, ctx.entries, ctx.count = graph, stage, sources[: len(stage.parents)], len(sources)
        return value[0] if isinstance(value[0], Sharded) else value[0].detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Gradient) -> tuple[Gradient, ...]:
        if ctx.graph is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after the first backward has freed it. Pass "
                "retain_graph=True to the first."
            )
        state = ctx.graph.backward()
        grads = [] if grad is None else state.of_result(ctx.stage, grad)
        if not autograd_engine.keeps_graph():
            ctx.graph = ctx.entries = None
        return None, None, None, *grads, *[None] * (ctx.count - len(grads))


class _Entry(torch.autograd.Function):
    """Returns a tensor without memory, whose gradient flows to the given one as it is now."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.ranks = tensor.ranks_of(x)
        return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Gradient) -> Gradient:
        return tensor.as_gradient_on(ctx.ranks, grad)


class _Cut(torch.autograd.Function):
    """Returns a replayed tensor as if it were the user's, so that a second derivative passes that one."""

    @staticmethod
    def forward(ctx: Any, value: list[torch.Tensor], _: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Gradient) -> tuple[None, Gradient]:
        return None, grad


def _token(like: torch.Tensor) -> torch.Tensor:
    """Make an empty tensor on the device of `like`, whose thread then runs the node's backward."""
    return torch.empty(0, dtype=torch.float32, device=like.device)
