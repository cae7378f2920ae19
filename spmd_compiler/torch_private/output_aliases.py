"""Gives results their own memory again where Inductor has dropped the op that made it, such as `x + 0` or a clone."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

AN_INPUT = -1
_PASSING_ON = ("aten._unsafe_view.default", "spmd.keep.default")


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or str(node.target) in _PASSING_ON


def _down_to_base(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the node, what it is a view of, and so on. Inductor's passes leave the traced storages out of date."""
    yield node
    while _is_view(node):
        yield (node := node.all_input_nodes[0])


def _is_token(node: Any) -> bool:
    """Return whether this only orders ops with effects. The joint graph returns such tokens, and the forward none."""
    is_first = getattr(node, "target", None) is operator.getitem and node.args[1] == 0
    return is_first and node.args[0].target is torch.ops.higher_order.with_effects


def owners_of_outputs(graph: fx.Graph) -> list[int]:
    """Return for each output the position of the first one with the same memory, or `AN_INPUT`."""
    firsts = dict.fromkeys(graph.find_nodes(op="placeholder"), AN_INPUT)
    return [
        firsts.setdefault([*_down_to_base(node)][-1], at) if isinstance(node, fx.Node) else at
        for at, node in enumerate(x for x in tree_leaves(graph.output_node().args) if not _is_token(x))
    ]


def _is_view_of_complex(node: fx.Node) -> bool:
    """Return whether views lead to `node` from a tensor that the graph makes, through a complex one."""
    chain = list(_down_to_base(node))
    is_complex = any(isinstance(x := each.meta.get("val"), torch.Tensor) and x.is_complex() for each in chain)
    return is_complex and len(chain) > 1 and chain[-1].op != "placeholder"


def separate_outputs(forward: fx.Graph, before: Sequence[int]) -> None:
    """Copy each result that shares memory which it did not `before` Inductor's passes.

    Also copy one that is returned twice, since autograd would give neither a gradient if one has none. And copy one
    that ATen will make as a view, as it does for complex numbers, since autograd would refuse writes to it.
    """
    output: Any = forward.output_node()
    results, seen, owners = list(output.args[0]), set(), owners_of_outputs(forward)
    for at in output.meta.get("user_visible_output_idxs", ()):
        value = node.meta.get("val") if isinstance(node := results[at], fx.Node) else None
        has_lost_memory = before[at] == at != owners[at]
        if isinstance(value, torch.Tensor) and (has_lost_memory or node in seen or _is_view_of_complex(node)):
            # Ahead of the graph's writes to its inputs.
            last = forward.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
            with forward.inserting_after(last), value.fake_mode:  # type: ignore[attr-defined]
                results[at] = forward.call_function(torch.ops.aten.clone.default, (node,))
                results[at].meta["val"] = value.clone()
        seen.add(node)
    output.args = (type(output.args[0])(results),)
