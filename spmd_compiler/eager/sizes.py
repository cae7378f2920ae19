"""The sizes that Dynamo has left symbolic in a graph, as it does once they have changed or been marked.

Plans need integers. So Dynamo traces such a graph once, and we plan it again for each size that a call brings.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.values import Geometry
from spmd_compiler.torch_private import dynamo, pytree, subclasses, symbols, tracing

Values = tuple[int, ...]  # of a graph's symbols
UNUSED = 2  # stands for an integer input whose value has been written into the graph
MAX_PERIOD = 1 << 10


def can_stay_symbolic(module: fx.GraphModule) -> bool:
    """Return whether a Dynamo graph has symbolic sizes, and no other symbols: none from values, and no floats.

    Only a compile inside Dynamo can handle a float that is an input, so Dynamo first traces again without those. It
    also does if only some sides of an image or a volume have changed, since the others would each cost a compile later.
    """
    values = list(_traced_values(module))
    sizes = (size for x in values if isinstance(x, torch.Tensor) for size in x.shape)
    if not any(symbols.expression_of(size).free_symbols for size in sizes) or any(
        map(subclasses.depends_on_data, values)
    ):
        return False
    floats = symbols.float_symbols(values)
    inputs = [(node, dynamo.traced_value(node)) for node in module.graph.find_nodes(op="placeholder")]
    images = [(node, x) for node, x in inputs if isinstance(x, torch.Tensor) and x.ndim > 3]
    changes = [symbols.let_vary(node, range(2, x.ndim)) for node, x in images] + list(
        map(symbols.make_constant, floats)
    )
    if any(changes):
        symbols.trace_again()
    return not floats


def has_symbols(module: fx.GraphModule) -> bool:
    return any(isinstance(number, symbols.SYMBOLIC) for x in _traced_values(module) for number in _numbers_of(x))


def specialize_all(module: fx.GraphModule) -> None:
    """Guard on the value of each symbolic integer among the inputs."""
    for x in map(dynamo.traced_value, module.graph.find_nodes(op="placeholder")):
        for number in _numbers_of(x):
            if isinstance(number, torch.SymInt) and symbols.expression_of(number).free_symbols:
                tracing.specialize(number)


def _traced_values(module: fx.GraphModule) -> Iterator[Any]:
    return (x for node in dynamo.nodes_in(module) for x in pytree.tree_leaves(dynamo.traced_value(node)))


def _numbers_of(x: Any) -> tuple[Any, ...]:
    if not isinstance(x, torch.Tensor):
        return (x,)
    return (*x.shape, *x.stride(), x.storage_offset()) if x.layout is torch.strided else tuple(x.shape)


class Sizes:
    """The symbols of a Dynamo graph, if it has any. Make it once nothing will guard on them any more."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._inputs = list(map(dynamo.traced_value, module.graph.find_nodes(op="placeholder")))
        found: dict[Any, tuple[int, int]] = {}
        for at, x in sorted(enumerate(self._inputs), key=lambda pair: torch.is_tensor(pair[1])):  # integers are quicker
            for place, number in enumerate(_numbers_of(x)):
                if isinstance(number, torch.SymInt) and (symbol := symbols.expression_of(number)).is_Symbol:
                    found.setdefault(symbol, (at, place))
        self._symbols, self._places = list(found), list(found.values())
        self._names = {symbol: str(symbol) for symbol in found}
        self._integers = [at for at, x in enumerate(self._inputs) if isinstance(x, torch.SymInt)] if found else []

    def __bool__(self) -> bool:
        return bool(self._symbols)

    def values_in(self, args: Sequence[Any]) -> Values:
        return tuple(tracing.size_hint(_numbers_of(args[at])[place]) for at, place in self._places)

    def evaluate(self, number: Any, values: Values) -> Any:
        if not isinstance(number, symbols.SYMBOLIC):
            return number
        if not (expression := symbols.expression_of(number)).free_symbols <= self._names.keys():
            return tracing.size_hint(number) if isinstance(number, torch.SymInt) else number
        return symbols.evaluate(symbols.as_python(expression), dict(zip(self._names.values(), values)))

    def geometry(self, x: torch.Tensor, values: Values) -> Geometry:
        shape, strides = (tuple(self.evaluate(size, values) for size in each) for each in (x.shape, x.stride()))
        return Geometry(shape, strides, 0, x.dtype, x.device)

    def inputs_at(self, values: Values, args: Sequence[Any]) -> list[Any]:
        """Return `args` with the geometry that each tensor has at these sizes in its place."""
        return [self.geometry(x, values) if torch.is_tensor(x) else arg for x, arg in zip(self._inputs, args)]

    def run(self, compiled: Callable[..., Any], numbers: dict[int, Any], *args: Any) -> Any:
        """Run a graph that `specialize` has changed and returned these numbers for."""
        if not self:
            return compiled(*args)
        return [numbers.get(at, x) for at, x in enumerate(compiled(*self.without_integers(args)))]

    def without_integers(self, args: Sequence[Any]) -> list[Any]:
        given = list(args)
        for at in self._integers:
            given[at] = UNUSED
        return given

    def specialize(self, module: fx.GraphModule, values: Values) -> dict[int, Any]:
        """Write the values into a copy of the graph. It then returns None for each number, and this returns those."""
        if not self:
            return {}
        inputs, outputs = module.graph.find_nodes(op="placeholder"), ir.outputs_of(module.graph)
        traced = [dynamo.traced_value(x) if isinstance(x, fx.Node) else None for x in outputs]
        numbers = {at: self.evaluate(x, values) for at, x in enumerate(traced) if isinstance(x, symbols.SYMBOLIC)}
        module.graph.output_node().args = (tuple(None if at in numbers else x for at, x in enumerate(outputs)),)
        constants = {inputs[at]: self.evaluate(self._inputs[at], values) for at in self._integers}
        for user in {user: None for node in constants for user in node.users}:
            user.args, user.kwargs = ir.map_arguments(user, lambda x: constants.get(x, x))
        module.recompile()
        return numbers

    def others(self, values: Values, mesh: Sequence[int]) -> Iterator[list[Values]]:
        """Propose groups of other sizes, from whose plans one can tell which integers follow which size.

        First each symbol grows by another multiple of the strides that divide it, so that the plan keeps its form, and
        then by a little more, for other remainders. Where that changes the form, all grow by one factor, which keeps
        their ratios. Last, each grows alone.
        """
        sizes = [
            size for x in _traced_values(self._module) for size in _numbers_of(x) if isinstance(size, torch.SymInt)
        ]
        equations = symbols.equations_of(sizes[0])
        expressions = {*map(symbols.expression_of, sizes), *equations}
        periods = [math.lcm(*(symbols.period_of(each, symbol) for each in expressions)) for symbol in self._symbols]
        periods = [min(period, MAX_PERIOD) for period in periods]
        growths = [period * math.lcm(*mesh) * int(sympy.prime(at + 2)) for at, period in enumerate(periods)]
        grown = list(map(operator.add, values, growths))
        uneven = list(map(operator.add, grown, periods))

        def is_valid(candidate: Sequence[int]) -> bool:
            return all(each.xreplace(dict(zip(self._symbols, candidate))) != sympy.false for each in equations)

        if is_valid(grown):
            shifted = list(grown)
            for at in range(len(shifted)):
                shifted[at] += is_valid([*shifted[:at], shifted[at] + 1, *shifted[at + 1 :]])
            yield list(dict.fromkeys(map(tuple, filter(is_valid, (grown, uneven, shifted)))))
        yield list(filter(is_valid, (tuple(factor * value for value in values) for factor in (3, 5))))
        if len(values) > 1:
            yield list(filter(is_valid, ((*values[:at], value, *values[at + 1 :]) for at, value in enumerate(grown))))
