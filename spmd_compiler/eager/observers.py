"""Notices when the user looks at a result's gradient: by a hook, by `retain_grad`, or as an input of a backward.

A result may also have fed other results of its call. The gradient along those paths never passes it, if they lie inside
a compiled graph, or start from the tensor that it was converted from, as by a gather. Making it pass costs time, so
that is done only in a backward where someone looks.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager.tensor import Sharded, as_gradient_on, ranks_of, untraced
from spmd_compiler.errors import SpmdError
from spmd_compiler.torch_private import autograd_engine, subclasses
from spmd_compiler.torch_private.autograd_engine import Edge, edge_of
from spmd_compiler.torch_private.dynamo import hides_its_history

Convert = Callable[[torch.Tensor], torch.Tensor | None]
_conversions: "weakref.WeakValueDictionary[int, Conversion]" = weakref.WeakValueDictionary()


class Observers:
    """Tells whether anyone looks at the gradient of a tensor. It keeps neither the tensor nor its history alive."""

    def __init__(self, x: torch.Tensor) -> None:
        autograd_engine.intercept_backwards(_run_backward)
        self.tensor, self.hooks = weakref.ref(x), autograd_engine.hooks_of(x)
        self.requests = 0  # how many running backwards have it among their inputs
        _own_notes_at(edge_of(x), "observers").append(self)

    @property
    def retaining(self) -> torch.Tensor | None:
        """The tensor, if it retains its gradient, and no later write has given it another history."""
        if (x := self.tensor()) is None or not x.retains_grad or hides_its_history(x):
            return None
        return x if self in _notes_at(edge_of(x), "observers") else None

    @property
    def is_observed(self) -> bool:
        return bool(self.requests) or self.retaining is not None or any(map(_reads, self.hooks.values()))


def _reads(hook: Callable[..., Any]) -> bool:
    """Return whether a hook may use the gradient. FSDP's only learn from it that the backward has come so far."""
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.")


class _Notes(list[Any]):
    """A list that an autograd node keeps for one of its results. Unlike a plain one, it has weak references."""


def _notes_at(edge: Edge, role: str) -> Sequence[Any]:
    return edge[0].metadata.get((role, edge[1]), ()) if edge[0] is not None else ()


def _own_notes_at(edge: Edge, role: str) -> _Notes:
    return edge[0].metadata.setdefault((role, edge[1]), _Notes())


def stands_for(
    result: torch.Tensor, source: torch.Tensor, is_direct: bool = True, for_source: Convert | None = None
) -> None:
    """Note that the user gets `result` in place of `source`, which the call may have used.

    `is_direct` says that the gradient of `result` flows to `source`. That of a replayed view goes to another base.
    `for_source` converts a gradient for a source that is a DTensor.
    """
    if result is source or isinstance(result, DTensor) or not (edge_of(result)[0] and source.requires_grad):
        return
    is_leaf = edge_of(source)[0] is None
    if is_leaf and not isinstance(source, Sharded):
        return
    Conversion(result, source, is_direct, for_source or functools.partial(as_gradient_on, ranks_of(source)))
    # A backward fills the `grad` of such a source, and of a leaf that the model has made.
    if is_leaf or (source.retains_grad and (for_source or not isinstance(result, Sharded))):
        result.retain_grad()
        if not is_leaf and source.grad is not None:  # from a backward inside the call
            result.grad = as_gradient_on(ranks_of(result), source.grad)


class Conversion(Observers):
    """The observers of a result, which must see the gradient of the tensor that it was converted from."""

    def __init__(self, result: torch.Tensor, source: torch.Tensor, is_direct: bool, for_source: Convert) -> None:
        super().__init__(result)
        self.shape, self.ranks, self.is_direct, self.is_moved = tuple(result.shape), ranks_of(result), is_direct, False
        self.for_source, self.is_leaf = for_source, source.is_leaf
        self.is_hooked = is_direct and autograd_engine.has_hooks(source)  # those hooks must run before the result's
        notes = _own_notes_at(edge := autograd_engine.accumulating_edge(source), "conversions")
        for earlier in _notes_at(edge, "observers"):
            if isinstance(earlier, Conversion):
                self.for_source, notes = earlier.for_source, earlier.notes()
                self.is_direct &= earlier.is_direct
        notes.append(self)  # so the source's node keeps the hooks, if the user drops the result
        self.notes: Callable[[], Any] = weakref.ref(notes)
        self._source_hooks: autograd_engine.Hooks | None = None
        _conversions[id(self)] = self

    @contextlib.contextmanager
    def moved_to(self, source: Edge, fills: bool) -> Iterator[None]:
        """Run the result's hooks on the source's gradient in this context, and retain that one."""
        if self._source_hooks is None:
            self._source_hooks = autograd_engine.hooks_at(source)
        hooks, retaining = dict(self.hooks), self.retaining
        totals: list[torch.Tensor] = []
        retained = None if retaining is None else retaining.grad
        diverted: list[torch.Tensor | None] = []

        def divert(grad: torch.Tensor | None) -> torch.Tensor | None:
            """Hold a replayed view's gradient back for the source, whose node is older, and so runs later."""
            if totals:  # on another device's thread
                raise SpmdError(
                    f"The backward at {ir.current_line()} needs the gradient of a result of shape {self.shape}, which "
                    "is a view of an input or of another result. In the model, clone it before it is used and returned."
                )
            diverted.append(grad)
            return None if grad is None else torch.zeros_like(grad)

        @untraced
        def run_hooks(grad: torch.Tensor | None) -> torch.Tensor | None:
            if (total := _sum([as_gradient_on(self.ranks, grad), *diverted])) is None:
                return None
            for hook in hooks.values():
                total = total if (changed := hook(total)) is None else changed
            totals.append(total)
            return self.for_source(total) if hooks or diverted else None

        if hooks or retaining is not None or not self.is_direct:
            self._source_hooks[id(self)] = run_hooks
        self.hooks.clear()
        if not self.is_direct:
            self.hooks[id(self)] = divert
        self.is_moved = True
        try:
            with _requesting([source]):
                yield
        finally:
            self.is_moved = False
            self._source_hooks.pop(id(self), None)
            self.hooks.pop(id(self), None)
            self.hooks.update(hooks)
        if retaining is not None and self.is_leaf and not fills:
            retaining.grad = retained
        elif retaining is not None and totals:  # autograd has added only the part that came from outside the call
            retaining.grad = totals[0].clone() if retained is None else retained + totals[0]


@contextlib.contextmanager
def _requesting(edges: Sequence[Edge]) -> Iterator[None]:
    found = [each for edge in edges for each in _notes_at(edge, "observers")]
    for each in found:
        each.requests += 1
    try:
        yield
    finally:
        for each in found:
            each.requests -= 1


def _edges_from(outputs: Sequence[Any], end: Observers | None = None) -> set[Edge]:
    """Return the edges that a backward from `outputs` reaches without passing the tensor of `end`."""
    found, pending, seen = set(), list(map(edge_of, outputs)), {None}
    while pending:
        found.add(edge := pending.pop())
        if edge[0] not in seen and end not in _notes_at(edge, "observers"):
            seen.add(edge[0])
            pending += edge[0].next_functions
    return found


def _bypassed(outputs: Sequence[Any]) -> dict[Conversion, Edge]:
    """Find the observed results whose source has hooks, or gets a gradient that does not pass them, each with it."""
    observed = [each for ref in _conversions.valuerefs() if (each := ref()) and each.is_observed and not each.is_moved]
    reached = _edges_from(outputs) if observed else ()
    sources = {each: edge for edge in reached for each in _notes_at(edge, "conversions")}
    return {
        each: sources[each]
        for each in observed
        if each in sources and (each.is_leaf or each.is_hooked or sources[each] in _edges_from(outputs, each))
    }


@untraced
def _run_backward(outputs: Sequence[Any], inputs: Sequence[Any], fills: bool, run: autograd_engine.Backward) -> Any:
    """Run a backward so that each observer sees the whole gradient."""
    edges = list(map(edge_of, inputs))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_requesting(edges))
        if not (moved := _bypassed(outputs)):
            return run(inputs)
        stack.enter_context(subclasses.with_subclass_functions())
        for each, source in moved.items():
            stack.enter_context(each.moved_to(source, fills))
        asked = [next((each for each in _notes_at(edge, "observers") if each in moved), None) for edge in edges]
        sources = [GradientEdge(*moved[each]) if each else x for x, each in zip(inputs, asked)]
        # Autograd takes a gradient before its hooks if it goes on from there, so a view's may be yet to be diverted.
        views = [at for at, each in enumerate(asked) if each and not each.is_direct]
        reached = _edges_from(outputs) if views else ()
        views = [at for at in views if edges[at] in reached]
        if not (grads := run((*sources, *(GradientEdge(*edges[at]) for at in views)))):
            return grads
        found = [as_gradient_on(each.ranks, grad) if each else grad for grad, each in zip(grads, asked)]
        for at, own in zip(views, grads[len(asked) :]):
            found[at] = _sum([found[at], own])
        return tuple(found)


def _sum(grads: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    terms = [each for each in grads if each is not None]
    return sum(terms[1:], terms[0]) if terms else None
