"""Gives a forward that runs again op by op the random numbers that its compiled graph drew.

Those are hashes of one seed and a position in one sequence (rules/builtin/randomness.py). So the seed is drawn again
from the generator's old state, and each op reads the part of the sequence that it had in the graph.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager import op_calls, tensor
from spmd_compiler.eager.executor import MeshExecutor
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.local import own_ops
from spmd_compiler.options.parse import Options
from spmd_compiler.passes.canonicalize import seed_random_ops
from spmd_compiler.planner import pipeline
from spmd_compiler.planner.joint_graphs import joint_graph_of
from spmd_compiler.rules.registry import is_random
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import node_meta, pytree, schemas, subclasses

aten = torch.ops.aten


class Draw(NamedTuple):
    """One `rand` of a graph's forward, to which all other random ops come down."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device  # whose seed it uses
    start: int


class NotRepeatable(Exception):
    """A graph's random numbers cannot be drawn again."""


def draws_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> dict[int, Draw]:
    """Trace a Dynamo graph, and return the draws that its forward uses, by their number among all that it makes."""
    with subclasses.as_at_top_level(), torch.enable_grad():
        fakes = subclasses.fakes_of(inputs, [torch.is_tensor(x) and x.requires_grad for x in inputs])
        with subclasses.tracing_context_of(fakes):
            graph = joint_graph_of(module, fakes, options).graph
    rands = [node for node in graph.nodes if is_random(node.target) and not node_meta.is_tagged_backward(node)]
    if any(node.target is not aten.rand.default for node in rands):
        raise NotRepeatable
    starts = seed_random_ops(graph)
    # Tracing has dropped the unused ones, but had named them all first: rand, rand_1 and so on.
    return {
        int(node.name.partition("_")[2] or 0): Draw(tuple(x.shape), x.dtype, x.device, starts[node])
        for node, x in zip(rands, map(ir.value_of, rands))
        if node in starts
    }


class SameNumbers(subclasses.TorchDispatchMode):
    """Decomposes random ops as tracing does, and serves each `rand` from `draws`."""

    def __init__(self, draws: dict[int, Draw], ranks: MeshExecutor) -> None:
        super().__init__()
        self.remaining, self.numbers, self.ranks = dict(draws), itertools.count(), ranks
        self.decompositions = pipeline.decompositions(ranks.executor.options)
        self.decomposing: list[Any] = []
        devices = dict.fromkeys(each.device for each in draws.values())
        self.seeds = {device: ranks.gather(self._run(own_ops.seed, device).spmd_value) for device in devices}

    def _run(self, op: Any, *args: Any) -> Sharded:
        call, operands = op_calls.separate_tensors(op, args, {})
        return Sharded(self.ranks.apply(call, [*operands]))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_random(op):
            return op(*args, **kwargs or {})
        if op is aten.rand.default and not getattr((kwargs or {}).get("dtype"), "is_complex", False):
            return self._rand(*args, **kwargs or {})
        if op in self.decomposing:  # a decomposition asks for the op's own strides
            args = pytree.tree_map_only(torch.Tensor, _without_data, args)
            return op(*args, **{name: "meta" if name == "device" else x for name, x in (kwargs or {}).items()})
        self.decomposing.append(op)
        with self:
            result = self._decomposed(op, args, kwargs or {})
        self.decomposing.pop()
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if operands and not any(isinstance(x, Sharded) for x in operands):  # autograd expects a plain result
            return pytree.tree_map_only(Sharded, tensor.whole, result)
        return result

    def _decomposed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.bernoulli_.float:  # dispatch drops a default of 0.5, and the functional form has another
            args = args[0], schemas.bind(op, args, kwargs)["p"]
        if (name := op.overloadpacket.__name__).endswith("_"):  # tracing has seen its functional form
            function = getattr(aten, f"{name}functional", None) or getattr(aten, name[:-1])
            return args[0].copy_(function(*args, **kwargs))
        result = self.decompositions[op](*args, **kwargs) if op in self.decompositions else NotImplemented
        if result is NotImplemented:
            raise NotRepeatable
        return result

    def _rand(self, size: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> torch.Tensor:
        if (draw := self.remaining.pop(next(self.numbers), None)) is None:
            return torch.zeros((), dtype=dtype, device=device).expand(size)
        if draw[:2] != (tuple(size), dtype or torch.get_default_dtype()):
            raise NotRepeatable
        with subclasses.with_default_keys():
            numbers = self._run(own_ops.uniform, self.seeds[draw.device], draw.start, list(size), draw.dtype)
        part = numbers.spmd_value.base.part
        return (numbers if split_dims(part.layout) else part.tensor).to(device or "cpu")


def _without_data(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
