"""The built-in rules, a file for each kind of op. Importing this package fills the registry."""

from ..registry import REGISTRY
from . import (
    attention,
    convolution,
    creation,
    fourier,
    indexing,
    matmul,
    movement,
    normalization,
    pointwise,
    pooling,
    randomness,
    reductions,
    resampling,
    views,
)

__all__ = [
    "REGISTRY",
    "attention",
    "convolution",
    "creation",
    "fourier",
    "indexing",
    "matmul",
    "movement",
    "normalization",
    "pointwise",
    "pooling",
    "randomness",
    "reductions",
    "resampling",
    "views",
]
