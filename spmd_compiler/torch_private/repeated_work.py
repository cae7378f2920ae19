"""Patches that spare Inductor work whose result it has already. They change no loop that it generates.

Each saves a little for every loop, and a rank has several times the loops of one process.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch._inductor.config

Function = Callable[..., Any]


def _remembering_substitutions(substitute: Function) -> Function:
    """Choosing a loop's vectors renames the variables of all its indices again for each one of them."""

    @functools.lru_cache(maxsize=None, typed=True)
    def remembered(expression: Any, count: int, *items: Any) -> Any:
        return substitute(expression, dict(zip(items[:count], items[count:])))

    def run(expression: Any, replacements: Mapping[Any, Any]) -> Any:
        return remembered(expression, len(replacements), *replacements, *replacements.values())

    return run


def _remembering_products(dot: Function) -> Function:
    remembered = functools.cache(dot)
    return lambda left, right: remembered(tuple(left), tuple(right))


def _reading_off_strides(stride_of: Function) -> Function:
    """Take the stride of a linear index from its terms. Inductor has sympy simplify all of it, and a difference."""
    import sympy

    @functools.cache
    def stride(index: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        terms = [term for term in sympy.Add.make_args(index) if variable in term.free_symbols]
        factors = [sympy.Mul.make_args(term) for term in terms]
        if all(variable in each and all(factor.is_Atom for factor in each) for each in factors):
            return sympy.Add(*(term / variable for term in terms))
        return stride_of(sympy.Add(*terms), variable, *args, **kwargs)

    return stride


def _comparing_integers(compare: Callable[..., bool]) -> Callable[[Function], Function]:
    """Compare two numbers as Python does. Inductor builds a sympy relation of them, for each dimension of each view."""
    from sympy import Integer

    def wrap(original: Function) -> Function:
        def run(self: Any, *sides: Any) -> bool:
            if all(isinstance(side, int | Integer) for side in sides):
                return compare(*map(operator.index, sides))
            return original(self, *sides)

        return run

    return wrap


def _remembering_for_numbers(function: Function) -> Function:
    """Without symbols the result depends on no guard, and many views have the same sizes."""
    from sympy import Integer

    remembered = functools.cache(function)

    def run(*args: Any, **kwargs: Any) -> Any:
        frozen = [tuple(arg) if isinstance(arg, list) else arg for arg in args]
        leaves = (leaf for arg in frozen for leaf in (arg if isinstance(arg, tuple) else [arg]))
        are_numbers = not kwargs and all(isinstance(leaf, int | Integer) for leaf in leaves)
        return remembered(*frozen) if are_numbers else function(*args, **kwargs)

    return run


def _without_offset(join: Function) -> Function:
    """The pieces of a message differ only in their offsets, which would make each miss Inductor's cache."""

    def run(index: Any) -> Any:
        offset, rest = index.as_coeff_Add()
        return offset + join(rest) if rest.is_Add else index

    return run


def _leaving_numbers(simplify: Function) -> Function:
    from sympy import Integer

    return lambda self, expr: expr if isinstance(expr, Integer) else simplify(self, expr)


def _ignoring_needless_ranges(simplify: Function) -> Function:
    """Ranges serve only to remove a division, but Inductor states them all before it looks for one."""
    from torch.utils._sympy.functions import FloorDiv, ModularIndexing

    def run(self: Any, expr: Any, var_ranges: Any) -> Any:
        simple = self.simplify(expr)
        return simplify(self, expr, var_ranges) if simple.has(FloorDiv, ModularIndexing) else simple

    return run


def _once(make: Function) -> Function:
    """These handlers of ops have no state, but set up their hundreds of methods again for each op or loop."""
    remembered = functools.cache(make)
    return lambda *args: remembered(*args)


def _remembering_refusals(can_fuse: Function) -> Function:
    """Each round of fusion asks again about all pairs. A CPU's loops are never reordered, so the answer stands."""
    refused: set[tuple[Any, ...]] = set()

    def run(self: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        key = first, second, len(first.unmet_dependencies), len(second.unmet_dependencies)
        if key in refused:
            return False
        if not (answer := can_fuse(self, first, second, *args, **kwargs)) and first.is_cpu():
            refused.add(key)
        return answer

    return run


@contextlib.contextmanager
def sparing_repeated_work(on_cpu: bool) -> Iterator[None]:
    from torch._inductor import dependencies, dtype_propagation, ir, loop_body, lowering, scheduler, sizevars
    from torch._inductor.codegen import common, cpp

    sizes = sizevars.SizeVarAllocator
    wrappers: list[tuple[Any, str, Callable[[Function], Function]]] = [
        *((module, "sympy_subs", _remembering_substitutions) for module in (dependencies, ir, loop_body, sizevars)),
        (common, "sympy_dot", _remembering_products),
        (cpp, "stride_at_vec_range", _reading_off_strides),
        (sizes, "statically_known_equals", _comparing_integers(operator.eq)),
        (sizes, "statically_known_leq", _comparing_integers(operator.le)),
        (sizes, "statically_known_geq", _comparing_integers(operator.ge)),
        (sizes, "is_size_one_or_false", _comparing_integers(lambda size: size == 1)),
        (ir, "is_contiguous_strides_for_shape", _remembering_for_numbers),
        (lowering, "_compute_slice_index", _remembering_for_numbers),
        (sizevars, "_join_dimensions_cached", _without_offset),
        (sizes, "simplify", _leaving_numbers),
        (sizes, "_simplify_with_ranges", _ignoring_needless_ranges),
        (scheduler.Scheduler, "can_fuse", _remembering_refusals),
        (cpp.CppVecOverrides, "__new__", _once),
        (dtype_propagation.DtypePropagationOpsHandler, "__init__", _once),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, wrap in wrappers:
            if original := getattr(owner, name, None):
                stack.enter_context(mock.patch.object(owner, name, wrap(original)))
        if on_cpu:  # partitions serve only CUDA graphs, but finding their inputs traces each loop again
            stack.enter_context(torch._inductor.config.patch(graph_partition=False))
        yield
