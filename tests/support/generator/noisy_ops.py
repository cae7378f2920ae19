"""Runs a program in eager mode with noise of the size of rounding errors, as trials for `measure_error`.

`check`'s `RandomRounding` cannot serve here. It leaves float64 and an op's operands alone, so it does not show the
error of a sum whose terms cancel, which `check` covers by its far wider tolerances. It also rounds casts at
random, which would excuse a wrong cast.
"""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from generator.other_kernels import other_result
from spmd_compiler.testing.distances import is_inexact, peak
from spmd_compiler.testing.input_copies import widened

NOISE_UNITS = 2  # in the last place
CANCELLED_UNITS = 100  # a result below so many of its operand's units in the last place may have cancelled
ACCUMULATE = (torch.ops.aten.sum, torch.ops.aten.mean, torch.ops.aten.cumsum)
# In half precision these add up in float32, so terms that cancel excuse little.
WIDE_SUMS = re.compile(r"sum|mean|dot|(add)?m[mv]|b(addb)?mm|convolution(_backward)?")
OTHER_KERNELS = 2  # the seed
HALVES = (torch.float16, torch.bfloat16)

# Ops that only move or select values get no noise.
EXACT = re.compile(
    r"(clone|copy|_to_copy|cat|stack|flip|roll|repeat|_unsafe_view|index|_unsafe_index|index_select|gather|scatter"
    r"|embedding|where|masked_fill|relu|abs|neg|clamp\w*|a?max|a?min|m..imum|sort|topk|kthvalue|\w*median|mode|cumm.."
    r"|\w*_pad(_nd|\dd)|(adaptive_)?max_(un)?pool\dd(_with_indices)?|_?upsample_nearest(_exact)?\dd|im2col|pixel_\w+"
    r"|(slice|select)_(backward|scatter)|(new_)?(zeros|ones|full|empty)\w*|fill|zero|complex|_?conj\w*|tri[lu]"
    r"|eq|ne|[lg][te]|argm..|any|all|bucketize|floor|ceil|round|trunc|sign|rand\w*|bernoulli|uniform|normal"
    r"|lift_fresh\w*|set|scalar_tensor)_?"
)


def with_memory(op):
    """Replace the op that makes zeros without memory, as `sgn`'s derivative does. Under a mode, kernels read them."""
    return torch.ops.aten.zeros.default if op is torch.ops.aten._efficientzerotensor.default else op


def magnitudes(x):
    """Return the absolute values in float64, for any dtype. Those such as uint16 and float8 have no `abs`."""
    return (widened(x) if x.is_complex() else x.double()).abs()


def largest_finite(x):
    return peak(magnitudes(x).nan_to_num(0, 0))


class NoisyOps(TorchDispatchMode):
    """Adds noise to the operands and results of every op that rounds.

    Some seeds stand for what independent noise misses. With seed 0, results that nearly cancel become exactly zero.
    With seed 1, all errors have one sign, as when a rank rounds its whole partial sum. With seed 2, ops take their
    `other_result`. With every fourth, equal values get equal errors, which add up over a constant region.
    """

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.cancels, self.is_biased, self.takes_others = seed == 0, seed == 1, seed == OTHER_KERNELS
        self.follows_values = seed % 4 == 3

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        op, kwargs = with_memory(op), kwargs or {}
        if self.takes_others and (result := other_result(op, args, kwargs)) is not None:
            return result
        if op.is_view or torch.Tag.inplace_view in op.tags or EXACT.fullmatch(op.overloadpacket.__name__):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            result = op(*args, **kwargs)
            return result.copy_(self._with_noise(result)) if result is args[0] else result
        if op.overloadpacket in ACCUMULATE and kwargs.get("dtype") == torch.float32:
            args = args[0].float(), *args[1:]  # it rounds in that type, whatever its operand's
        if WIDE_SUMS.fullmatch(op.overloadpacket.__name__) and args[0].dtype in HALVES and not kwargs.get("dtype"):
            results = op(*tree_map_only(torch.Tensor, lambda x: self._with_noise(x.float()), args), **kwargs)
            return tree_map_only(torch.Tensor, lambda x: self._with_noise(x.to(args[0].dtype)), results)
        if self.cancels:
            return tree_map_only(torch.Tensor, lambda x: _flush_to_zero(x, args), op(*args, **kwargs))
        if op is torch.ops.aten.linspace.default:  # its operands are numbers, and cancel where it crosses zero
            ends = torch.tensor(args[:2], dtype=kwargs.get("dtype"), device="cpu")
            args = *self._with_noise(ends).tolist(), *args[2:]
        if "batch_norm" in op.name() and "backward" not in op.name():  # it writes its statistics, and does not say so
            args = self._with_noise(args[0]), *args[1:]
        else:
            args = tree_map_only(torch.Tensor, self._with_noise, args)
        return tree_map_only(torch.Tensor, self._with_noise, op(*args, **kwargs))

    def _with_noise(self, x):
        if not is_inexact(x.dtype):
            return x
        info = torch.finfo(x.dtype)
        units = NOISE_UNITS * (2 * torch.rand(x.shape, dtype=torch.float64, generator=self.generator) - 1)
        if self.is_biased and x.itemsize > 2:
            units = torch.full_like(units, NOISE_UNITS)
        elif self.follows_values:
            units = (
                NOISE_UNITS * (magnitudes(x).nan_to_num(0, 0).frexp()[0].cpu() * units.flatten()[:1].sum() * 1e9).sin()
            )
        error = (widened(x).abs() + info.tiny).nan_to_num(0, 0) * units.to(x.device) * info.eps
        # Which kernel runs depends on the strides, and some types have only one.
        result = torch.empty_like(x) if 0 in x.stride() else x.new_empty_strided(x.shape, x.stride())
        return result.copy_(widened(x) + error * (1 + 1j if x.is_complex() else 1))


def _flush_to_zero(result, args):
    """Zero the elements that are tiny beside the op's first operand. Another order of a sum may cancel exactly."""
    has_float_operand = bool(args) and isinstance(args[0], torch.Tensor) and is_inexact(args[0].dtype)
    if not (has_float_operand and is_inexact(result.dtype) and result.itemsize > 2):
        return result
    threshold = CANCELLED_UNITS * torch.finfo(result.dtype).eps * largest_finite(args[0])
    return result.masked_fill(result.abs() < threshold, 0)
