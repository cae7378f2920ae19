"""Connects a compiled graph's local results to autograd as `Sharded` tensors, if one node describes the graph.

A graph with several results that get gradients needs several nodes (staged_backward.py).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler.eager import special_functions, tensor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.frontend.replay import WRITTEN, Replay
from spmd_compiler.torch_private import autograd_engine, patches

ToLocal = Callable[[int, torch.Tensor], torch.Tensor]  # converts the gradient of the result at a position


def connect(
    replay: Replay, kept: Sequence[Any], node: Any, results: Sequence[Any], outputs: list[Any], to_local: ToLocal
) -> list[Any]:
    """Give the global `outputs` the history of the local `results`. `node` is the compiled backward's."""
    tracked = [at for at, x in enumerate(results) if isinstance(x, torch.Tensor) and x.requires_grad]
    if tracked:
        run = replay, node, tracked, to_local
        with torch.enable_grad():
            joined = _Join.apply(run, [outputs[at] for at in tracked], *kept, *(results[at] for at in tracked))
        for at, output in zip(tracked, joined):
            outputs[at] = output
    return outputs


class _Join(tensor.Entrance):
    """Takes a graph's inputs and then its local results, and returns the global results.

    Its backward normally sends gradients to the local results, and so into the compiled backward. Under
    `create_graph=True`, or after a write, it computes the gradients of the inputs itself.
    """

    @staticmethod
    def forward(ctx: Any, run: Any, outputs: list[torch.Tensor], *tensors: Any) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.run = run
        ctx.save_for_backward(*tensors[: -len(outputs)])
        ctx.count = len(tensors) - len(outputs)
        return tuple(x if isinstance(x, Sharded) else x.detach() for x in outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        replay, node, tracked, to_local = ctx.run
        given = {at: grad for at, grad in zip(tracked, grads) if grad is not None}
        replays = bool(given) and (torch.is_grad_enabled() or replay.is_outdated())
        patches.skip_backward(node, replays or not given)
        found = _differentiate(replay, lambda: ctx.saved_tensors, given) if replays else None
        if replay.later and not autograd_engine.keeps_graph():
            replay.later.end()
        if found is not None:
            return None, None, *found, *[None] * len(grads)
        return None, None, *[None] * ctx.count, *(to_local(at, given[at]) if at in given else None for at in tracked)


def _differentiate(replay: Replay, unpack: Callable[[], Any], grads: dict[int, torch.Tensor]) -> list[Any]:
    """Return the gradients of a graph's inputs from a replay, given those of its results by position."""
    creates = torch.is_grad_enabled()
    inputs, results = replay.run(unpack, "create_graph=True" if creates else WRITTEN, replay.functional.as_python)
    sources = {at: x for at, x in enumerate(inputs) if x is not None and x.requires_grad}
    found = special_functions.grad(
        [results[at] for at in grads], [*sources.values()], [*grads.values()], create_graph=creates, allow_unused=True
    )
    return list(map(dict(zip(sources, found)).get, range(len(inputs))))
