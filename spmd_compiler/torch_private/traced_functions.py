"""Runs as Python the autograd functions and checkpoints that Dynamo has traced.

Dynamo turns a `torch.autograd.Function` into two graphs, and switches gradients off in the backward one. A traced
checkpoint does not restore the random generators before it recomputes.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler.errors import SpmdError
from spmd_compiler.torch_private.dynamo import copy_dynamo_graph, graphs_in

# A backward's use of these decides its derivative, but does not show in its traced graph.
_LOST_NAMES = {"apply", "no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled", "inference_mode"}


def as_python(module: fx.GraphModule, is_random: Callable[[fx.GraphModule], bool]) -> fx.GraphModule:
    """Rewrite a Dynamo graph for running as Python, so that its derivatives are either right or refused."""
    if not any(_applications(each) or _checkpoints(each) for each in graphs_in(module)):
        return module
    copy = copy_dynamo_graph(module)
    for node in _checkpoints(copy):
        if is_random(getattr(copy, node.args[0].target)):  # type: ignore[union-attr, arg-type]
            node.target, node.kwargs = _call, {}
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, as_python(child, is_random))
    for node in _applications(copy):
        node.target = _applier(_refusal(node, getattr(copy, node.args[1].target)))  # type: ignore[union-attr, arg-type]
    copy.recompile()
    return copy


def _checkpoints(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.target is torch.ops.higher_order.tag_activation_checkpoint]


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _applications(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.target is torch.ops.higher_order.autograd_function_apply]


def _frames(node: fx.Node) -> Iterator[tuple[str, str, str]]:
    yield from re.findall(r'File "(.*)", line (\d+), in (.*)', node.stack_trace or "")


def _refusal(application: fx.Node, backward: fx.GraphModule) -> str:
    """Return the error message for `create_graph=True` if the traced backward has lost information, or else ""."""
    outer = list(_frames(application))
    called = {(file, name) for node in backward.graph.nodes for file, _, name in list(_frames(node))[len(outer) :]}
    codes = torch._guards.TracingContext.get().traced_code
    own = [code for code in codes if code.co_name == "backward" or (code.co_filename, code.co_name) in called]
    if not any(code.co_name == "forward" or _LOST_NAMES & set(code.co_names) for code in own):
        return ""
    place = "".join(f" at {file}:{line}" for file, line, _ in outer[-1:])
    return (
        f"create_graph=True meets a torch.autograd.Function{place}. A backward in its graph applies another Function "
        "or uses the grad mode, which Dynamo does not record. Make this call under "
        'torch.compiler.set_stance("force_eager"), which runs it op by op.'
    )


def _applier(refusal: str) -> Callable[..., Any]:
    def apply_function(forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **marks: Sequence[int]) -> Any:
        return _Traced.apply(forward, backward, marks, refusal, *args)

    return apply_function


class _InCallersGradMode(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if target is torch._C._set_grad_enabled else super().call_function(target, args, kwargs)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, marks: dict[str, Any], refusal: str, *args: Any) -> Any:
        with torch.no_grad():
            outputs, kept = forward(*args)
        listed = outputs if isinstance(outputs, tuple | list) else [outputs]
        ctx.mark_dirty(*(listed[at] for at in marks.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(listed[at] for at in marks["non_differentiable_idx"]))
        ctx.graph, ctx.refusal, ctx.places = backward, refusal, marks["saved_for_backward_idx"]
        ctx.attributes = {at: x for at, x in enumerate(kept) if at not in ctx.places}
        ctx.save_for_backward(*(kept[at] for at in ctx.places))
        return outputs

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> Any:
        if ctx.refusal and torch.is_grad_enabled():
            raise SpmdError(ctx.refusal)
        kept = ctx.attributes | dict(zip(ctx.places, ctx.saved_tensors))
        run = _InCallersGradMode(ctx.graph).run if torch.is_grad_enabled() else ctx.graph
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return None, None, None, None, *run(*grads, *(kept[at] for at in sorted(kept)))
