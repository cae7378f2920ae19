"""Access to AOTAutograd's joint graph, which holds the forward and the backward together."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import descriptors, functional_utils
from torch._functorch.partitioners import default_partition, must_recompute
from torch.fx._lazy_graph_module import _LazyGraphModule

from spmd_compiler.torch_private.schemas import Decompositions


def is_root_graph(graph: fx.Graph) -> bool:
    """Return whether this is the model's own graph. Inductor also runs passes on the branches of control flow ops."""
    return "desc" in graph.output_node().meta


def input_index(placeholder: fx.Node) -> int | None:
    """Return the position of a joint graph's placeholder among the inputs of the Dynamo graph, if it is one."""
    description = placeholder.meta.get("desc")
    return described_input(getattr(description, "base_of", None) or getattr(description, "base", description))


def is_tangent(placeholder: fx.Node) -> bool:
    return describes_tangent(placeholder.meta.get("desc"))


def descriptions_of(graph: fx.Graph) -> tuple[list[Any], list[Any]]:
    """Return a hashable description of each input and each output of a joint graph. A missing gradient has None."""
    return [node.meta["desc"] for node in graph.find_nodes(op="placeholder")], list(graph.output_node().meta["desc"])


def describes_tangent(description: Any) -> bool:
    return isinstance(description, descriptors.TangentAOTInput)


def described_input(description: Any) -> int | None:
    """Return the position among the Dynamo graph's inputs of the one that is described, if it is one."""
    return description.idx if isinstance(description, descriptors.PlainAOTInput) else None


def described_output(description: Any) -> int | None:
    return description.idx if isinstance(description, descriptors.PlainAOTOutput) else None


def differentiated_inputs(graph: fx.Graph) -> dict[int, fx.Node]:
    """Map each output position that holds a gradient to the placeholder whose gradient it is."""
    placeholders = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    descriptions = graph.output_node().meta.get("desc") or ()
    return {
        position: placeholders[description.grad_of]
        for position, description in enumerate(descriptions)
        if isinstance(description, descriptors.GradAOTOutput)
    }


def inputs_written_afterwards(graph: fx.Graph) -> list[fx.Node]:
    """List the mutated placeholders whose new values the graph returns, for AOTAutograd to copy into them."""
    descriptions = graph.output_node().meta.get("desc") or ()
    written = {each.mutated_input for each in descriptions if isinstance(each, descriptors.InputMutationAOTOutput)}
    return [node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc") in written]


def has_visible_write(x: torch.Tensor) -> bool:
    """Tell whether the function that AOTAutograd is tracing has written `x` so that its version counts it."""
    is_written = functional_utils.is_fun(x) and functional_utils.has_data_mutation(x)
    return is_written and not functional_utils.are_all_mutations_hidden_from_autograd(x)


def is_written_only_without_grad(x: torch.Tensor) -> bool:
    return functional_utils.are_all_mutations_under_no_grad_or_inference_mode(x)


def output_numbers(graph: fx.Graph) -> list[int | None]:
    """List, for each output of the joint graph, its position among the Dynamo graph's outputs, or None."""
    return list(map(described_output, graph.output_node().meta["desc"]))


def retracing() -> contextlib.AbstractContextManager[Any]:
    """Turn AOTAutograd's caches off, so that it traces again and our passes run."""
    return torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def checkpoint_of(node: fx.Node) -> int | None:
    """Return the id of the user's activation checkpoint that drops this value, if any does."""
    return node.meta.get("ac_graph_id", 0) if must_recompute(node) else None


def with_joint_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    decompositions: Decompositions,
    receive: Callable[[fx.GraphModule], tuple[Callable[..., Any], Callable[..., Any]]],
) -> Callable[..., Any]:
    """Run AOTAutograd without Inductor. `receive` turns the joint graph into a forward and a backward function.

    The forward maps the primals to the outputs, and the backward maps the tangents to the gradients. They must keep
    any saved tensors themselves: AOTAutograd gets only empty placeholders for those.
    """
    halves: list[Callable[..., Any]] = []
    saved = 0

    def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **_: Any) -> Any:
        nonlocal saved
        halves.extend(receive(copy_module(joint)))
        for node in joint.graph.nodes:
            node.meta.pop("recompute", None)
        forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs)
        saved = len(forward.graph.output_node().args[0]) - num_fwd_outputs  # type: ignore[arg-type]
        return forward, backward

    def boxed(function: Callable[[list[Any]], Any]) -> Any:
        function._boxed_call = True  # type: ignore[attr-defined]
        return function

    def inference(joint: fx.GraphModule, _: Any) -> Any:
        forward = receive(copy_module(joint))[0]
        return boxed(lambda primals: forward(*primals))

    with torch._functorch.config.patch(enable_autograd_cache=False, donated_buffer=False):
        return aot_autograd(
            fw_compiler=lambda *_: boxed(
                lambda primals: [*halves[0](*primals), *(torch.empty(0) for _ in range(saved))]
            ),
            bw_compiler=lambda *_: boxed(lambda arguments: halves[1](*arguments[saved:])),
            inference_compiler=inference,
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )(module, examples)


def copy_module(module: fx.GraphModule) -> fx.GraphModule:
    """Copy a graph module so that it can be changed freely. Fake values and constants are shared."""
    graph = fx.Graph()
    output = graph.output(graph.graph_copy(module.graph, {}))
    output.meta.update(module.graph.output_node().meta)
    return _LazyGraphModule(module, graph)
