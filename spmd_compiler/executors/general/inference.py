"""Writes each integer of a rank's graph in terms of a few symbols, from its values in some samples.

    samples:  x: [1, 8, 40, 36]   slice(x, 3, 35, 36)   view(..., [320])        n0 = x.shape[2], n1 = x.shape[3]
              x: [1, 8, 52, 50]   slice(x, 3, 49, 50)   view(..., [416])        slice(x, 3, n1 - 1, n1)   view([8*n0])

Integers with equal values in all samples get one expression. A result's size is what the op's fake kernel says. An
argument is sought among the sizes known so far, and otherwise becomes a symbol. Where two ways lead to one size, as
at a skip connection, the equation removes a symbol or shows that one is a multiple. Few symbols and no divisions are
what lets Inductor fuse loops and compile quickly.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.executors.general.samples import Numbers, Sample, map_numbers, tensors_of
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.torch_private import autograd, pytree, symbols

Values = tuple[int, ...]  # of one integer, in each sample
MAX_MULTIPLE = 256
RANGES = (torch.ops.aten.slice.Tensor, torch.ops.aten.arange.start, torch.ops.aten.arange.start_step)


class Symbol(NamedTuple):
    """The integer at `place` is `step * symbol + offset`."""

    place: int
    step: int
    offset: int
    is_size: bool  # whether it is 2 or more
    hint: int  # its value in the sample that Inductor tunes the program for


def infer(sample: Sample, others: Sequence[Numbers]) -> tuple[list[Symbol], list[int | str]]:
    """Return the symbols, and each of the sample's integers as a constant or as Python in `n0`, `n1` and so on."""
    inference = _Inference(sample, others)
    expressions = {values: inference.define(values) for values in inference.values if _varies(values)}
    used = set().union(*(each.free_symbols for each in expressions.values()))
    kept = [symbol for symbol in inference.symbols if symbol in used]
    names = {symbol: sympy.Symbol(f"n{at}", **symbol.assumptions0) for at, symbol in enumerate(kept)}
    written = {values: symbols.as_python(each.xreplace(names)) for values, each in expressions.items()}
    return [inference.symbols[each][0] for each in kept], [written.get(each, each[0]) for each in inference.values]


def _varies(values: Values) -> bool:
    return len(set(values)) > 1


def _changes(values: Values) -> Values:
    return tuple(value - values[0] for value in values)


def _product(factors: Iterable[Values]) -> Values:
    return tuple(map(math.prod, zip(*factors)))


class _Inference:
    def __init__(self, sample: Sample, others: Sequence[Numbers]) -> None:
        self.sample, self.fakes = sample, symbols.Symbols()
        self.values: list[Values] = list(zip(sample.numbers.integers, *(each.integers for each in others)))
        self.places = {values: place for place, values in reversed(list(enumerate(self.values)))}
        self.known: dict[Values, Any] = {}
        self.symbols: dict[Any, tuple[Symbol, Values]] = {}
        self.solved: dict[Any, Any] = {}  # the symbols that are gone
        self.unsolved: list[Any] = []  # expressions that are 0
        self.seen: set[Any] = set()  # calls that have been run
        shapes = {tuple(self._at(shape)) for each in sample.places.values() for shape in each.shapes if shape}
        self.shapes_by_count = {_changes(_product(shape)): shape for shape in sorted(shapes, reverse=True)}
        for node, description in zip(sample.module.graph.find_nodes(op="placeholder"), sample.inputs):
            if not autograd.describes_tangent(description):  # whose sizes are those of an output
                self._add_input(node)
        for node in sample.module.graph.nodes:
            if node.op == "call_function":
                self._add_call(node)

    def _at(self, places: range) -> list[Values]:
        return self.values[places.start : places.stop]

    def _sizes(self, node: fx.Node) -> list[Values]:
        return [size for shape in self.sample.places[node].shapes for size in self._at(shape)]

    def _add_input(self, node: fx.Node) -> None:
        sizes = list(filter(_varies, self._sizes(node)))
        for size in sizes:
            self.define(size, is_near=True)
        for stride in self._at(self.sample.places[node].strides):
            self.define(stride, sizes, is_near=True)

    def _add_call(self, node: fx.Node) -> None:
        given, results = self._at(self.sample.places[node].arguments), self._sizes(node)
        near = list(dict.fromkeys(size for x in node.all_input_nodes for size in self._sizes(x) if _varies(size)))
        if not (near or any(map(_varies, given))):
            return
        for size in near:
            self.define(size)
        is_view = node.target in REGISTRY.reshapes and ir.is_tensor(node)
        for start, end in itertools.pairwise(given) if node.target in RANGES else ():
            self._add_range(start, end, results, near)
        for values in given:  # an offset may be a rank's, and then only seem to follow a size
            self.define(values, near, is_near=values not in results and not _counts_elements(node), divides=is_view)
        if is_view and near:
            old = math.prod(map(self.define, self._sizes(node.all_input_nodes[0])))
            if all(size in self.known or not _varies(size) for size in results):
                self._equate(old, math.prod(map(self.define, results)))
        are_new = (size not in near and not (is_view and size in given) for size in filter(_varies, results))
        if any(are_new):
            for size, expression in zip(results, self._traced_sizes(node)):
                if _varies(size):
                    self._equate(self.known.setdefault(size, expression.xreplace(self.solved)), expression)

    def _add_range(self, start: Values, end: Values, results: list[Values], near: list[Values]) -> None:
        """Derive one end of a range from its length, which is what later ops see."""
        if (length := tuple(map(operator.sub, end, start))) not in results or not (_varies(start) and _varies(end)):
            return
        if end in self.known and start not in self.known:
            self.known[start] = (self.known[end] - self.define(length, near)).xreplace(self.solved)
        elif end not in self.known:
            total = self.define(start, near, is_near=True) + self.define(length, near)
            self.known[end] = total.xreplace(self.solved)

    def _traced_sizes(self, node: fx.Node) -> list[Any]:
        """Run an op on fakes with symbolic sizes. Return those of its results, or nothing if that fails."""
        given = self._at(self.sample.places[node].arguments)
        call = node.target, *given, *(tuple(self._sizes(x)) for x in node.all_input_nodes)
        if call in self.seen or not all(map(ir.is_tensor, node.all_input_nodes)):
            return []
        self.seen.add(call)
        arguments = iter(given)

        def integer(values: Values) -> Any:
            return self.fakes.of(self.define(values), values[0]) if _varies(values) else values[0]

        def operand(x: fx.Node) -> torch.Tensor:
            return torch.empty(
                list(map(integer, self._sizes(x))), dtype=(like := ir.value_of(x)).dtype, device=like.device
            )

        try:
            with self.fakes.unguarded():
                args, kwargs = map_numbers(node, lambda _: integer(next(arguments)), lambda number: number, operand)
                results = pytree.tree_leaves(node.target(*args, **kwargs))  # type: ignore[operator]
        except Exception:  # it may need other strides. Its sizes then become symbols, and the true trace relates them.
            return []
        tensors = [x for x in results if isinstance(x, torch.Tensor)]
        sizes = [symbols.expression_of(size) for x in tensors for size in x.shape]
        return sizes if [x.ndim for x in tensors] == [x.ndim for x in tensors_of(node)] else []

    # Finding an expression

    def define(self, values: Values, near: Sequence[Values] = (), is_near: bool = False, divides: bool = False) -> Any:
        """Return an integer's expression. If it is new, try the sizes `near` it, and unless `is_near` all others."""
        if not _varies(values):
            return sympy.Integer(values[0])
        if values not in self.known:
            found = self._shifted(values, near) or self._scaled(values, near, divides)
            if not (found or is_near):
                found = self._shifted(values, self.known) or self._counted(values)
            self.known[values] = found or self._new(
                Symbol(self.places[values], 1, 0, min(values) > 1, values[0]), values
            )
        return self.known[values]

    def _shifted(self, values: Values, candidates: Iterable[Values]) -> Any:
        """Find a known integer that differs by a constant."""
        changes = _changes(values)
        found = [each for each in candidates if each[1] - each[0] == changes[1] and _changes(each) == changes]
        best = min(found, key=lambda each: abs(each[0] - values[0]), default=None)
        return best and self.known[best] + (values[0] - best[0])

    def _scaled(self, values: Values, sizes: Sequence[Values], divides: bool) -> Any:
        """Find a product of sizes of which the integer is a multiple, or if `divides` a part."""
        for factors in (each for count in range(1, 5) for each in itertools.combinations(sizes[:6], count)):
            product = _product(factors)
            if 0 in product or len(ratios := set(map(Fraction, values, product))) > 1:
                continue
            if (ratio := ratios.pop()).denominator == 1 or divides:
                expression = ratio.numerator * math.prod(self.known[each] for each in factors)
                quotient = symbols.floor_divide(expression, sympy.Integer(ratio.denominator))
                self._equate(ratio.denominator * quotient, expression)
                return quotient.xreplace(self.solved)
        return None

    def _counted(self, values: Values) -> Any:
        """Find a tensor, maybe a later one, with about as many elements: a message is received before it is viewed."""
        if shape := self.shapes_by_count.get(_changes(values)):
            sizes = [self._shifted(size, self.known) if _varies(size) else size[0] for size in shape]
            if None not in sizes:
                return math.prod(sizes) + (values[0] - _product(shape)[0])
        return None

    def _new(self, symbol: Symbol, values: Values) -> Any:
        name = symbols.expression_of(self.fakes.new(symbol.hint, symbol.is_size))
        self.symbols[name] = symbol, values
        return name

    # Solving equations

    def _equate(self, one: Any, other: Any) -> None:
        if one == other or (zero := sympy.expand((one - other).xreplace(self.solved))) == 0 or zero in self.unsolved:
            return
        if not (solution := self._eliminated(zero) or self._as_multiple(zero)):
            self.unsolved.append(zero)
            return
        self.known = {values: each.xreplace(solution) for values, each in self.known.items()}
        self.solved = {symbol: each.xreplace(solution) for symbol, each in self.solved.items()} | solution
        pending, self.unsolved = self.unsolved, []
        for each in pending:
            self._equate(each, 0)

    def _eliminated(self, zero: Any) -> dict[Any, Any] | None:
        """Solve for the latest symbol that stands alone."""
        for symbol in (each for each in reversed(self.symbols) if each in zero.free_symbols):
            rest, term = zero.as_independent(symbol, as_Add=True)
            if (factor := term / symbol).is_Integer and (solution := sympy.expand(-rest / factor)).is_integer:
                return {symbol: solution} if solution.free_symbols else None
        return None

    def _as_multiple(self, zero: Any) -> dict[Any, Any] | None:
        """Solve an equation in one symbol that holds for one remainder alone."""
        if len(zero.free_symbols) != 1:
            return None
        (name,), formula = zero.free_symbols, symbols.as_python(zero)
        old, values = self.symbols[name]
        steps = [
            step for step in range(1, MAX_MULTIPLE + 1) if not symbols.evaluate(formula, {str(name): values[0] + step})
        ]
        if not steps or (step := steps[0]) == 1 or steps != list(range(step, MAX_MULTIPLE + 1, step)):
            return None
        if len(remainders := {value % step for value in values}) > 1:
            return None
        remainder, quotients = remainders.pop(), tuple(value // step for value in values)
        symbol = Symbol(old.place, old.step * step, old.offset + old.step * remainder, min(quotients) > 1, quotients[0])
        return {name: step * self._new(symbol, quotients) + remainder}


def _counts_elements(node: fx.Node) -> bool:
    """Tell whether the op's integers count elements, as a collective's do."""
    return getattr(node.target, "namespace", "") == "spmd"
