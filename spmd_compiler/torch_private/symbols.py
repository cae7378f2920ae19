"""Symbolic sizes: those that Dynamo traces with, and our own, with which one program serves many sizes."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import pgo
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import ConstantSource
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type

from spmd_compiler.torch_private.dynamo import path_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
floor_divide = FloorDiv
_DIVISIONS = (FloorDiv, Mod, PythonMod, sympy.Mod)
_MARKS = {f"_dynamo_{name}" for name in ("dynamic_indices", "weak_dynamic_indices", "static_indices", "dynamic_range")}
_MARKS |= {"_has_dynamo_dim_marking"}
_PRINTER = PythonPrinter()


def expression_of(value: Any) -> Any:
    """Return a number, symbolic or not, as a sympy expression."""
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


@functools.lru_cache(1 << 12)
def as_python(expression: Any) -> str:
    return _PRINTER.doprint(expression)


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    """Compute what `as_python` has written. The values may be integers or SymInts."""
    return eval(_compiled(formula), SYMPY_INTERP, values)


@functools.lru_cache(1 << 14)
def _compiled(formula: str) -> Any:
    return compile(formula, "<formula>", "eval")


def period_of(expression: Any, symbol: Any) -> int:
    """Return a step of the symbol that changes no remainder in the expression."""
    if symbol not in expression.free_symbols:
        return 1
    inner = math.lcm(*(period_of(each, symbol) for each in expression.args))
    is_division = isinstance(expression, _DIVISIONS) and expression.args[1].is_Integer
    return inner * abs(int(expression.args[1])) if is_division else inner


# Dynamo's


def equations_of(size: Any) -> list[Any]:
    """List the equations among the guards of the graph that this size is from."""
    return [guard.expr for guard in size.node.shape_env.guards if isinstance(guard.expr, sympy.Eq)]


def float_symbols(values: Iterable[Any]) -> set[str]:
    """Name the Python floats that Dynamo has made inputs of a graph with these traced values."""
    numbers: list[Any] = [value for value in values if isinstance(value, SYMBOLIC)]
    found = (symbol for number in numbers for symbol in number.node._expr.free_symbols)
    return {str(symbol) for symbol in found if symbol_is_type(symbol, SymT.FLOAT)}


def make_constant(name: str) -> bool:
    """Have Dynamo's next trace take this float for a constant. Return whether it had not been told so before."""
    is_new = not TensorifyState.should_specialize(name)
    TensorifyState.specialize(name)
    return is_new


def let_vary(placeholder: fx.Node, dims: Collection[int]) -> bool:
    """If one of these dimensions of an input has changed, have Dynamo take all for changed. Return whether that is new.

    An input that the user has marked is left as it is.
    """
    if not ((argument := placeholder.meta.get("grapharg")) and may_vary_sizes()) or _marks_of(argument.example):
        return False
    # Adding nothing to Dynamo's record of an input returns that record.
    entry = pgo.update_automatic_dynamic(
        InstructionTranslator.current_tx(), path_of(argument.source), pgo.FrameStateSizeEntry()
    )
    if not isinstance(entry.size, tuple) or len({*map(entry.is_size_dynamic, dims)}) < 2:
        return False
    entry.size = tuple(pgo.auto_dynamic if dim in dims else size for dim, size in enumerate(entry.size))
    return True


def trace_again() -> NoReturn:
    raise TensorifyScalarRestartAnalysis  # unlike a plain restart, it lets the new trace differ from the old


def may_vary_sizes() -> bool:
    """In a backend, return False if `torch.compile` was given `dynamic=False`."""
    return torch._dynamo.config.automatic_dynamic_shapes


def copy_marks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy what `mark_dynamic` and its like have noted on a tensor."""
    vars(target).update(_marks_of(source))


def _marks_of(x: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name in _MARKS}


# Our own


class Symbols:
    """Makes symbolic integers, and fake tensors that have them as sizes."""

    def __init__(self) -> None:
        self.env, self._count = ShapeEnv(), 0
        self.mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True, shape_env=self.env)

    def new(self, hint: int, is_size: bool) -> torch.SymInt:
        """Make an integer whose value is `hint` for now. One that `is_size` is never 0 or 1."""
        source, self._count = ConstantSource(f"number_{self._count}"), self._count + 1
        make = self.env.create_symbol if is_size else self.env.create_unspecified_symbol
        return self.of(make(hint, source, DimDynamic.DYNAMIC), hint, source)

    def of(self, expression: Any, hint: int, source: Any = None) -> Any:
        return self.env.create_symintnode(expression, hint=hint, source=source)

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        with self.mode, enable_python_dispatcher(), self.env.suppress_guards():
            yield

    def guards(self, integers: Sequence[torch.SymInt]) -> Callable[[Sequence[int]], bool]:
        """Return a test of whether other values of these integers meet all that has been assumed of them so far."""
        code = self.env.produce_guards_expression(list(integers))
        return lambda values: not code or evaluate(code, {"L": {f"t{at}": x for at, x in enumerate(values)}})


@functools.cache
def variable_arguments(op: Any) -> frozenset[int | str]:
    """Return the positions and names of an op's arguments that may be symbolic integers."""
    arguments = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else ()
    return frozenset(name for at, x in enumerate(arguments) if _takes_symbols(x.real_type) for name in (at, x.name))


def _takes_symbols(kind: Any) -> bool:
    return kind.kind() in ("SymIntType", "NumberType", "TensorType") or any(map(_takes_symbols, kind.containedTypes()))
