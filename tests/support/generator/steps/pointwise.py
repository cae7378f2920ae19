"""Steps that draw pointwise ops, casts, new tensors and random ops."""

import torch

from generator.builder import DTYPES, step
from spmd_compiler.rules import REGISTRY
from spmd_compiler.testing.distances import is_inexact

UNARY = """
    abs neg sin cos tanh sigmoid exp square sqrt rsqrt log1p expm1 erf atan reciprocal relu floor round sign frac sinc
    logical_not bitwise_not isnan angle conj conj_physical real imag clone detach contiguous nan_to_num deg2rad
"""
ACTIVATIONS = "gelu gelu silu mish elu selu softplus leaky_relu hardswish hardsigmoid hardtanh logsigmoid softsign"
BINARY = """
    maximum minimum atan2 hypot logaddexp fmod remainder floor_divide copysign rsub complex polar logical_xor xlogy
"""
OPERATORS = "+ + + - - * * * / > <= == != & | ^"
PRIMS = sorted(
    {
        (op.overloadpacket.__name__, len(op._schema.arguments))
        for op in REGISTRY.rules
        if op.namespace == "prims" and all(str(each.type) == "Tensor" for each in op._schema.arguments)
    }
)


@step(2)
def unary(b, x):
    return f"torch.{b.word(UNARY)}({x})" if b.flag() else f"{x}.{b.word(UNARY)}()"


@step(1.5)
def activation(b, x):
    return f"F.{b.word(ACTIVATIONS)}({x})"


@step(3)
def binary(b, x):
    other = b.partner(x)
    return b.one(
        f"{x} {b.word(OPERATORS)} {other}",
        f"{other} {b.word(OPERATORS)} {x}",
        f"{x} {b.word(OPERATORS)} {other}",
        f"torch.{b.word(BINARY)}({x}, {other})",
        f"torch.{b.word('add sub')}({x}, {other}, alpha=3)",
    )


@step(1.5)
def with_scalar(b, x):
    scalar = b.one(2, 3, -1, 0.5, 1.5, 0)
    return b.one(
        f"{x} {b.word('+ - * * / / // % ** > ==')} {scalar}",
        f"{scalar} - {x}",
        f"{x} {b.word('<< >>')} 1",
        f"{x}.clamp({b.one(-1, 0)}, 1)",
        f"torch.div({x}, 2, rounding_mode='{b.word('floor trunc')}')",
        f"{x} * torch.tensor({scalar})",
    )


@step()
def ternary(b, x):
    one, other = b.partner(x), b.partner(x)
    return b.one(
        f"torch.where({b.weight(x.shape, torch.bool)}, {x}, {one})",
        f"torch.where({x} > {one}, {other}, {x})",
        f"{x}.masked_fill({one} > 0, 2)",
        f"torch.addcmul({x}, {one}, {other}, value=2)",
        f"torch.lerp({x}, {one}, 0.25)",
    )


@step(1.5)
def cast(b, x):
    dtype = b.choices(list(DTYPES), list(DTYPES.values()))[0]
    if is_inexact(x.dtype) and not is_inexact(dtype) and dtype != torch.bool:  # beyond its range, anything may come
        return f"{x.floating()}.clamp(0, 100).to({dtype})"
    if x.ndim in (4, 5) and b.chance(0.3):
        return f"{x}.contiguous(memory_format=torch.channels_last{'_3d' * (x.ndim == 5)})"
    return f"{x}.to({dtype})"


@step(4)
def primitive(b, x):
    """Draw one of the primitives that torch's decompositions call. They take no gradients and do not broadcast."""
    (name, count), x = b.choice(PRIMS), x.floating().then(".detach()")
    if name in ("real", "imag", "view_of") and b.mode != "ops":
        raise ValueError("torch cannot trace a call of a primitive view")
    if name == "where":
        return f"prims.where({x} > 0, {x}, -{x})"
    if name in ("log", "log2", "log1p", "sqrt", "rsqrt", "pow"):
        x = x.then(".abs().add(1)")
    elif name in ("acos", "asin"):
        x = x.then(".sin().mul(0.9)")
    elif name.startswith("bitwise"):
        x = x.then(".gt(0).int()")
    elif name in ("real", "imag", "conj_physical"):
        x = x.then(".mul(1 + 2j)")
    return f"prims.{name}({x}{f', {x}.flip(-1)' * (count - 1)})"


@step(4)
def internal(b, x):
    """Draw an op that has a rule, and that the public functions do not reach."""
    plain, dim = f"{x}.detach()", b.dim(x) % x.ndim
    only_op_by_op = [
        f"prims.collapse_view({plain}.contiguous(), 0, {dim})",
        f"prims.split_dim({plain}, {dim}, 1)",
        f"prims.squeeze({plain}[None], [0])",
        *(f"prims.{name}({plain} * 1j)" for name in ("real", "imag", "view_of")),
        *(f"aten.{name}({plain}) + 1" for name in ("lift_fresh", "lift_fresh_copy")),
    ]
    return b.one(
        # These mistype integers.
        *(f"prims.{name}({x.floating()}.detach(), [{dim}])" for name in ("sum", "prod", "amax", "amin")),
        f"prims.convert_element_type({plain}, torch.float64)",
        f"prims.clone({plain})",
        f"prims.fill({plain}, 2)",
        f"prims.reshape({plain}, [{x.tensor.numel()}])",
        *only_op_by_op * (b.mode == "ops") * 4,
        *(f"aten.{name}({x}) + 1" for name in ("alias", "_neg_view", "_conj")),
        f"aten.{b.word('__lshift__ __rshift__')}({x}.gt(0).int(), {x}.lt(1).int())",
        f"aten._conj_physical({x} * 1j)",
        f"aten._reshape_alias({x}.contiguous(), [{x.tensor.numel()}], [1])",
        f"aten._unsafe_view({x}.contiguous(), [{x.tensor.numel()}]).clone()",
        f"aten.fill({x}, 2) + {x}",
        f"aten.copy({plain}, {plain}.flip(-1))",
        f"aten.hardsigmoid_backward({plain}, {plain})",
        f"aten.{b.word('__lshift__ __rshift__ __and__ __or__ __xor__')}({x}.gt(0).int(), 1)",
        f"torch.polar({x.floating()}.abs(), {x.floating()})",
    )


@step(1.5)
def creation(b, x):
    dim, options = b.dim(x), f"dtype={x.dtype}, device={x}.device"
    return f"{x} " + b.one(
        f"+ torch.{b.word('zeros ones')}({x.shape}, {options})",
        f"* torch.full({x.shape}, 3, {options})",
        f"+ torch.{b.word('zeros_like ones_like')}({x})",
        f"* torch.full_like({x}, 2)",
        f"+ torch.empty_like({x}).{b.one('zero_()', f'copy_({x})')}",
        f"+ torch.empty({x.shape}, {options}).copy_({x})",
        f"+ {x}.{b.word('new_zeros new_ones')}({x.shape})",
        f"* torch.arange({x.shape[dim]}, {options}).view({(-1,) + (1,) * (-dim - 1)})",
        f"+ torch.arange(5, {5 + 2 * x.tensor.numel()}, 2, device={x}.device).view({x.shape})",
        f"+ torch.linspace(1, 8, {x.shape[-1]}, {options})",
    )


@step(1.5)
def random(b, x):
    return b.one(
        f"F.dropout({x}, 0.3)",
        f"F.dropout2d({x.with_dims(4)}, 0.5)",
        f"{x} + torch.{b.word('rand randn')}({x.shape}, dtype={x.dtype}, device={x}.device)",
        f"{x} * torch.{b.word('rand_like randn_like')}({x})",
        f"{x} + torch.randint(9, {x.shape}, device={x}.device)",
        f"{x} * torch.bernoulli(torch.full_like({x}, 0.5))",
        f"{x} + torch.empty_like({x}).random_({b.one('0, 2', '5', '-3, 9', '2, to=7')})",
        f"{x}.clone().{b.one('random_(0, 2)', 'uniform_(-1, 3)', 'normal_(2, 3)', 'bernoulli_(0.3)')}",
        f"{x}[..., torch.randperm({x.shape[-1]}, device={x}.device)]",
    )
