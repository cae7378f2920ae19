"""Whether results equal eager mode's, up to rounding.

A drawn program may amplify rounding without limit, or branch on it. So before a difference counts, the eager run is
repeated with a few units of noise in the last place of every operand and result that an op rounds. We may be as far
from eager mode as a small multiple of what that noise does.
"""

import functools
import math
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from generator.case import SHARING, run_step

UNITS = {8: 1e4, 4: 100, 2: 2, 1: 0}  # in the last place, by a float's bytes, that need no second look
NOISE_UNITS = 2
NOISY_RUNS = 12
FACTOR = 4
ACCUMULATE = (torch.ops.aten.sum, torch.ops.aten.mean, torch.ops.aten.cumsum)

# Ops that only move or select values.
EXACT = re.compile(
    r"(clone|copy|_to_copy|cat|stack|flip|roll|repeat|_unsafe_view|index|_unsafe_index|index_select|gather|scatter"
    r"|embedding|where|masked_fill|relu|abs|neg|clamp\w*|a?max|a?min|m..imum|sort|topk|kthvalue|\w*median|mode|cumm.."
    r"|\w*_pad(_nd|\dd)|(adaptive_)?max_(un)?pool\dd(_with_indices)?|_?upsample_nearest(_exact)?\dd|im2col|pixel_\w+"
    r"|(slice|select)_(backward|scatter)|(new_)?(zeros|ones|full|empty)\w*|fill|zero|complex|_?conj\w*|tri[lu]"
    r"|eq|ne|[lg][te]|argm..|any|all|bucketize|floor|ceil|round|trunc|sign|rand\w*|bernoulli|uniform|normal"
    r"|lift_fresh\w*|set|scalar_tensor)_?"
)


def widened(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def with_memory(op):
    """The derivative of `sgn` makes zeros that have no memory. Under a dispatch mode, kernels would read them."""
    return torch.ops.aten.zeros.default if op is torch.ops.aten._efficientzerotensor.default else op


class _Noisy(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.generator, self.cancels, self.leans = torch.Generator().manual_seed(seed), seed == 0, seed == 1

    def _shaken(self, x):
        if not _is_inexact(x):
            return x
        info = torch.finfo(x.dtype)
        units = NOISE_UNITS * (2 * torch.rand(x.shape, dtype=torch.float64, generator=self.generator) - 1)
        if self.leans and x.itemsize > 2:  # independent errors cancel in a sum, but a rank's whole term is rounded once
            units = torch.ones_like(units)
        error = (widened(x).abs() + info.tiny).nan_to_num(0, 0) * units.to(x.device) * info.eps
        # Which kernel runs depends on the strides, and some types have only one.
        result = torch.empty_like(x) if 0 in x.stride() else x.new_empty_strided(x.shape, x.stride())
        return result.copy_(widened(x) + error * (1 + 1j if x.is_complex() else 1))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        op, kwargs = with_memory(op), kwargs or {}
        if op is torch.ops.aten.topk.default and self.leans:  # torch leaves open which of equal values it picks
            x, k, dim, largest = (*args, *(-1, True)[len(args) - 2 :])[:4]
            return tuple(each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=largest, stable=True))
        if op.is_view or torch.Tag.inplace_view in op.tags or EXACT.fullmatch(op.overloadpacket.__name__):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            result = op(*args, **kwargs)
            return result.copy_(self._shaken(result)) if result is args[0] else result
        if op.overloadpacket in ACCUMULATE and kwargs.get("dtype") == torch.float32:
            args = args[0].float(), *args[1:]  # it rounds in that type, whatever its operand's
        if self.cancels:
            return tree_map_only(torch.Tensor, functools.partial(_cancelled, args[:1]), op(*args, **kwargs))
        if "batch_norm" in op.name() and "backward" not in op.name():  # it writes its statistics, and does not say so
            return tree_map_only(torch.Tensor, self._shaken, op(self._shaken(args[0]), *args[1:], **kwargs))
        return tree_map_only(torch.Tensor, self._shaken, op(*tree_map_only(torch.Tensor, self._shaken, args), **kwargs))


def _cancelled(operands, x):
    """Noise never gives an exact zero, but another order of the same sums can."""
    sizes = [_largest(each) for each in operands if isinstance(each, torch.Tensor) and _is_inexact(each)]
    if not (sizes and _is_inexact(x) and x.itemsize > 2):
        return x
    return x.masked_fill(x.abs() < UNITS[4] * torch.finfo(x.dtype).eps * sizes[0], 0)


def _distances(got, want):
    """By element. Infinite where only one of the two is finite."""
    if not _is_inexact(want):
        return (widened(got) - widened(want)).abs().clamp_min(1) * (got != want)
    got, want = widened(got), widened(want)
    same = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf)


def _peak(x):
    return x.max().item() if x.numel() else 0.0


def _largest(x):
    return _peak(widened(x).abs().nan_to_num(0, 0))


def _allowance(want):
    if not _is_inexact(want):
        return 0
    info = torch.finfo(want.dtype)
    return UNITS[info.bits // 8] * info.eps * (_largest(want) + info.tiny)


def _spread(case, names, device):
    """How far noise moves each element of each result."""
    calm, spread = run_step(case, device=device), dict.fromkeys(names, torch.tensor(0.0))
    for seed in range(NOISY_RUNS):
        try:
            noisy = run_step(case, device=device, within=_Noisy(seed))
        except (RuntimeError, IndexError):  # such as a probability that has left [0, 1]
            continue
        spread = {name: spread[name].maximum(_distances(noisy[name], calm[name])) for name in names}
    return spread


def assert_equal(case, got, expected, device="cpu"):
    """Returns whether rounding alone could move some result by more than its size, so that it proves little."""
    assert got.keys() == expected.keys(), f"the results are {sorted(got)}, not {sorted(expected)}"
    names, expected = list(got), dict(expected)
    for one, other in (got[SHARING] & ~expected.pop(SHARING)).nonzero().tolist():
        raise AssertionError(f"{names[one]} and {names[other]} share memory, but do not in one process")
    for name, want in expected.items():
        have = got[name]
        assert (have.dtype, have.shape) == (want.dtype, want.shape), (
            f"{name} is {have.dtype} {tuple(have.shape)}, not {want.dtype} {tuple(want.shape)}"
        )
    distances = {name: _distances(got[name], want) for name, want in expected.items()}
    if not (doubtful := [name for name, want in expected.items() if _peak(distances[name]) > _allowance(want)]):
        return False
    is_weak = False
    for name, spread in _spread(case, doubtful, device).items():
        # An element that noise can turn into NaN excuses only itself.
        distance, moved = (_peak(x.masked_fill(spread.isinf(), 0)) for x in (distances[name], spread))
        size = _largest(expected[name])
        assert distance <= FACTOR * moved + _allowance(expected[name]), (
            f"{name} differs by {distance:.1e}; it reaches {size:.1e}, and rounding moves it by {moved:.1e}"
        )
        is_weak |= FACTOR * moved >= size or bool(spread.isinf().any())
    return is_weak
