"""What a general program is for: the numbers of the samples that it serves, and what each of those passes to it."""

from __future__ import annotations

import base64
import dataclasses
import functools
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spmd_compiler.executors.general.inference import Symbol, infer
from spmd_compiler.executors.general.samples import Numbers, Sample, tensors_of
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.planner import cache
from spmd_compiler.torch_private import autograd, symbols, tracing

Formula = int | str


@dataclass(frozen=True)
class Arguments:
    """What one sample passes to its general program, beside the graph's own inputs."""

    integers: list[int]  # the values of the symbols
    tensors: list[torch.Tensor]  # the floats that vary, as one tensor if there are any, and then the tables that do

    def to_json(self) -> list[Any]:
        torch.save(self.tensors, file := io.BytesIO())
        return [self.integers, base64.b64encode(file.getvalue()).decode()]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Arguments:
        with tracing.real_tensors(), torch.inference_mode(False):
            return cls(fields[0], torch.load(io.BytesIO(base64.b64decode(fields[1])), weights_only=True))


@dataclass(frozen=True)
class Formulas:
    structure: str
    symbols: list[Symbol]
    integers: list[Formula]
    floats: list[str | None]  # the `repr` of each, or None if it varies
    tables: list[str | None]  # the digest of each, or None if it varies
    # The shapes of the tensors that enter and leave the program, by position. Inputs have strides, outputs an order.
    inputs: list[tuple[int, list[Formula], list[Formula]]]
    outputs: list[tuple[int, list[Formula], tuple[int, ...]]]
    table_shapes: list[list[Formula]]  # of those that vary

    @classmethod
    def of(cls, sample: Sample, others: Sequence[Numbers]) -> Formulas:
        """Find formulas that hold for the sample, and for the numbers of others with its structure."""
        (found, integers), graph, everyone = infer(sample, others), sample.module.graph, [sample.numbers, *others]
        floats = list(map(_if_equal, zip(*(map(repr, each.floats) for each in everyone))))
        tables = list(map(_if_equal, zip(*(map(_table_digest, each.tables) for each in everyone))))

        def shape(node: fx.Node) -> list[Formula]:
            return [integers[place] for place in sample.places[node].shapes[0]]

        given = zip(map(autograd.described_input, sample.inputs), graph.find_nodes(op="placeholder"))
        returned = zip(map(autograd.described_output, sample.outputs), graph.output_node().args[0])  # type: ignore[arg-type]
        inputs = [
            (at, shape(node), [integers[place] for place in sample.places[node].strides])
            for at, node in given
            if at is not None and tensors_of(node)
        ]
        outputs = [
            (at, shape(node), dim_order(tensors_of(node)[0]))
            for at, node in returned
            if at is not None and isinstance(node, fx.Node)
        ]
        constants = [node for node in graph.nodes if node.op == "get_attr" and tensors_of(node)]
        table_shapes = [shape(node) for node, digest in zip(constants, tables, strict=True) if digest is None]
        return cls(sample.structure, found, integers, floats, tables, inputs, outputs, table_shapes)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Formulas:
        return cls(**{**fields, "symbols": [Symbol(*each) for each in fields["symbols"]]})

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    @functools.cached_property
    def name(self) -> str:
        return f"programs/{self.structure}/{cache.digest(self.symbols, self.integers, self.floats, self.tables)}"

    def evaluator(self, integers: Sequence[Any]) -> Any:
        """Return a function that computes a formula from these values of the symbols, which may be SymInts."""
        values = {f"n{at}": value for at, value in enumerate(integers)}
        return functools.cache(lambda each: each if isinstance(each, int) else symbols.evaluate(each, values))

    def arguments(self, numbers: Numbers, device: torch.device) -> Arguments | None:
        """Return what a sample of this structure passes, or None unless the formulas give all of its numbers."""
        integers = [(numbers.integers[each.place] - each.offset) // each.step for each in self.symbols]
        if any(each.is_size and value < 2 for each, value in zip(self.symbols, integers)):
            return None
        if list(map(self.evaluator(integers), self.integers)) != numbers.integers:
            return None
        floats, tables = list(zip(self.floats, numbers.floats)), list(zip(self.tables, numbers.tables))
        if any(fixed not in (None, repr(own)) for fixed, own in floats):
            return None
        if any(fixed and fixed != _table_digest(own) for fixed, own in tables):
            return None
        with tracing.real_tensors(), torch.inference_mode(False):
            varying = [own for fixed, own in floats if fixed is None]
            tensors = [torch.tensor(varying, dtype=torch.float64, device=device)] if varying else []
            tensors += [own.clone(memory_format=torch.contiguous_format) for fixed, own in tables if fixed is None]
        return Arguments(integers, tensors)


def _if_equal(values: Sequence[str]) -> str | None:
    return values[0] if len(set(values)) == 1 else None


def _table_digest(table: torch.Tensor) -> str:
    return cache.digest(table.shape, cache.tensor_digest(table))
