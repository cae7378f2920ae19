"""The one table of what the compiler knows about ops: rules, local implementations and decompositions.

A rule is a function that yields sharding options, mostly factors. It gets only the arguments that it names, from the
op's schema or from these:

    x             the first argument, if it is a tensor and no other has this name
    operands      every tensor argument, in order
    out           the result, or a tuple of them
    index_ranges  what the op's `index_range_finder` has found: pairs of a key and an `IndexRange`

Tensors arrive as `TensorSpec`s. The other arguments that a rule names make up its cache key, so a hit is never stale.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from spmd_compiler.local.memory_order import with_order_of
from spmd_compiler.rules.factors import ShardingOption
from spmd_compiler.sharding.index_ranges import IndexRange
from spmd_compiler.torch_private import schemas, tracing
from spmd_compiler.torch_private.schemas import Op

if TYPE_CHECKING:
    from spmd_compiler.local.local_op import LocalOp

Function = TypeVar("Function", bound=Callable[..., Any])
RangeFinder = Callable[[dict[str, Any]], Iterable[tuple[Hashable, IndexRange | None]]]


@dataclass(frozen=True)
class Rule:
    factors: Callable[..., Iterable[ShardingOption]]
    reads: tuple[str, ...]


@dataclass
class Registry:
    rules: dict[Op, Rule] = field(default_factory=dict)
    local: dict[Op, Callable[[LocalOp], Any]] = field(default_factory=dict)
    index_range_finders: dict[object, RangeFinder] = field(default_factory=dict)
    merges: dict[object, Callable[..., Any]] = field(default_factory=dict)
    rewrites: dict[Op, Callable[..., Any]] = field(default_factory=dict)
    eager_random_rewrites: dict[Op, Callable[..., Any]] = field(default_factory=dict)  # under `fallback_random`
    expansions: dict[object, Callable[..., Any]] = field(default_factory=dict)
    composites: dict[Op, Callable[..., Any] | None] = field(default_factory=dict)
    families: dict[object, Family] = field(default_factory=dict)
    reshapes: list[Op] = field(default_factory=list)  # ops that keep every element in its place in flat order
    by_tag: dict[torch.Tag, Rule] = field(default_factory=dict)
    user_rules: dict[str, str] = field(default_factory=dict)  # descriptions, for compile cache keys
    # For each user's op and each call of its halo function so far: a test that it still gives the same answer.
    halo_checks: dict[Op, dict[Hashable, Callable[[], bool]]] = field(default_factory=dict)
    _tables: dict[bool, tuple[list[Any], dict[Op, Callable[..., Any]]]] = field(default_factory=dict)

    @property
    def has_halo_functions(self) -> bool:
        """Return whether a user's rule has a halo function. What that reads is in no key, so no plan is cached."""
        return bool(self.halo_checks)

    def watch_user_rules(self) -> Callable[[], bool]:
        """Return a test that every user's rule, and every answer of a halo function, is still as it is now."""
        descriptions, rules = dict(self.user_rules), {op: self.rules[op] for op in self.halo_checks}
        # An answer that is outdated already was given for another graph.
        checks = [check for by_call in self.halo_checks.values() for check in by_call.values() if check()]
        return lambda: (
            descriptions.items() <= self.user_rules.items()
            and all(self.rules[op] is rule for op, rule in rules.items())
            and all(check() for check in checks)
        )

    def rule_for(self, op: object) -> Rule | None:
        if not isinstance(op, Op):
            return None
        return self.rules.get(op) or next((rule for tag, rule in self.by_tag.items() if tag in op.tags), None)

    def decompositions(self, eager_random: bool = False) -> dict[Op, Callable[..., Any]]:
        """Return what tracing applies: our rewrites, and torch's decomposition of every op that has no rule."""
        sources = [*self.rules, *self.by_tag, *self.rewrites.items(), *self.eager_random_rewrites.items()]
        if self._tables.get(eager_random, [None])[0] != sources:  # making a table takes longer than planning an op
            self._tables[eager_random] = sources, self._new_table(eager_random)
        return dict(self._tables[eager_random][1])

    def _new_table(self, eager_random: bool) -> dict[Op, Callable[..., Any]]:
        from_torch = schemas.torch_decompositions()
        table = {
            op: _unaliased(function, op)
            for op, function in from_torch.items()
            if is_random(op) or not self.rule_for(op)
        }
        table |= self.rewrites
        if eager_random:
            return {op: function for op, function in table.items() if not is_random(op)} | self.eager_random_rewrites
        return table


REGISTRY = Registry()


def is_random(op: object) -> bool:
    return isinstance(op, Op) and torch.Tag.nondeterministic_seeded in op.tags


def as_rule(function: Callable[..., Iterable[ShardingOption]]) -> Rule:
    return Rule(function, tuple(inspect.signature(function).parameters))


def _checked_rule(function: Callable[..., Iterable[ShardingOption]], op: Op) -> Rule:
    known = [*schemas.argument_names(op), "x", "operands", "out", "index_ranges"]
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in known and parameter.default is parameter.empty:
            raise TypeError(f"The rule {function.__name__} asks for {name!r}, but {op} has only {', '.join(known)}.")
    return as_rule(function)


def _registrar(
    table: dict[Any, Any], ops: Iterable[Any], family: Family | None = None, wrap: Any = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for op in schemas.functional_overloads(ops):
            table[op] = wrap(function, op) if wrap else function
            if family:
                REGISTRY.families.setdefault(op, family)
        return function

    return register


def _with_strides_of(function: Callable[..., Any], op: Op) -> Callable[..., Any]:
    """Wrap a rewrite so that it keeps the op's memory order. Otherwise a user's `view` of the result could fail."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result is NotImplemented or op.is_view:
            return result
        with tracing.untraced():
            expected = op(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return with_order_of(result, expected)
        return tuple(None if got is None else with_order_of(got, like) for got, like in zip(result, expected))

    return run


@functools.cache
def _unaliased(function: Callable[..., Any], op: Op) -> Callable[..., Any]:
    """Wrap a decomposition so that it returns new memory, as the op does. At some shapes torch's returns a view."""
    if not isinstance(op, Op) or op.is_view or schemas.is_mutable(op):
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        pair = [x for x in (result, *args[:1]) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
        return result.clone() if len({*map(tracing.storage_id, pair)}) < len(pair) else result

    return run


class Cost(enum.Enum):
    """How Inductor runs an op. That decides its predicted time, and whether the backward may recompute it."""

    FUSED = enum.auto()  # inside the loops of its users
    REDUCTION = enum.auto()  # fused with its operands, and stored
    RESAMPLING = enum.auto()  # fused if it enlarges, and otherwise a reduction
    LIBRARY_CALL = enum.auto()  # its operands and results are in memory
    PRODUCT = enum.auto()  # a library call with the arithmetic of a matrix product
    FFT = enum.auto()  # a library call with that of a Fourier transform


@dataclass(frozen=True)
class Family:
    """Ops with one cost class, and one heading in the docs. Its methods are decorators that take ops or packets."""

    name: str
    cost: Cost

    def rule(self, *ops: Any) -> Callable[[Function], Function]:
        """Register the ops' sharding rule."""
        return _registrar(REGISTRY.rules, ops, self, _checked_rule)

    def rewrite(self, *ops: Any) -> Callable[[Function], Function]:
        """Register a decomposition that tracing always applies. It may return NotImplemented."""
        return _registrar(REGISTRY.rewrites, ops, self, _with_strides_of)

    def expansion(self, *ops: Any) -> Callable[[Function], Function]:
        """Register a decomposition for when no factor of the op's rule fits a sharded operand."""
        return _registrar(REGISTRY.expansions, ops, self)

    def composite(self, *ops: Any) -> Callable[[Function], Function]:
        """Register a definition that replaces the op above autograd, where torch's own would hide its structure."""
        return _registrar(REGISTRY.composites, ops, self)


def local(*ops: Any) -> Callable[[Function], Function]:
    """Register what a rank computes, where that is not simply the op itself on its local operands."""
    return _registrar(REGISTRY.local, ops)


def index_range_finder(*ops: Any) -> Callable[[Function], Function]:
    """Register a function that finds the ops' index ranges. It gets named arguments, tensors as `KnownValues`."""
    return _registrar(REGISTRY.index_range_finders, ops)


def merge(*ops: Any) -> Callable[[Function], Function]:
    """Register how the results of two ring steps combine. It gets two lists of tensors, and zeros stand for no step."""
    return _registrar(REGISTRY.merges, ops)
