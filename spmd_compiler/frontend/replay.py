"""Connects a compiled graph's local results to autograd as `Sharded` tensors, and supports second derivatives.

A compiled backward cannot be differentiated. So under `create_graph=True` it is skipped: the graph's forward runs again
op by op, and autograd differentiates that.
"""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from spmd_compiler.eager import tensor
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Base
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.aliasing import FunctionalGraph
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.graph_plan import Place
from spmd_compiler.torch_private import patches, subclasses

_has_warned = False


class Replay:
    """Remembers what is needed to repeat one run of a graph: its inputs, autocast and the generators' states."""

    def __init__(self, functional: FunctionalGraph, has_random_ops: bool, options: Options, place: Place) -> None:
        self.functional, self.place = functional, place
        self.has_own_random_ops = has_random_ops and not options.eager_random
        self.generators = subclasses.generator_states() if has_random_ops and options.eager_random else None
        self.tracks = torch.is_grad_enabled()
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")
        ]

    def keep(self, args: Sequence[Any]) -> list[Any]:
        """Return the inputs to save, with copies of those that the graph is about to write."""
        kept, buffers = list(args), defaultdict(list)
        for at in self.functional.statistics:
            kept[at] = args[at].data  # the next call may update them before this one's backward
        for at in self.functional.written if self.tracks else ():
            if isinstance(x := args[at], Sharded):
                part = x.ranks.read(x.value)
                held = tensor.local_tensor(x, part, part.layout)
                held = held.clone() if x.value.base.is_held else held
                kept[at] = tensor.from_local_shard(held, x.ranks, part.layout, x.value.geometry)
            elif x.requires_grad:
                kept[at] = x.clone()
            else:
                buffers[x.dtype, x.device].append(at)
        for positions in buffers.values():
            for at, copy in zip(positions, subclasses.copies([args[at] for at in positions])):
                kept[at] = copy
        return kept

    def attach(
        self, kept: list[Any], node: Any, results: Sequence[Any], bases: list[Base | None], ranks: MeshExecutor
    ) -> list[Any]:
        """Wrap each result that has a base as a `Sharded` tensor. `node` is the compiled backward's autograd node."""
        outputs = [result if base is None else Sharded(base) for result, base in zip(results, bases)]
        tracked = [at for at, x in enumerate(results) if isinstance(x, torch.Tensor) and x.requires_grad]
        if not tracked:
            return outputs
        self.tracked, self.ranks = tracked, ranks
        self.layouts = [base.part.layout if (base := bases[at]) else ranks.whole for at in tracked]
        self.numbers = {at: x for at, x in enumerate(kept) if not isinstance(x, torch.Tensor)}
        self.compiled = node
        inputs = [x if isinstance(x, torch.Tensor) else None for x in kept]
        with torch.enable_grad():
            joined = _Join.apply(self, [outputs[at] for at in tracked], *inputs, *(results[at] for at in tracked))
        for at, output in zip(tracked, joined):
            outputs[at] = output
        return outputs

    def differentiate(self, saved: Sequence[Any], grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Run the forward again op by op, and return differentiable gradients for its inputs."""
        self._warn_or_refuse()
        # Aliases, so that a path from one input to another is not counted here.
        inputs = [x.view_as(x) if x is not None and x.requires_grad else x for x in saved]
        written = {*self.functional.written, *self.functional.statistics}
        args = [x.clone() if at in written else self.numbers.get(at, x) for at, x in enumerate(inputs)]
        with self._as_in_forward():
            results = self.functional.as_python(*args)
        ends = [(results[at], grad) for at, grad in zip(self.tracked, grads) if grad is not None]
        sources = {at: x for at, x in enumerate(inputs) if x is not None and x.requires_grad}
        if not (ends and sources):
            return [None] * len(saved)
        outputs = [end for end, _ in ends]
        tangents = [grad if isinstance(end, Sharded) else tensor.whole(grad) for end, grad in ends]
        found = torch.autograd.grad(outputs, list(sources.values()), tangents, create_graph=True, allow_unused=True)
        by_position = dict(zip(sources, found))
        return [by_position.get(at) for at in range(len(saved))]

    def _warn_or_refuse(self) -> None:
        global _has_warned
        if self.has_own_random_ops:
            raise SpmdError(
                f"create_graph=True must run the graph at {self.place.line} again, but cannot repeat its random "
                'numbers. Make this call under torch.compiler.set_stance("force_eager"), which runs it op by op. Or '
                "pass fallback_random=True."
            )
        if not _has_warned:
            _has_warned = True
            warnings.warn(
                f"A compiled backward cannot be differentiated, so create_graph=True runs the graph at "
                f"{self.place.line} again, op by op. Its tensors stay sharded.",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.tracks))
            for kind, dtype, enabled in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            if self.generators:
                stack.enter_context(subclasses.using_generator_states(self.generators))
            yield


class _Join(tensor.Entrance):
    """Takes a graph's inputs and then its local results, and returns the global results.

    Its backward normally sends gradients to the local results, and so into the compiled backward. Under
    `create_graph=True` it computes the gradients of the inputs itself.
    """

    @staticmethod
    def forward(ctx: Any, replay: Replay, outputs: list[torch.Tensor], *tensors: Any) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.replay = replay
        ctx.save_for_backward(*tensors[: -len(outputs)])
        ctx.count = len(tensors) - len(outputs)
        return tuple(x if isinstance(x, Sharded) else x.detach() for x in outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        replay, differentiates = ctx.replay, torch.is_grad_enabled()
        patches.skip_backward(replay.compiled, differentiates or all(grad is None for grad in grads))
        if differentiates:
            return None, None, *replay.differentiate(ctx.saved_tensors, grads), *[None] * len(grads)
        pairs = zip(grads, replay.layouts)
        parts = [None if grad is None else tensor.to_local_shard(grad, replay.ranks, layout) for grad, layout in pairs]
        return None, None, *[None] * ctx.count, *parts
