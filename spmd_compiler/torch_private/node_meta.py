"""Readers and writers of the entries that torch itself keeps in an FX node's `meta`."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

_TAGS = ("partitioner_tag", "recompute", "ac_graph_id")  # that the partitioner obeys

# The entries that say where a node came from, rather than what it computes.
_PROVENANCE = (
    "stack_trace",
    "nn_module_stack",
    "fwd_nn_module_stack",
    "source_fn_stack",
    "fwd_source_fn_stack",
    "seq_nr",
    *_TAGS,
    "custom",
)


def value_of(node: fx.Node) -> Any:
    """Return the node's fake result, at the shape that its graph was traced with, or None."""
    return node.meta.get("val")


def set_value(node: fx.Node, value: Any) -> None:
    node.meta["val"] = value


def copy_meta(node: fx.Node, source: fx.Node) -> None:
    node.meta = dict(source.meta)


def copy_provenance(node: fx.Node, source: fx.Node) -> None:
    node.meta.update({key: source.meta[key] for key in _PROVENANCE if key in source.meta})


def stack_trace(node: fx.Node) -> str:
    return node.meta.get("stack_trace") or ""


def innermost_module(node: fx.Node) -> str:
    """Return the path of the module that made the node, as Dynamo spells it: `L['self']._modules['stem']`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return list(stack.values())[-1][0] if stack else ""


def sequence_number(node: fx.Node) -> int | None:
    """Return autograd's sequence number, which an op of the forward shares with the ops of its backward."""
    return node.meta.get("seq_nr")


def undecomposed_op(node: fx.Node) -> object:
    return node.meta.get("original_aten")


def annotations_of(node: fx.Node) -> dict[str, Any]:
    """Return what `torch.fx.traceback.annotate` has put on the node."""
    return node.meta.get("custom") or {}


def is_tagged_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def tag_phase(node: fx.Node, backward: bool) -> None:
    node.meta["partitioner_tag"] = "is_backward" if backward else "is_forward"


def tag_forward_only(node: fx.Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_forward"


def tag_recomputed(node: fx.Node) -> None:
    node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)


def is_tagged_recomputed(node: fx.Node) -> bool:
    return node.meta.get("recompute") is CheckpointPolicy.MUST_RECOMPUTE


def drop_tags(node: fx.Node) -> None:
    node.meta = {key: value for key, value in node.meta.items() if key not in _TAGS}


def remember_tags(graph: fx.Graph) -> Callable[[], None]:
    """Return a function that restores the partitioner tags that the nodes have now."""
    tags = {node: {key: node.meta[key] for key in _TAGS if key in node.meta} for node in graph.nodes}

    def restore() -> None:
        for node, own in tags.items():
            node.meta = {key: value for key, value in node.meta.items() if key not in _TAGS} | own

    return restore


def tag_saved(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
