"""Random numbers that do not depend on the mesh.

Each number is a hash of the first rank's seed, the op's position in the graph and the element's global index. So a
replicated mask agrees on all ranks, and shards never repeat each other. Other random ops run replicated, and the
first rank's result is broadcast.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.local.memory_order import dim_order, inverse, permuted
from spmd_compiler.local.own_ops import implement, uniform
from spmd_compiler.local.storage_types import is_half
from spmd_compiler.rules.builtin.creation import dtype_and_device
from spmd_compiler.rules.builtin.preconditions import is_probability, require
from spmd_compiler.rules.factors import Diverges, ShardingOption, TensorSpec, untouched
from spmd_compiler.rules.registry import REGISTRY, Cost, Family, as_rule, local
from spmd_compiler.torch_private import schemas, tracing

aten, prims = torch.ops.aten, torch.ops.prims
RANDOMNESS = Family("randomness", Cost.FUSED)
Tensor = torch.Tensor
RANDOM_FROM = getattr(aten.random, "from")
LOW_BITS = (1 << 32) - 1


def other_random_op() -> list[ShardingOption]:
    return [Diverges()]


REGISTRY.by_tag = {torch.Tag.nondeterministic_seeded: as_rule(other_random_op), **REGISTRY.by_tag}


@RANDOMNESS.rule(uniform)
def uniform_rule(out: TensorSpec) -> list[ShardingOption]:
    return untouched([out], out.ndim)


def _mix(bits: Tensor) -> Tensor:
    """Hash 32 bits bijectively, with Chris Wellons's public-domain constants. Products stay below 2^63."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & LOW_BITS
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & LOW_BITS
    return bits ^ (bits >> 15)


@local(uniform)
def hash_indices(call: LocalOp) -> Tensor:
    seed, start, size, dtype = call.args.values()
    keys = seed.unbind()
    index = keys[0] + start
    for dim in range(len(size)):
        index = index + call.out.along(dim, call.out.positions(dim) * math.prod(size[dim + 1 :]))
    return _hashed(keys, index, dtype)


def _whole_uniform(seed: Tensor, start: int, size: list[int], dtype: torch.dtype) -> Tensor:
    """Serve a replay in a dry run, which computes each op in one process."""
    keys = seed.unbind()
    return _hashed(keys, keys[0] + start + torch.arange(math.prod(size), device=seed.device).view(size), dtype)


implement(uniform, _whole_uniform)


def _hashed(keys: Sequence[Tensor], index: Tensor, dtype: torch.dtype) -> Tensor:
    bits = _mix(_mix(index & LOW_BITS ^ keys[1]) + (index >> 32) + keys[0] & LOW_BITS)
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    if digits > 32:
        bits = bits << (digits - 32) | _mix(bits ^ keys[0] ^ index & LOW_BITS) >> (64 - digits)
    else:
        bits = bits >> (32 - digits)
    return (bits.to(torch.promote_types(dtype, torch.float32)) * 2.0**-digits).to(dtype)


# Everything below turns into `rand`, which `canonicalize` replaces with `uniform`.


def _rand(size: Sequence[int], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    return torch.rand(size, dtype=torch.float32 if is_half(dtype) else dtype, device=device)


def _shifted(x: Tensor, offset: float) -> Tensor:
    """Add `offset` to both parts of a complex number, as eager mode does. Torch's decompositions shift only one."""
    return x + (complex(offset, offset) if x.is_complex() else offset)


@RANDOMNESS.rewrite(aten.rand.default)
def rand(size: list[int], **options: Any) -> Tensor:
    dtype = options.get("dtype")
    if not (dtype and dtype.is_complex):
        return NotImplemented
    parts = torch.rand([*size, 2], dtype=dtype.to_real(), device=options.get("device"))
    return torch.complex(parts[..., 0], parts[..., 1])  # no view: a small random tensor may start at an odd offset


@RANDOMNESS.rewrite(aten.rand_like.default)
def rand_like(x: Tensor, **options: Any) -> Tensor:
    return torch.rand(x.shape, **dtype_and_device(x, options))


@RANDOMNESS.rewrite(aten.randn.default)
def randn(size: list[int], **options: Any) -> Tensor:
    """Make normal numbers from uniform ones, by the Box-Muller transform."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    radius, turn = (_rand(size, dtype.to_real(), options.get("device")) for _ in range(2))
    if dtype.is_complex:
        return torch.polar(torch.sqrt(-torch.log1p(-radius)), 2 * math.pi * turn).to(dtype)
    return (torch.sqrt(-2 * torch.log1p(-radius)) * torch.cos(2 * math.pi * turn)).to(dtype)


@RANDOMNESS.rewrite(aten.randn_like.default)
def randn_like(x: Tensor, **options: Any) -> Tensor:
    return torch.randn(x.shape, **dtype_and_device(x, options))


@RANDOMNESS.rewrite(prims.normal)
def normal(
    size: list[int], *, mean: float, std: float, dtype: torch.dtype, device: torch.device, **options: Any
) -> Tensor:
    return NotImplemented if options.get("generator") else torch.randn(size, dtype=dtype, device=device) * std + mean


@RANDOMNESS.rewrite(aten.normal.float_float)
def normal_of_size(mean: float, std: float, size: list[int], **options: Any) -> Tensor:
    if options.get("generator"):
        return NotImplemented
    return _shifted(torch.randn(size, dtype=options.get("dtype"), device=options.get("device")) * std, mean)


@RANDOMNESS.rewrite(aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal_of_tensor(mean: Tensor | float, std: Tensor, **options: Any) -> Tensor:
    require(std >= 0, "normal expects all elements of std >= 0.0")
    return schemas.torch_decomposition(aten.normal.Tensor_Tensor)(mean, std, **options)


@RANDOMNESS.rewrite(aten.normal_functional)
def normal_like(x: Tensor, mean: float = 0, std: float = 1, **options: Any) -> Tensor:
    return normal_of_size(mean, std, list(x.shape), **dtype_and_device(x, {}), **options)


@RANDOMNESS.rewrite(aten.uniform)
def uniform_between(x: Tensor, low: float = 0, high: float = 1, generator: torch.Generator | None = None) -> Tensor:
    if low > high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    return NotImplemented if generator else _shifted(rand_like(x) * (high - low), low)


@RANDOMNESS.rewrite(aten.randint.low)
def randint(low: int, high: int, size: list[int], **options: Any) -> Tensor:
    if high - low >= 1 << 31:
        return NotImplemented
    fraction = _rand(size, torch.float64, options.get("device"))
    return ((fraction * (high - low)).long() + low).to(options.get("dtype") or torch.int64)


@RANDOMNESS.rewrite(aten.randint.default)
def randint_from_zero(high: int, size: list[int], **options: Any) -> Tensor:
    return randint(0, high, size, **options)


@RANDOMNESS.rewrite(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(x: Tensor, *bounds: int, **options: Any) -> Tensor:
    return randint(bounds[0] if len(bounds) == 2 else 0, bounds[-1], list(x.shape), **dtype_and_device(x, options))


@RANDOMNESS.rewrite(aten.randperm.default)
def randperm(n: int, **options: Any) -> Tensor:
    """Sort random keys. With 53 bits each, ties are too rare to bias the order."""
    order = _rand([n], torch.float64, options.get("device")).argsort(stable=True)
    return order.to(options.get("dtype") or torch.int64)


def _range_of(x: Tensor, *bounds: int | None) -> tuple[int, int]:
    """Return the range of `x.random_(*bounds)`. Without an end, that is as far as the type holds every integer."""
    with tracing.real_tensors():  # it refuses what eager mode refuses
        torch.empty(1, dtype=x.dtype, device="cpu").random_(*bounds, generator=torch.Generator())
    low, high = (0, *bounds)[-2:] if bounds else (0, None)
    if high is None and x.is_floating_point():
        high = round(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max + 1, (1 << 63) - 1)
    return low or 0, high


@RANDOMNESS.rewrite(aten.random.default, aten.random.to, RANDOM_FROM)
def random_like(x: Tensor, *bounds: int | None, generator: torch.Generator | None = None) -> Tensor:
    """Draw as `randint` does. No graph can hold the overload `from`, since that is a keyword of Python."""
    return NotImplemented if generator else torch.randint(*_range_of(x, *bounds), x.shape, **dtype_and_device(x, {}))


@RANDOMNESS.rewrite(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: torch.Generator | None = None) -> Tensor:
    if generator:
        return NotImplemented
    p = x if p is None else p
    if isinstance(p, Tensor):
        require(is_probability(p), "bernoulli: all elements of p should be between 0 and 1")
    elif not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return (_rand(x.shape, torch.float32, x.device) < p).to(x.dtype)


@RANDOMNESS.rewrite(aten.native_dropout)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _rand(x.shape, torch.float32, x.device) >= p
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


def _in_memory_order(op: Any) -> Callable[..., Any]:
    """Wrap a random op to fill its mask in memory order, as eager mode does. On a CPU, the traced op does not."""

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not x.is_cpu or (order := dim_order(x)) == tuple(range(x.ndim)):
            return NotImplemented
        result, back = op(permuted(x, order), *args, **kwargs), inverse(order)
        return permuted(result, back) if isinstance(result, Tensor) else tuple(permuted(each, back) for each in result)

    return run


REGISTRY.eager_random_rewrites |= {op: _in_memory_order(op) for op in (aten.bernoulli.p, aten.native_dropout.default)}


def _random_from_in_memory_order(x: Tensor, *bounds: int | None, **options: Any) -> Tensor:
    order = dim_order(x)
    return permuted(random_like(permuted(x, order), *bounds, **options), inverse(order))


REGISTRY.eager_random_rewrites[RANDOM_FROM] = _random_from_in_memory_order
