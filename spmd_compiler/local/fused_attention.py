"""Torch's fused attention kernels, called on one rank's queries.

Each kernel returns, beside its result, every query's log-sum-exp of scores. With those, results over separate blocks
of keys can be merged, and a block's backward needs no second forward.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from spmd_compiler.local import rows
from spmd_compiler.local.memory_order import dim_order, in_order
from spmd_compiler.sharding.index_ranges import IndexRange, run_length
from spmd_compiler.torch_private import schemas, tracing

aten = torch.ops.aten
Tensor = torch.Tensor
TOKENS_FIRST = (0, 2, 1, 3)  # the efficient backward assumes this memory order of the result, whatever its strides
FEW_KEYS = 16  # the lanes of the widest vector
ALIGNMENT = 16  # bytes, which the kernels of a GPU load at a time
Blocks = Sequence[tuple[range, Sequence[tuple[range, bool]]]]
"""Ranges of a rank's queries. Each comes with the ranges of keys that it sees, and whether it sees them causally."""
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
    """Attention on one rank, computed block by block. Tensors are [batch, head, token, channel]."""

    kernel: str
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # of booleans, or to be added
    scale: float
    blocks: Blocks
    all_keys: int  # how many there are on all ranks

    def forward(self, is_partial: bool) -> tuple[Tensor, Tensor]:
        """Return the result, and the sums that `running_softmax` takes. It `is_partial` if more keys will follow."""
        results, sums = [], []
        for queries, blocks in self.blocks:
            if not blocks:
                shape = (*self.query.shape[:2], len(queries))
                wide = torch.promote_types(self.query.dtype, torch.float32)
                results.append(self.query.new_zeros(*shape, self.value.shape[3]))
                sums.append(self.query.new_zeros(*shape, 2, dtype=wide))
                continue
            parts = [self._forward(queries, *block) for block in blocks]
            total = functools.reduce(torch.logaddexp, [part for _, part in parts])
            partials = [result for result, _ in parts]
            if len(parts) > 1:  # `total` is rounded, so shares of it would not add up to 1 where scores are large
                partials = list(map(torch.mul, partials, torch.stack([part for _, part in parts]).softmax(0).unbind()))
            result, factor = functools.reduce(torch.add, partials).to(self.query.dtype), torch.ones_like(total)
            if is_partial and self.mask is not None:
                result, total, factor = self._with_hidden_rows(result, total, queries, blocks[0][0])
            if self._loses_nan(self.all_keys):  # eager mode's one call gives such a query the weights 0
                is_nan = rows.take(self.query, 2, queries).isnan().any(3, keepdim=True)
                unweighted = torch.where(self.value.isfinite().all(2, keepdim=True), 0, math.nan).to(result.dtype)
                result, total = torch.where(is_nan, unweighted, result), total.masked_fill(is_nan, 0)
            results.append(result)
            sums.append(torch.cat([total, factor], 3))
        return rows.join(results, results[0], 2), rows.join(sums, sums[0], 2)

    def backward(self, grad: Tensor, result: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        exponent, factor = sums.chunk(2, 3)
        logarithm = (exponent + factor.log()).masked_fill(factor == 0, 0)
        partials: list[list[tuple[range, Tensor]]] = [[], [], []]
        for queries, blocks in self.blocks:
            known = [rows.take(each, 2, queries) for each in (grad, result, logarithm)]
            for keys, is_causal in blocks:
                gradients = self._backward(queries, keys, is_causal, *known)
                for found, span, gradient in zip(partials, (queries, keys, keys), gradients):
                    found.append((span, gradient))
        query, key, value = (
            rows.add_rows(found, found[0][1] if found else like, 2, like.shape[2])
            for found, like in zip(partials, (self.query, self.key, self.value))
        )
        return query, key, value

    def _loses_nan(self, keys: int) -> bool:
        return self.kernel == "cpu" and self.mask is None and _cpu_loses_nan(self.query.dtype, keys)

    def _with_hidden_rows(
        self, result: Tensor, logarithm: Tensor, queries: range, keys: range
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Correct the sums of queries that see no key in this block. Kernels return an arbitrary log-sum-exp for those.

        Under -inf the block gets no weight. A huge finite mask value absorbs the scores, so its keys weigh the same.
        """
        mask, wide = self._mask(queries, keys), logarithm.dtype
        best = mask.amax(3, keepdim=True)
        is_hidden = best.to(wide) < -1 / torch.finfo(wide).eps
        count = ((mask == best) & (best > -math.inf)).sum(3, keepdim=True).to(wide)
        # A kernel may give NaN for such a query. One that comes from the operands must stay.
        total = rows.take(self.query, 2, queries).sum(3, keepdim=True, dtype=wide)
        for x in (self.key, self.value):
            total = total + rows.take(x, 2, keys).sum((2, 3), keepdim=True, dtype=wide)
        result = torch.where(is_hidden & total.isfinite(), result.nan_to_num(), result)
        is_hidden = is_hidden & (total.isfinite() | ~logarithm.isnan())
        return result, torch.where(is_hidden, best, logarithm), torch.where(is_hidden, count, 1)

    def _mask(self, queries: range, keys: range) -> Tensor:
        """Return one block of the mask, in additive form. If Inductor fuses the mask's ops, only this is computed."""
        mask = self.mask
        assert mask is not None
        for dim, span in ((2, queries), (3, keys)):
            mask = rows.take(mask, dim, span) if mask.shape[dim] > 1 else mask
        return additive(mask, self.query.dtype).expand(-1, -1, -1, len(keys))

    def _arguments(self, queries: range, keys: range, is_causal: bool) -> tuple[str, dict[str, Any]]:
        # cuDNN refuses a single token.
        kernel = "efficient" if self.kernel == "cudnn" and min(len(queries), len(keys)) == 1 else self.kernel
        spans = {"query": queries, "key": keys, "value": keys}
        tensors = {name: _prepared(rows.take(getattr(self, name), 2, span), kernel) for name, span in spans.items()}
        mask = None if self.mask is None else self._mask(queries, keys)
        if mask is not None and kernel != "cpu":
            # Always a copy with aligned rows, since a rank's part of the user's mask may start at any address.
            mask = F.pad(mask, [0, ALIGNMENT - len(keys) % ALIGNMENT]).contiguous()[..., : len(keys)]
        if mask is not None and kernel == "efficient":
            mask = mask.expand(*self.query.shape[:2], len(queries), -1)
        options = {"dropout_p": 0.0, "is_causal": is_causal, "scale": self.scale, "attn_bias": mask, "attn_mask": mask}
        return kernel, tensors | options

    def _forward(self, queries: range, keys: range, is_causal: bool) -> tuple[Tensor, Tensor]:
        kernel, arguments = self._arguments(queries, keys, is_causal)
        if len(keys) < self.all_keys and self._loses_nan(len(keys)):
            arguments["attn_mask"] = self.query.new_zeros(1, 1, 1, len(keys))
        arguments |= {"compute_log_sumexp": True, "return_debug_mask": False}
        result, sums, *_ = schemas.call(KERNELS[kernel][0], arguments)
        result, sums = result[..., : self.value.shape[3]], sums.flatten(2)[..., : len(queries), None]
        if kernel == "cpu" and len(keys) < self.all_keys:
            # Where infinite keys make all scores -inf, it gives zeros. Such a block must get no weight beside others.
            has_inf = arguments["key"].isinf().any((2, 3), keepdim=True)
            is_empty = has_inf & (sums == 0) & (result == 0).all(3, keepdim=True)
            sums = sums.masked_fill(is_empty, torch.finfo(sums.dtype).min)
        return result, sums

    def _backward(
        self, queries: range, keys: range, is_causal: bool, grad: Tensor, result: Tensor, sums: Tensor
    ) -> list[Tensor]:
        kernel, arguments = self._arguments(queries, keys, is_causal)
        if kernel != "cudnn":
            sums = rows.pad(sums.squeeze(3), 2, 0, -len(queries) % 32 if kernel == "efficient" else 0)
        if kernel == "efficient":
            result = in_order(result, TOKENS_FIRST)
        # Kernels read their generator's state only with dropout.
        state = grad.new_empty([2], dtype=torch.uint64) if kernel == "flash" else grad.new_empty([], dtype=torch.int64)
        arguments |= dict.fromkeys(("grad_out", "grad_out_"), _prepared(grad, kernel))
        arguments |= {"out": _prepared(result, kernel), "logsumexp": _aligned(sums.contiguous())}
        arguments |= {"philox_seed": state, "philox_offset": state, "grad_input_mask": [True, True, True, False]}
        arguments |= {"cum_seq_q": None, "cum_seq_k": None, "max_q": len(queries), "max_k": len(keys)}
        gradients = schemas.call(KERNELS[kernel][1], arguments)
        return [each[..., : like.shape[3]] for each, like in zip(gradients, (self.query, self.key, self.value))]


@functools.cache
def _cpu_loses_nan(dtype: torch.dtype, keys: int) -> bool:
    """Tell whether the CPU's kernel gives zeros where all scores are NaN. It does if they fill no vector, unmasked."""
    if not 0 < keys < FEW_KEYS:
        return False
    with tracing.real_tensors(), tracing.without_autocast():
        nans = torch.full([1, 1, keys, 1], math.nan, dtype=dtype, device="cpu")
        return not KERNELS["cpu"][0](nans, nans, torch.ones_like(nans))[0].isnan().any()


def _count_before(spans: Sequence[range], row: int) -> int:
    return sum(len(range(span.start, min(span.stop, row))) for span in spans)


def causal_blocks(queries: Sequence[range], keys: Sequence[range]) -> Blocks:
    """Split causal attention into blocks, from the global positions of a rank's queries and keys.

    Queries [a, b) see all keys before a, and a triangle of keys [a, b).
    """
    blocks, start = [], 0
    for span in queries:
        edges = {edge for run in keys for edge in (run.start, run.stop) if edge in span}
        for first, stop in itertools.pairwise(sorted({span.start, span.stop, *edges})):
            before, upto = _count_before(keys, first), _count_before(keys, stop)
            seen = [(range(before), False), (range(before, upto), True)]
            blocks.append((range(start, start + stop - first), [each for each in seen if each[0]]))
            start += stop - first
    return blocks


def masked_blocks(queries: range, keys: Sequence[range], visible: IndexRange) -> Blocks:
    """Split masked attention into blocks with only the keys in the mask's index range, so a band costs linear time."""
    step, blocks = run_length(len(queries)), []
    for start in range(0, len(queries), step):
        run = queries[start : start + step]
        spans = visible.rows(run.start, run.stop)
        ends = [range(_count_before(keys, span.start), _count_before(keys, span.stop)) for span in spans]
        held = [span for span in ends if span]
        seen = [(range(held[0].start, held[-1].stop), False)] if held else []
        blocks.append((range(start, start + len(run)), seen))
    return blocks


def _prepared(x: Tensor, kernel: str) -> Tensor:
    x = rows.pad(x, 3, 0, -x.shape[3] % 8) if kernel == "flash" else x
    return _aligned(x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format))


def _aligned(x: Tensor) -> Tensor:
    """Copy `x` if it starts at an address that GPU kernels reject, as a slice or a part of a received buffer may."""
    if not x.is_cuda or x.storage_offset() * x.itemsize % ALIGNMENT == 0:
        return x
    order = dim_order(x)
    return rows.unpack(F.pad(rows.pack([x], order, x), [0, 1]), [x.shape], order)[0]  # Inductor would drop a clone


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else mask
