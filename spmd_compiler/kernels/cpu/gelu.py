"""GELU and its derivative in float32, without the calls of `exp` that dominate torch's own on a CPU.

Both Phi(x) and (x Phi(x))' are 1/2 + x P(x^2) / Q(x^2), with one Q. The coefficients are a minimax fit on
[-LIMIT, LIMIT], by iteratively reweighted least squares. In float32 both are right to 3e-7.
"""

from collections.abc import Sequence

import torch

aten = torch.ops.aten
LIMIT = 5.75
# fmt: off
OF_VALUE = (0.398941818, 0.040772013, 0.00534672398, 0.000254449887, 1.00967774e-05, 8.51596881e-08,
            -3.94566571e-10, 1.95333754e-12)
OF_SLOPE = (0.797884684, -0.0514406175, 0.0148378155, -0.000307338689, 3.06582703e-05, -3.77896278e-07,
            5.51689005e-09, -3.08872133e-11)
DENOMINATOR = (1.0, 0.268861072, 0.0332208615, 0.00242377686, 0.000111613545, 2.48985752e-06)
# fmt: on


def _polynomial(x: torch.Tensor, coefficients: Sequence[float]) -> torch.Tensor:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _step(x: torch.Tensor, numerator: Sequence[float]) -> torch.Tensor:
    """Evaluate a rational step function. Beyond the limit it is exactly 0 or 1. NaN passes through."""
    square = x * x
    inside = x / _polynomial(square, DENOMINATOR) * _polynomial(square, numerator) + 0.5
    return torch.where(square > LIMIT**2, (x > 0).to(x.dtype), inside)


def forward(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    return x * _step(x, OF_VALUE) if approximate == "none" else aten.gelu(x, approximate=approximate)


def backward(grad: torch.Tensor, x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    return grad * _step(x, OF_SLOPE) if approximate == "none" else aten.gelu_backward(grad, x, approximate=approximate)
