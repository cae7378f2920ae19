"""Patches that stop Inductor from tying a program with symbolic sizes to one size, or to a narrow range of them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch

SHORT_SUM, MAX_PLAIN_SUM = 1 << 10, 1 << 16  # terms


def _hints(expressions: Any) -> list[int]:
    from torch._inductor.virtualized import V

    sizes: Any = V.graph.sizevars
    return list(map(getattr(sizes, "optimization_hint", None) or sizes.size_hint, expressions))  # renamed after 2.11


def _input_layout(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The lowering of a convolution's backward would fix all sizes, only to find the order of these strides."""
    from torch._inductor import config, ir

    layout = original(*args, **kwargs)
    if torch.version.hip and (config.max_autotune or config.max_autotune_gemm):  # Triton's templates write into it
        return layout
    return ir.FixedLayout(layout.device, layout.dtype, _hints(layout.size), _hints(layout.stride))


def _fill_order(original: Callable[..., Any], strides: Any, shape_env: Any = None) -> Any:
    """Torch 2.11 cannot sort the symbolic strides of a `force_stride_order`."""
    is_symbolic = any(isinstance(each, sympy.Expr) and each.free_symbols for each in strides)
    return original(_hints(strides) if is_symbolic and shape_env is None else strides, shape_env)


def _report_strides(original: Callable[..., None], *args: Any) -> None:
    """The backward would be compiled for the strides that the saved tensors have at the first size."""
    context = torch._guards.TracingContext.try_get()
    with mock.patch.object(context, "fakify_first_call", True) if context else contextlib.nullcontext():
        original(*args)


def _sums_in_chunks(original: Callable[..., bool], kernel: Any, kind: str, dtype: torch.dtype, *args: Any) -> bool:
    """A CPU's kernel would hold only for sums on one side of 4,096 terms, and a deep model has sums of many lengths."""
    from torch._inductor.virtualized import V

    terms = sympy.sympify(math.prod(kernel.call_ranges[kernel.reduction_depth :]))
    if kind != "sum" or dtype != torch.float or terms.is_Integer:
        return original(kernel, kind, dtype, *args)
    return _hints([terms])[0] > SHORT_SUM or V.graph.sizevars.guard_or_false(sympy.Gt(terms, MAX_PLAIN_SUM))


@contextlib.contextmanager
def keeping_sizes_symbolic() -> Iterator[None]:
    from torch._inductor import ir, output_code
    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.kernel import conv

    def as_method(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name, patch in (
            (conv, "conv_bwd_input_layout", _input_layout),  # which torch 2.11 lacks
            (ir, "get_fill_order", _fill_order),
            (output_code, "set_tracing_context_output_strides", _report_strides),
            (CppKernel, "need_use_acc_helper", _sums_in_chunks),
        ):
            if original := getattr(owner, name, None):
                stack.enter_context(mock.patch.object(owner, name, as_method(functools.partial(patch, original))))
        yield
