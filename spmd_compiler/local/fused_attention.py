"""Torch's fused attention kernels, called on one rank's queries.

Each kernel returns, beside its result, the logarithm of every query's sum of weights. With those, results over
separate blocks of keys can be merged, and a block's backward needs no second forward.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from spmd_compiler import torch_private
from spmd_compiler.local import rows
from spmd_compiler.local.memory_order import in_order

aten = torch.ops.aten
Tensor = torch.Tensor
TOKENS_FIRST = (0, 2, 1, 3)  # the efficient backward takes its forward's result to lie so, whatever its strides say
KERNELS = {
    "cpu": (
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    ),
    **{
        name: tuple(getattr(aten, f"_scaled_dot_product_{name}_attention{end}").default for end in ("", "_backward"))
        for name in ("flash", "efficient", "cudnn")
    },
}


@dataclass(frozen=True)
class Attention:
    """Tensors are [batch, head, token, channel]."""

    kernel: str
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # to be added
    scale: float
    causal_spans: Sequence[range] | None  # if attention is causal: the global places of the queries, run by run

    def forward(self) -> tuple[Tensor, Tensor]:
        results, sums = [], []
        for queries, blocks in self._blocks():
            parts = [self._forward(queries, *block) for block in blocks]
            total = functools.reduce(torch.logaddexp, [part for _, part in parts])
            terms = [result for result, _ in parts]
            if len(parts) > 1:  # `total` is rounded, so shares of it would not add up to 1 where scores are large
                terms = list(map(torch.mul, terms, torch.stack([part for _, part in parts]).softmax(0).unbind()))
            results.append(functools.reduce(torch.add, terms).to(self.query.dtype))
            sums.append(total)
        return rows.join(results, results[0], 2), rows.join(sums, sums[0], 2)

    def backward(self, grad: Tensor, result: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        terms: list[list[tuple[range, Tensor]]] = [[], [], []]
        for queries, blocks in self._blocks():
            known = [rows.take(each, 2, queries) for each in (grad, result, sums)]
            for keys, is_causal in blocks:
                gradients = self._backward(queries, keys, is_causal, *known)
                for found, span, gradient in zip(terms, (queries, keys, keys), gradients):
                    found.append((span, gradient))
        query, key, value = (
            rows.add_rows(found, found[0][1], 2, like.shape[2])
            for found, like in zip(terms, (self.query, self.key, self.value))
        )
        return query, key, value

    def _blocks(self) -> Iterator[tuple[range, list[tuple[range, bool]]]]:
        """Queries [a, b) see all keys before a, and a triangle of keys [a, b). No mask is needed for either."""
        keys, start = range(self.key.shape[2]), 0
        if self.causal_spans is None:
            yield range(self.query.shape[2]), [(keys, False)]
        for span in self.causal_spans or ():
            blocks = [(keys[: span.start], False), (keys[span.start : span.stop], True)]
            yield range(start, start := start + len(span)), [block for block in blocks if block[0]]

    def _arguments(self, queries: range, keys: range, is_causal: bool) -> tuple[str, dict[str, Any]]:
        # cuDNN refuses a single token.
        kernel = "efficient" if self.kernel == "cudnn" and min(len(queries), len(keys)) == 1 else self.kernel
        spans = {"query": queries, "key": keys, "value": keys}
        tensors = {name: _prepared(rows.take(getattr(self, name), 2, span), kernel) for name, span in spans.items()}
        mask = self.mask
        if mask is not None and kernel == "efficient":  # its rows must be aligned
            mask = F.pad(mask.expand(-1, -1, -1, len(keys)), [0, -len(keys) % 16]).contiguous()[..., : len(keys)]
            mask = mask.expand(*self.query.shape[:3], -1)
        options = {"dropout_p": 0.0, "is_causal": is_causal, "scale": self.scale, "attn_bias": mask, "attn_mask": mask}
        return kernel, tensors | options

    def _forward(self, queries: range, keys: range, is_causal: bool) -> tuple[Tensor, Tensor]:
        kernel, arguments = self._arguments(queries, keys, is_causal)
        arguments |= {"compute_log_sumexp": True, "return_debug_mask": False}
        result, sums, *_ = torch_private.call(KERNELS[kernel][0], arguments)
        return result[..., : self.value.shape[3]], sums.flatten(2)[..., : len(queries), None]

    def _backward(
        self, queries: range, keys: range, is_causal: bool, grad: Tensor, result: Tensor, sums: Tensor
    ) -> list[Tensor]:
        kernel, arguments = self._arguments(queries, keys, is_causal)
        if kernel != "cudnn":
            sums = rows.pad(sums.squeeze(3), 2, 0, -len(queries) % 32 * (kernel == "efficient"))
        if kernel == "efficient":
            result = in_order(result, TOKENS_FIRST)
        # Kernels read their generator's state only with dropout.
        state = grad.new_empty([2], dtype=torch.uint64) if kernel == "flash" else grad.new_empty([], dtype=torch.int64)
        arguments |= dict.fromkeys(("grad_out", "grad_out_"), _prepared(grad, kernel))
        arguments |= {"out": _prepared(result, kernel), "logsumexp": sums.contiguous()}
        arguments |= {"philox_seed": state, "philox_offset": state, "grad_input_mask": [True, True, True, False]}
        arguments |= {"cum_seq_q": None, "cum_seq_k": None, "max_q": len(queries), "max_k": len(keys)}
        gradients = torch_private.call(KERNELS[kernel][1], arguments)
        return [each[..., : like.shape[3]] for each, like in zip(gradients, (self.query, self.key, self.value))]


def _prepared(x: Tensor, kernel: str) -> Tensor:
    x = rows.pad(x, 3, 0, -x.shape[3] % 8) if kernel == "flash" else x
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else mask
