"""The built-in rules, a file for each family of ops. Importing this folder fills the registry.

It may import what `rules` may. No other folder imports it.
"""

from spmd_compiler.rules.builtin import (  # noqa: F401
    attention,
    convolution,
    creation,
    fourier,
    gathers,
    grid_sampling,
    indexing,
    matmul,
    movement,
    normalization,
    pointwise,
    pooling,
    randomness,
    recurrence,
    reductions,
    resampling,
    views,
)
