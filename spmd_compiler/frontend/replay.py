"""Runs a compiled graph's forward again op by op, where its compiled backward will not do.

That backward cannot be differentiated, as `create_graph=True` needs, and shows no gradient inside the graph. Nor does
it see later writes as eager mode's does (later_writes.py).
"""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from spmd_compiler.eager import tensor
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.aliasing import FunctionalGraph
from spmd_compiler.frontend.later_writes import LaterWrites
from spmd_compiler.frontend.replay_random import Draw, NotRepeatable, SameNumbers, draws_of
from spmd_compiler.planner import pipeline
from spmd_compiler.sharding.placements import Layout
from spmd_compiler.torch_private import data_attribute, subclasses

WRITTEN = "a write since the forward to a tensor that its backward may read"


class CannotReplay(SpmdError):
    pass


@dataclass
class Replayable:
    """What all runs of one compiled graph have in common."""

    functional: FunctionalGraph
    line: str
    has_random_ops: bool
    eager_random: bool
    ranks: MeshExecutor | None = None  # None in a lone process
    main: tuple[int, Layout] | None = None  # the input that the graph shards, if it arrives plain, and its layout
    draws: dict[int, Draw] | None = None  # found by the first replay
    warned: set[str] = field(default_factory=set)


class Replay:
    """Remembers what is needed to repeat one run of a graph: its inputs, autocast and the generators' states."""

    def __init__(self, graph: Replayable) -> None:
        self.graph, self.functional = graph, graph.functional
        self.generators = subclasses.generator_states() if graph.has_random_ops else None
        self.later: LaterWrites | None = None
        self.tracks = torch.is_grad_enabled()
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")
        ]

    def keep(self, args: Sequence[Any]) -> list[torch.Tensor | None]:
        """Return the tensors to save, with copies of those that the graph is about to write."""
        self.numbers = {at: x for at, x in enumerate(args) if not isinstance(x, torch.Tensor)}
        self.tracked = {at for at, x in enumerate(args) if at not in self.numbers and x.requires_grad}
        kept, buffers = [None if at in self.numbers else x for at, x in enumerate(args)], defaultdict(list)
        for at in self.functional.statistics:
            kept[at] = data_attribute.data_of(args[at])  # the next call may update them before this one's backward
        for at in self.functional.written if self.tracks else ():
            if isinstance(x := args[at], Sharded):
                part = x.ranks.read(x.spmd_value)
                held = tensor.local_tensor(x, part, part.layout)
                held = held.clone() if x.spmd_value.base.is_users else held
                kept[at] = tensor.from_local_shard(held, x.ranks, part.layout, x.spmd_value.geometry)
            elif x.requires_grad:
                kept[at] = x.clone()
            else:
                buffers[x.dtype, x.device].append(at)
        for positions in buffers.values():
            for at, copy in zip(positions, subclasses.copies([args[at] for at in positions])):
                kept[at] = copy
        return kept

    def is_outdated(self) -> bool:
        """Return whether writes since the forward call for a replay."""
        return self.later is not None and self.later.have_happened()

    def run(
        self, unpack: Callable[[], Sequence[Any]], reason: str, function: Callable[..., Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        """Run `function`, which is the graph as Python, on what `keep` has returned. Return its inputs and results."""
        graph, later = self.graph, self.later
        saved = later.inputs(unpack) if later else unpack()
        # Aliases, so that a path from one input to another is not counted here.
        with torch.enable_grad():
            inputs = [_tracked_alias(x) if at in self.tracked else x for at, x in enumerate(saved)]
            written = {*self.functional.written, *self.functional.statistics, *(later.positions if later else ())}
            copy = self.functional.copy_as_traced
            args = [copy(at, x) if at in written else self.numbers.get(at, x) for at, x in enumerate(inputs)]
            if graph.ranks and graph.main and not isinstance(args[at := graph.main[0]], Sharded):
                args[at] = main = tensor.as_sharded(args[at], graph.ranks)
                main.spmd_value.base.cut = graph.main[1]
        try:
            with self._as_in_forward(args):
                results = function(*args)
        except NotRepeatable:
            raise CannotReplay(
                f"For {reason}, the graph at {graph.line} must run again, but cannot repeat its random numbers. Make "
                'this call under torch.compiler.set_stance("force_eager"), which runs it op by op. Or pass '
                "fallback_random=True."
            ) from None
        if later:
            later.repeat(args, results)
        if reason not in graph.warned:
            graph.warned.add(reason)
            warnings.warn(
                f"For {reason}, the graph at {graph.line} runs again in the backward, op by op. That is exact, but "
                "slower than its compiled backward.",
                stacklevel=2,
            )
        return inputs, results

    @contextlib.contextmanager
    def _as_in_forward(self, args: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            if self.generators:
                stack.enter_context(subclasses.using_generator_states(self.generators))
            if self.generators and not self.graph.eager_random:
                stack.enter_context(self._with_same_numbers(args))
            stack.enter_context(torch.set_grad_enabled(self.tracks))
            yield

    @contextlib.contextmanager
    def _with_same_numbers(self, args: Sequence[Any]) -> Iterator[None]:
        graph = self.graph
        if graph.ranks is None:  # the numbers are Inductor's own, so there must be none
            before = subclasses.generator_states()
            yield
            if not all(map(torch.equal, before, subclasses.generator_states())):
                raise NotRepeatable
            return
        if graph.draws is None:
            graph.draws = draws_of(self.functional.with_inputs_copied(), args, graph.ranks.executor.options)
        # Composite ops such as dropout must come apart as they did in tracing.
        with SameNumbers(graph.draws, graph.ranks) as mode, pipeline.tracing(), subclasses.python_dispatcher():
            yield
        if mode.remaining:
            raise NotRepeatable


def _tracked_alias(x: torch.Tensor) -> torch.Tensor:
    """Return an alias that requires grad, even of a weight that has been frozen since the forward."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
