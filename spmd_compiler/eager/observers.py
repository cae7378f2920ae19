"""Notices when the user looks at a result's gradient: by a hook, by `retain_grad`, or as an input of a backward.

A result may also have fed other results of its call. The gradient along those paths never passes it, if they lie inside
a compiled graph, or start from the `Sharded` tensor that it was gathered from. Making it pass costs time, so that is
done only in a backward where someone looks.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager import tensor
from spmd_compiler.eager.tensor import Sharded, untraced
from spmd_compiler.errors import SpmdError
from spmd_compiler.torch_private import autograd_engine, subclasses
from spmd_compiler.torch_private.autograd_engine import Edge, edge_of

_gathered: "weakref.WeakValueDictionary[int, Gathered]" = weakref.WeakValueDictionary()


class Observers:
    """Tells whether anyone looks at the gradient of a tensor. It keeps neither the tensor nor its history alive."""

    def __init__(self, x: torch.Tensor) -> None:
        autograd_engine.intercept_backwards(_run_backward)
        self.tensor, self.hooks = weakref.ref(x), autograd_engine.hooks_of(x)
        self.requests = 0  # how many running backwards have it among their inputs
        _note_at(edge_of(x), "observers", self)

    @property
    def retaining(self) -> torch.Tensor | None:
        """The tensor, if it retains its gradient."""
        return x if (x := self.tensor()) is not None and x.retains_grad else None

    @property
    def is_observed(self) -> bool:
        return bool(self.requests) or self.retaining is not None or any(map(_reads, self.hooks.values()))


def _reads(hook: Callable[..., Any]) -> bool:
    """Return whether a hook may use the gradient. FSDP's only learn from it that the backward has come so far."""
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.")


def _note_at(edge: Edge, role: str, observers: Observers) -> None:
    edge[0].metadata.setdefault((role, edge[1]), []).append(observers)


def _noted_at(edge: Edge, role: str) -> list[Any]:
    node, number = edge
    return node.metadata.get((role, number), []) if node is not None else []


class Gathered(Observers):
    """The observers of a plain result, which must see the gradient of the `Sharded` tensor that it stands for."""

    def __init__(self, plain: torch.Tensor, source: Sharded, is_copy: bool) -> None:
        """`is_copy` says that `plain` was gathered from `source` itself, and is no view of another plain tensor."""
        super().__init__(plain)
        self.ranks, self.shape, self.is_copy = source.ranks, tuple(plain.shape), is_copy
        self.is_moved = False
        self._source_hooks: autograd_engine.Hooks | None = None
        _note_at(edge_of(source), "gathered", self)  # which keeps the hooks, if the user drops the tensor
        _gathered[id(self)] = self

    @contextlib.contextmanager
    def moved_to(self, source: Edge) -> Iterator[None]:
        """Run the tensor's hooks on the source's gradient in this context, and retain that one."""
        if not self.is_copy:
            raise SpmdError(
                f"The backward at {ir.current_line()} needs the gradient of a result of shape {self.shape}, which is a "
                "view of an input or of another result. In the model, clone it before it is used and returned."
            )
        if self._source_hooks is None:
            self._source_hooks = autograd_engine.hooks_at(source)
        hooks, retaining, totals = dict(self.hooks), self.retaining, []
        retained = None if retaining is None else retaining.grad

        @untraced
        def run_hooks(grad: torch.Tensor | None) -> torch.Tensor | None:
            if grad is None:
                return None
            plain = tensor.whole(grad)
            for hook in hooks.values():
                plain = plain if (result := hook(plain)) is None else result
            totals.append(plain)
            return tensor.as_sharded(plain, self.ranks) if hooks else None

        if hooks or retaining is not None:
            self._source_hooks[0] = run_hooks
        self.hooks.clear()
        self.is_moved = True
        try:
            with _requesting([source]):
                yield
        finally:
            self.is_moved = False
            self._source_hooks.clear()
            self.hooks.update(hooks)
        if retaining is not None and totals:  # autograd has added only the part that came from outside the call
            retaining.grad = totals[0].clone() if retained is None else retained + totals[0]


def stands_for(plain: torch.Tensor, source: torch.Tensor, is_copy: bool = True) -> None:
    """Note that the user gets `plain` in place of `source`. Nothing is needed for a DTensor, which forwards to it."""
    if isinstance(source, Sharded) and source.grad_fn and not isinstance(plain, DTensor | Sharded) and plain.grad_fn:
        Gathered(plain, source, is_copy)


@contextlib.contextmanager
def _requesting(edges: Sequence[Edge]) -> Iterator[None]:
    found = [each for edge in edges for each in _noted_at(edge, "observers")]
    for each in found:
        each.requests += 1
    try:
        yield
    finally:
        for each in found:
            each.requests -= 1


def _source_of(gathered: Gathered, outputs: Sequence[Any]) -> Edge | None:
    """Return the edge of the source, if a backward from `outputs` reaches it without passing the plain tensor."""
    pending, seen = list(map(edge_of, outputs)), {None}
    while pending:
        node, _ = edge = pending.pop()
        if gathered in _noted_at(edge, "gathered"):
            return edge
        if node not in seen and gathered not in _noted_at(edge, "observers"):
            seen.add(node)
            pending += node.next_functions
    return None


@untraced
def _run_backward(outputs: Sequence[Any], inputs: Sequence[Any], run: autograd_engine.Backward) -> Any:
    """Run a backward so that each observer sees the whole gradient."""
    edges = list(map(edge_of, inputs))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_requesting(edges))
        observed = [each for ref in _gathered.valuerefs() if (each := ref()) and each.is_observed and not each.is_moved]
        moved = {each: source for each in observed if (source := _source_of(each, outputs))}
        if not moved:
            return run(inputs)
        for each, source in moved.items():
            stack.enter_context(each.moved_to(source))
        sources = [next(filter(None, map(moved.get, _noted_at(edge, "observers"))), None) for edge in edges]
        with subclasses.with_subclass_functions():
            grads = run(tuple(GradientEdge(*source) if source else x for x, source in zip(inputs, sources)))
            return grads and tuple(tensor.whole(grad) if source else grad for grad, source in zip(grads, sources))
