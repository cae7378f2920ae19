"""Autograd's engine: what a backward is asked for, and the hooks that it calls."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from spmd_compiler.torch_private.dynamo import hides_its_history
from spmd_compiler.torch_private.subclasses import without_subclass_functions

Edge = tuple[Any, int]  # an autograd node, and which of its forward's results
Hooks = dict[int, Callable[..., Any]]
Backward = Callable[[Sequence[Any]], Any]  # runs a backward for these `inputs`

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]


@functools.cache
def intercept_backwards(intercept: Callable[[Sequence[Any], Sequence[Any], bool, Backward], Any]) -> None:
    """Send every `backward` and `autograd.grad` through `intercept`, with its outputs, its `inputs`, and
    whether it fills `grad`.

    A node can ask the engine whether it will run, but not whether its gradient is among the results.
    """
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run(outputs: Any, grads: Any, retains: bool, creates: bool, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        fills = kwargs["accumulate_grad"]
        for x in inputs if fills else ():
            if isinstance(x, torch.Tensor) and x.grad_fn:  # as the engine is about to
                x.retain_grad()
        return intercept(
            outputs, inputs, fills, lambda new: original(outputs, grads, retains, creates, new, *args, **kwargs)
        )

    torch._dynamo.eval_frame.skip_code(run.__code__)
    torch.autograd._engine_run_backward = run  # type: ignore[assignment]


def edge_of(x: Any) -> Edge:
    """Return where the gradient of a tensor or a `GradientEdge` arrives. For a leaf, the node is None."""
    if isinstance(x, GradientEdge):
        return x.node, x.output_nr
    with without_subclass_functions():
        return x.grad_fn, x.output_nr


def is_made_by(x: torch.Tensor, function: type[torch.autograd.Function]) -> bool:
    return issubclass(getattr(edge_of(x)[0], "_forward_cls", object), function)


def accumulating_edge(x: torch.Tensor) -> Edge:
    """Return `edge_of`, but for a leaf the node that fills its `grad`."""
    edge = get_gradient_edge(x)
    return edge.node, edge.output_nr


def has_hooks(x: torch.Tensor) -> bool:
    return bool(x._backward_hooks)


def hooks_of(x: torch.Tensor) -> Hooks:
    """Return the dict that holds the hooks of `x`, also those that are registered later. It outlives `x`."""
    with without_subclass_functions():
        x.register_hook(lambda _: None).remove()
        return x._backward_hooks  # type: ignore[return-value]


def hooks_at(edge: Edge) -> Hooks:
    """Return a dict of tensor hooks for an edge, whose tensor may be gone. Only its place among results counts."""
    node, number = edge
    if hasattr(node, "variable"):  # a leaf's node calls the leaf's own hooks
        return hooks_of(node.variable)
    with torch.inference_mode(False):
        stand_in = torch.empty(number + 1, device="cpu", requires_grad=True).unbind()[number]
    stand_in._backward_hooks = hooks = OrderedDict()  # type: ignore[var-annotated]
    node._register_hook_dict(stand_in)
    return hooks


def pass_on_missing_gradients(node: Any) -> None:
    """Make a node that gets no gradient give none, as eager ops do. A compiled one would take zeros instead."""
    node.register_prehook(_drop_results_of_nothing)


def _drop_results_of_nothing(grads: Sequence[torch.Tensor | None]) -> None:
    def drop(results: Sequence[Any], _: Any) -> tuple[None, ...]:
        handle.remove()
        return (None,) * len(results)

    if all(grad is None for grad in grads):  # a node with such a hook holds its gradients until it ends
        handle = torch._C._current_autograd_node().register_hook(drop)


def note_hook(x: torch.Tensor) -> None:
    """Tell `is_plain_view` that `x` has a hook. That outlives `x`, in a node that does not show it."""
    if (node := edge_of(x)[0]) is not None:
        node.metadata["has hook"] = True


def is_plain_view(x: torch.Tensor, other: torch.Tensor) -> bool:
    """Return whether `x` is `other`, or was made of it by views alone, with no hook and no autograd function."""
    if x is other:
        return True
    is_base = x._base is other
    if not (is_base or (x._base is not None and x._base is other._base)) or x._backward_hooks:
        return False
    try:
        edge, end = edge_of(x), edge_of(other)
    except RuntimeError:  # autograd refuses some views once their base has been written
        return is_base
    while (node := edge[0]) is not None and edge != end:
        if hasattr(node, "_forward_cls") or "has hook" in node.metadata:
            return False
        edge = node.next_functions[0] if node.next_functions else (None, 0)
    return is_base or edge[0] is not None


def as_plain_view(x: torch.Tensor) -> torch.Tensor:
    """Let a view that an autograd function has returned follow writes to its base, as any other view does."""
    torch._C._autograd._set_creation_meta(x, torch._C._autograd.CreationMeta.DEFAULT)  # type: ignore[attr-defined]
    return x


def backward_would_raise(outputs: Sequence[torch.Tensor]) -> bool:
    """Return whether a backward from these fakes needs a tensor written since, or a missing derivative."""
    pending, seen = [edge_of(x)[0] for x in outputs if not hides_its_history(x)], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (each for each, _ in node.next_functions)
            try:
                for name in _saved_by(type(node)):  # type: ignore[arg-type]
                    getattr(node, name)
                if type(node).__name__ == "CopySlices":  # it hides the node of a write to a view, but runs it
                    like = node._input_metadata[0]
                    with outputs[0].fake_mode, torch.no_grad():  # type: ignore[attr-defined]
                        node(outputs[0].new_empty(like.shape, dtype=like.dtype))
            except RuntimeError as error:
                if "modified by an inplace operation" in str(error):
                    return True
    return any(type(node).__name__ == "NotImplemented" for node in seen)


@functools.cache
def _saved_by(node_type: type) -> list[str]:
    """Name the saved tensors of a built-in node. Unlike its saved numbers, each has a raw form too."""
    names = dir(node_type)
    return [name for name in names if name.startswith("_saved_") and f"_raw{name}" in names]


def replay_view(view: torch.Tensor, base: torch.Tensor, new_base: torch.Tensor) -> torch.Tensor:
    """Return the same view of `new_base`, if autograd tracks `view` as one of `base`. Otherwise return `view`."""
    return view._view_func_unsafe(new_base) if view._base is base and view.requires_grad else view  # type: ignore[attr-defined]


def norms(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return each tensor's 1-norm, in one kernel launch where they are alike."""
    return torch._foreach_norm(tensors, 1) if tensors else []


def allowing_nan(allows: bool) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which, if `allows`, anomaly detection does not look for NaN."""
    is_needed = allows and torch.is_anomaly_enabled()
    return torch.autograd.set_detect_anomaly(True, check_nan=False) if is_needed else contextlib.nullcontext()
