"""Fourier transforms. A sharded dimension is transformed alone, between two all-to-all transposes."""

from collections.abc import Sequence

import torch

from spmd_compiler.rules.factors import Lines, ShardingOption, TensorSpec, untouched
from spmd_compiler.rules.registry import Cost, Family

aten = torch.ops.aten
FOURIER = Family("fourier", Cost.FFT)
Tensor = torch.Tensor


@FOURIER.rule(aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)
def transform(x: TensorSpec, out: TensorSpec, dim: Sequence[int]) -> list[ShardingOption]:
    factors = untouched([x, out], x.ndim, dim)
    return [*factors, Lines(dim[0] % x.ndim)] if len(dim) == 1 else factors


def _one_by_one(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    for dim in dims:
        x = aten._fft_c2c(x, [dim], normalization, forward)
    return x


@FOURIER.expansion(aten._fft_c2c)
def complex_to_complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    return _one_by_one(x, dims, normalization, forward) if len(dims) > 1 else NotImplemented


@FOURIER.expansion(aten._fft_r2c)
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    if len(dims) == 1:
        return NotImplemented
    return _one_by_one(aten._fft_r2c(x, dims[-1:], normalization, onesided), dims[:-1], normalization, True)


@FOURIER.expansion(aten._fft_c2r)
def complex_to_real(x: Tensor, dims: Sequence[int], normalization: int, size: int) -> Tensor:
    if len(dims) == 1:
        return NotImplemented
    return aten._fft_c2r(_one_by_one(x, dims[:-1], normalization, False), dims[-1:], normalization, size)
