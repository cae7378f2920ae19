"""Attention on one rank by matrix products, for where eager mode takes no fused kernel.

A fused kernel differs from that form in what it makes of NaN. Its backward also rounds the logarithm of a query's sum
of weights, and so goes wrong where scores are huge, as under a mask of -1e9.
"""

import math
from dataclasses import dataclass

import torch

from spmd_compiler.local.fused_attention import additive
from spmd_compiler.local.storage_types import widen

Tensor = torch.Tensor
PLAIN = "plain"  # its name as a kernel


@dataclass(frozen=True)
class PlainAttention:
    """It has the methods of `fused_attention.Attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float

    def forward(self, is_partial: bool) -> tuple[Tensor, Tensor]:
        scores = self._scores()
        top = scores.amax(3, keepdim=True) if scores.shape[3] else scores.sum(3, keepdim=True)
        top = top.masked_fill(top == -math.inf, 0)
        total = (scores - top).exp().sum(3, keepdim=True)
        result = _weights(scores, top, total) @ widen(self.value)
        return result.to(self.query.dtype), torch.cat([top, total], 3)

    def backward(self, grad: Tensor, result: Tensor, sums: Tensor) -> tuple[Tensor, ...]:
        weights, grad = _weights(self._scores(), *sums.chunk(2, 3)), widen(grad)
        slopes = weights * (grad @ widen(self.value).mT - (grad * result).sum(3, keepdim=True)) * self.scale
        gradients = slopes @ widen(self.key), slopes.mT @ widen(self.query), weights.mT @ grad
        return tuple(each.to(self.query.dtype) for each in gradients)

    def _scores(self) -> Tensor:
        root = math.sqrt(abs(self.scale))
        scores = (widen(self.query) * math.copysign(root, self.scale)) @ (widen(self.key) * root).mT
        return scores if self.mask is None else scores + additive(self.mask, scores.dtype)


def _weights(scores: Tensor, top: Tensor, total: Tensor) -> Tensor:
    return (scores - top).exp() / total.masked_fill(total == 0, 1)
