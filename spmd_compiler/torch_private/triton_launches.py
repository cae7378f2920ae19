"""Runs an op that consists of Triton kernels: directly, or inside Inductor's program, with no Python between."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._ops import OpOverload as Op


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Launch(NamedTuple):
    """A kernel's arguments are its operands, a new contiguous tensor for its result, and then the numbers."""

    kernel: Any
    grid: tuple[int, int, int]
    operands: tuple[int | Launch, ...]  # the place of an argument of the op, or an earlier launch
    shape: tuple[int, ...]
    dtype: torch.dtype
    numbers: tuple[int, ...]
    num_warps: int = 4
    num_stages: int = 3


Choose = Callable[..., Launch]  # takes the op's arguments, with tensors as `Operand` and lists as tuples


def run(choose: Choose, *arguments: Any) -> torch.Tensor:
    def launch(each: Launch, *operands: torch.Tensor) -> torch.Tensor:
        out = operands[0].new_empty(each.shape, dtype=each.dtype)
        each.kernel[each.grid](*operands, out, *each.numbers, num_warps=each.num_warps, num_stages=each.num_stages)
        return out

    described = [
        Operand(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else _hashable(x)
        for x in arguments
    ]
    with torch.cuda.device_of(arguments[0]):
        return _result(choose(*described), arguments, launch)


@functools.cache
def lower(op: Op, choose: Choose) -> None:
    """Have Inductor compile and launch the kernels of `op`, for the strides that it has given to the operands."""
    from torch._inductor import ir, lowering

    def described(x: Any) -> Operand:
        layout = ir.as_storage_and_layout(x, freeze=True)[1]
        return Operand(tuple(map(int, layout.size)), tuple(map(int, layout.stride)), layout.dtype, layout.device)

    def lowered(*given: Any) -> Any:
        are_tensors = [isinstance(x, ir.IRNode) for x in given]
        arguments = [_stored(x) if is_tensor else x for x, is_tensor in zip(given, are_tensors)]
        layouts = [
            ir.as_storage_and_layout(x, freeze=True)[1] for x, is_tensor in zip(arguments, are_tensors) if is_tensor
        ]
        if not all(sympy.sympify(each).is_Integer for layout in layouts for each in (*layout.size, *layout.stride)):
            return lowering.fallback_handler(op, add_to_fallback_set=False)(*arguments)  # it chooses as it runs
        last = choose(*(described(x) if is_tensor else _hashable(x) for x, is_tensor in zip(arguments, are_tensors)))
        return _result(last, arguments, _lower_launch)

    lowering.add_layout_constraint(op, lowering.constrain_to_fx_strides)
    lowering.add_needs_realized_inputs(op)
    lowering.register_lowering(op, type_promotion_kind=None)(lowered)


def _stored(x: Any) -> Any:
    from torch._inductor import ir

    return ir.TensorBox(ir.ExternKernel.realize_input(x))


def _lower_launch(launch: Launch, *operands: Any) -> Any:
    import triton
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
    from torch._inductor import lowering

    out = lowering.empty_strided(launch.shape, None, dtype=launch.dtype, device=operands[0].get_device())
    arguments = dict(zip(launch.kernel.arg_names, (*operands, out, *launch.numbers), strict=True))
    constants = {each.name: arguments[each.name] for each in launch.kernel.params if each.is_constexpr}
    # Only a configuration can set the warps. The constants are arguments too, as Inductor tells kernels apart by those.
    config = triton.Config(constants, num_warps=launch.num_warps, num_stages=launch.num_stages)
    lowering.lowerings[triton_kernel_wrapper_mutation](
        kernel_idx=kernel_side_table.add_kernel(triton.autotune([config], key=[])(launch.kernel)),
        constant_args_idx=kernel_side_table.add_constant_args({}),
        grid=[launch.grid],
        tma_descriptor_metadata={},
        kwargs=arguments,
    )
    return out


def _result(source: int | Launch, arguments: Sequence[Any], launch: Callable[..., Any]) -> Any:
    if isinstance(source, int):
        return arguments[source]
    return launch(source, *[_result(each, arguments, launch) for each in source.operands])


def _hashable(argument: Any) -> Any:
    return tuple(argument) if isinstance(argument, list) else argument
