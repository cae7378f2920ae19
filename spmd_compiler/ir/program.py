"""A joint forward and backward graph, with what the passes need to know of its inputs and outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from spmd_compiler.ir.nodes import result_values, step_of
from spmd_compiler.ir.records import WeightMessage, info
from spmd_compiler.ir.targets import reduce_bucket
from spmd_compiler.options.machines import Machine
from spmd_compiler.rules.strategies import StrategyCache
from spmd_compiler.sharding.placements import Layout, replicated, split_dims


@dataclass(frozen=True)
class IOLayout:
    """The layout of an input or output of which a rank holds only its shard."""

    layout: Layout
    local_value: torch.Tensor | None = None  # a fake of this rank's shard, if the graph was traced on a rank


@dataclass
class Program:
    """A joint forward and backward graph at global shapes. It is the same on every rank."""

    module: fx.GraphModule
    mesh: tuple[int, ...]
    cache: StrategyCache
    tangents: list[fx.Node]
    gradients: dict[int, fx.Node]  # by position in the output: the placeholder whose gradient stands there
    weights: set[fx.Node]  # placeholders of parameters, buffers and module attributes
    main: fx.Node | None
    machine: Machine
    input_names: dict[str, str]  # by placeholder, as the user would write them
    pins: dict[fx.Node, Layout] = field(default_factory=dict)  # values that are redistributed as soon as they exist
    input_layouts: dict[fx.Node, IOLayout] = field(default_factory=dict)  # of the placeholders that are sharded
    output_layouts: dict[int, IOLayout] = field(default_factory=dict)  # the same for outputs, by position
    written_afterwards: list[fx.Node] = field(default_factory=list)  # inputs that the user writes before the backward
    parameters: set[fx.Node] = field(default_factory=set)  # among the weights
    constant_indices: dict[fx.Node, torch.Tensor] = field(default_factory=dict)  # which the plan may read
    is_one_op: bool = False  # whether it is one eager op, so that a result may be a view of an operand
    gradient_dtype: torch.dtype | None = None  # the option of that name
    answers: dict[str, bool] = field(default_factory=dict)  # of `decide`, which may be given from another size

    def decide(self, question: str, node: fx.Node, answer: Callable[[], object]) -> bool:
        """Return the cost model's answer, unless one is given. Either answer must lead to a correct program."""
        while step := step_of(node):  # which messages there are, and so their names, depends on the size
            question, node = f"{question} {step.axis}", node.all_input_nodes[0]
        if (key := f"{question} {node.name}") not in self.answers:
            self.answers[key] = bool(answer())
        return self.answers[key]

    def input_layout(self, node: fx.Node) -> Layout:
        return self.input_layouts[node].layout if node in self.input_layouts else replicated(len(self.mesh))

    def output_layout(self, position: int) -> Layout:
        return self.output_layouts[position].layout if position in self.output_layouts else replicated(len(self.mesh))

    def narrow_sum_type(self, node: fx.Node) -> torch.dtype | None:
        """Return `gradient_dtype`, if the node sums gradients of weights that would otherwise be sent as float32."""
        if self.gradient_dtype and (node.target is reduce_bucket or info(node).weight_message is WeightMessage.SCATTER):
            dtype = result_values(node)[0].dtype
            return self.gradient_dtype if dtype.is_floating_point and dtype.itemsize <= 4 else None
        return None

    @property
    def sharded_parameters(self) -> set[fx.Node]:
        """The parameters that are sharded to save memory, and not as the sample that the program works on."""
        return {node for node in self.parameters if node is not self.main and split_dims(self.input_layout(node))}

    @property
    def written(self) -> set[fx.Node]:
        """The placeholders that a step changes."""
        writes = self.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        return {*self.written_afterwards, *(write.all_input_nodes[0] for write in writes)}

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def forward_outputs(self) -> int:
        """The number of the forward's outputs. After them comes a gradient, or None, for each input but tangents."""
        primals = len(self.graph.find_nodes(op="placeholder")) - len(self.tangents)
        return len(self.outputs) - primals * bool(self.gradients)

    @property
    def outputs(self) -> list[Any]:
        return outputs_of(self.graph)


def outputs_of(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]
