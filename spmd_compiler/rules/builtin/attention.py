"""Scaled dot-product attention. Where torch has a fused kernel for it, it stays one op until a rank runs it."""

import math
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from spmd_compiler.local import own_ops, rows
from spmd_compiler.local.fused_attention import (
    FEW_KEYS,
    KERNELS,
    Attention,
    Blocks,
    additive,
    causal_blocks,
    masked_blocks,
)
from spmd_compiler.local.local_op import LocalOp
from spmd_compiler.local.memory_order import with_order_of
from spmd_compiler.local.plain_attention import PLAIN, PlainAttention
from spmd_compiler.local.running_totals import running_softmax
from spmd_compiler.rules.factors import Factor, Ring, Roles, RowWindow, ShardingOption, TensorSpec, broadcast_roles
from spmd_compiler.rules.known import range_of_mask
from spmd_compiler.rules.registry import Cost, Family, index_range_finder, local, merge
from spmd_compiler.sharding.blocks import Visibility
from spmd_compiler.sharding.index_ranges import IndexRange, IndexRanges
from spmd_compiler.sharding.placements import SUM
from spmd_compiler.torch_private import schemas, tracing

aten = torch.ops.aten
ATTENTION = Family("attention", Cost.LIBRARY_CALL)
Tensor = torch.Tensor
ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, str kernel"
MAX_CAUSAL_SPANS = 32  # each costs two kernel calls; a rank whose queries are more scattered builds a mask
MAX_PLAIN_SCORES = 1 << 22  # beyond it, a fused kernel stands in for eager mode's plain form, to save their memory
_torch_attention = partial(tracing.torch_composite, aten.scaled_dot_product_attention.default)


@own_ops.define(f"attention({ARGUMENTS}) -> (Tensor, Tensor)")
def attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Return the result, and each query's sum of weights as an exponent and a factor."""
    sums = query.new_empty(*query.shape[:-1], 2, dtype=torch.promote_types(query.dtype, torch.float32))
    return own_ops.empty_resized(query, query.ndim - 1, value.shape[-1]), sums


@own_ops.define(f"attention_backward(Tensor grad, {ARGUMENTS}, Tensor result, Tensor sums) -> (Tensor, Tensor, Tensor)")
def attention_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, (query, key, value)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.set_materialize_grads(False)
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:  # as for an unused result of a module with a backward hook
        return (None,) * 7
    saved = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return *attention_backward(grad, *saved[:4], *ctx.options, *saved[4:]), None, None, None, None
    # Under create_graph=True. The fused backward has no derivative, so the plain form stands in.
    query, key, value = operands = [x.view_as(x) for x in saved[:3]]  # one tensor may be all three
    result = _attend_plainly(query, key, value, saved[3], 0.0, ctx.options[0], ctx.options[1])
    found = iter(torch.autograd.grad(result, [x for x in operands if x.requires_grad], grad, create_graph=True))
    return *(next(found) if x.requires_grad else None for x in operands), None, None, None, None


torch.library.register_autograd(attention, _differentiate, setup_context=_remember)


def _four_dims(x: Tensor, like: Tensor) -> Tensor:
    """Reshape to [batch, head, token, channel], which the kernels take."""
    if like.ndim > 4 and x.ndim > 3:
        return x.expand(*like.shape[:-3], -1, -1, -1).flatten(0, -4)
    return x[(None,) * (4 - x.ndim)]


def _for_kernels(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Any]:
    """Reshape the operands for the kernels. Keys and values that heads share are expanded only now, after any send."""
    key, value = (x.expand(*query.shape[:-2], -1, -1) for x in (key, value))
    return [x if x is None else _four_dims(x, query) for x in (query, key, value, mask)]


def _fused_kernel(tensors: Sequence[Tensor | None], **options: Any) -> str | None:
    """Name the kernel that torch would pick for the unsharded attention, within the user's `sdpa_kernel`."""
    return _kernel_among(tracing.attention_result_and_ops(_attend_contiguously, *tensors, **options)[1])


def _attend_contiguously(*given: Any, **options: Any) -> Tensor:
    return _torch_attention(*(x if x is None else x.contiguous() for x in _for_kernels(*given)), **options)


def _kernel_among(called: Container[Any]) -> str | None:
    return next((name for name, (forward, _) in KERNELS.items() if forward in called), None)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    is_fused: bool = True,
) -> Tensor:
    """Attend by one op where a kernel can. `is_fused` says whether eager mode takes one."""
    # A kernel's dropout would depend on the mesh.
    is_plain = not dropout and not (mask is not None and mask.requires_grad)
    is_shared = key.ndim == query.ndim and all(size in (1, full) for size, full in zip(key.shape[:-2], query.shape))
    can_fuse = is_plain and is_shared and key.shape[:-2] == value.shape[:-2]
    if can_fuse and (kernel := _fused_kernel([query, key, value, mask], is_causal=is_causal)):
        keys = int(key.shape[-2])
        is_small = keys < FEW_KEYS or keys * math.prod(map(int, query.shape[:-1])) <= MAX_PLAIN_SCORES
        return attention(query, key, value, mask, is_causal, scale, PLAIN if is_small and not is_fused else kernel)[0]
    return _attend_plainly(query, key, value, mask, dropout, is_causal, scale)


def _attend_plainly(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Tensor:
    mask = None if mask is None else additive(mask, query.dtype)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, is_causal, scale=scale)[0]


@ATTENTION.composite(aten.scaled_dot_product_attention)
def keep_attention_fused(*args: Any, **kwargs: Any) -> Tensor:
    given = schemas.bind(aten.scaled_dot_product_attention.default, args, kwargs)
    query, key, value, mask, *options, grouped = given.values()
    expected, called = tracing.attention_result_and_ops(_torch_attention, *args, **kwargs)
    options.append(is_fused := bool(_kernel_among(called)))
    if not torch.is_grad_enabled() or is_fused:
        return with_order_of(_attend_in_groups(query, key, value, mask, grouped, options), expected)
    # A kernel saves these for its backward. Eager mode's unfused form does not, so the model may write to them later.
    copies = {id(x): x.clone() for x in (query, key, value, mask) if x is not None}  # a shared one is sent once
    query, key, value, mask = copies[id(query)], copies[id(key)], copies[id(value)], copies.get(id(mask))
    return with_order_of(_attend_in_groups(query, key, value, mask, grouped, options).clone(), expected)


def _attend_in_groups(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool, options: Sequence[Any]
) -> Tensor:
    if not grouped or query.shape[-3] == key.shape[-3] == value.shape[-3]:
        return _attend(query, key, value, mask, *options)
    # Each group of query heads gets a dimension of its own, along which its keys and values are broadcast.
    groups = math.lcm(int(key.shape[-3]), int(value.shape[-3]))
    key, value = (x if x.shape[-3] == groups else x.repeat_interleave(groups // x.shape[-3], -3) for x in (key, value))
    if mask is not None and mask.ndim > 2:
        mask = mask.unflatten(-3, (min(groups, mask.shape[-3]), -1))
    result = _attend(query.unflatten(-3, (groups, -1)), key.unsqueeze(-3), value.unsqueeze(-3), mask, *options)
    return result.flatten(-4, -3)


@index_range_finder(attention, attention_backward)
def visible_keys(given: dict[str, Any]) -> Iterator[tuple[str, IndexRange | None]]:
    if given["mask"]:
        yield "keys", range_of_mask(given["mask"])


@ATTENTION.rule(attention, attention_backward)
def attention_rule(
    operands: tuple[TensorSpec, ...],
    query: TensorSpec,
    key: TensorSpec,
    value: TensorSpec,
    mask: TensorSpec | None,
    is_causal: bool,
    kernel: str,
    out: tuple[TensorSpec, ...],
    index_ranges: IndexRanges,
) -> Iterator[ShardingOption]:
    of_keys, tokens = out[1:] if len(out) == 3 else (), query.ndim - 2
    of_queries = [spec for spec in (*operands, *out) if spec not in (key, value, *of_keys)]
    for dim in range(tokens):
        yield Factor({**dict.fromkeys(of_keys, SUM), **broadcast_roles(query, dim, [*operands, *out])})
    queries = broadcast_roles(query, tokens, of_queries)
    keys: Roles = dict.fromkeys([key, value, *of_keys], tokens)
    by_query = Factor({**queries, **dict.fromkeys(of_keys, SUM)}, may_gather=False)
    yield by_query
    for _, seen in index_ranges:
        yield Factor({**queries, **dict.fromkeys(keys, RowWindow(tokens, seen.rows))})
    if mask and mask.ndim and mask.shape[-1] == key.shape[-2] > 1:
        keys[mask] = -1
    by_key = Factor({**dict.fromkeys(out, SUM), **keys})
    # The plain form computes all scores, so that a hidden NaN spreads as in eager mode.
    visibility = Visibility() if kernel == PLAIN else Visibility(is_causal, dict(index_ranges).get("keys"))
    yield Ring(by_query, by_key, visibility=visibility)
    yield Ring(by_key, by_query, splits_replicated=False)


@merge(attention)
def merge_blocks(total: Sequence[Tensor], part: Sequence[Tensor]) -> Sequence[Tensor]:
    return running_softmax(*total, *part)


def _on_this_rank(call: LocalOp) -> Attention | PlainAttention:
    """Set up this rank's attention: its kernel, its slice of the mask, and the blocks of queries and keys to run."""
    query, key, value, mask = (call.args[name] for name in ("query", "key", "value", "mask"))
    dim, kernel, scale = query.ndim - 2, call.args["kernel"], call.args["scale"]
    query_info, key_info = call.infos["query"], call.infos["key"]
    # The rank may have only the keys that its queries can see.
    if call.index_ranges and mask.shape[-1] not in (1, key.shape[dim]):
        of_mask, last = call.infos["mask"], mask.ndim - 1
        if of_mask.is_sharded(last):
            mask = mask.index_select(last, of_mask.locate(last, key_info.positions(dim))[0])
        else:
            mask = rows.read_rows(mask, last, tuple(key_info.spans(dim)))
    blocks: Blocks = [(range(query.shape[dim]), [(range(key.shape[dim]), False)])]
    if call.args["is_causal"]:
        is_scattered = len(query_info.spans(dim)) > MAX_CAUSAL_SPANS and (kernel != "flash" or key_info.is_sharded(dim))
        if not key.shape[dim] or (mask is None and not is_scattered and kernel != PLAIN):
            blocks = causal_blocks(query_info.spans(dim), key_info.spans(dim))
        else:
            seen = additive(query_info.positions(dim)[:, None] >= key_info.positions(dim), query.dtype)
            mask = seen if mask is None else additive(mask, query.dtype) + seen
            kernel = "efficient" if kernel == "flash" else kernel  # which takes no mask
    elif call.index_ranges and not any(
        getattr(each, "repeats", 1) > 1 for each in (*query_info.layout, *key_info.layout)
    ):
        blocks = masked_blocks(query_info.spans(dim)[0], key_info.spans(dim), call.index_ranges[0][1])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query, key, value, mask = _for_kernels(query, key, value, mask)
    if kernel == PLAIN:
        return PlainAttention(query, key, value, mask, scale)
    return Attention(kernel, query, key, value, mask, scale, blocks, key_info.global_shape[dim])


@local(attention)
def attend_locally(call: LocalOp) -> list[Tensor]:
    return [x.reshape(*call.x.shape[:-1], -1) for x in _on_this_rank(call).forward(is_partial=call.out.is_partial)]


@local(attention_backward)
def attend_backward_locally(call: LocalOp) -> list[Tensor]:
    gradients = _on_this_rank(call).backward(*(_four_dims(call.args[n], call.x) for n in ("grad", "result", "sums")))
    shapes = [call.args[name].shape for name in ("query", "key", "value")]
    return [x.reshape(*shapes[0][:-2], *shape[-2:]).sum_to_size(shape) for x, shape in zip(gradients, shapes)]


# In inference, torch's attention layers call fused ops. These take them apart again.


def _multi_head(inputs: Sequence[Tensor], heads: int, *weights: Tensor) -> Tensor:
    in_weight, in_bias, out_weight, out_bias = weights
    projected = (F.linear(*each) for each in zip(inputs, in_weight.chunk(3), in_bias.chunk(3)))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    attended = _attend(query, key, value, None, 0.0, False, None)
    return F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)


@ATTENTION.rewrite(aten._native_multi_head_attention)
def fused_attention(*args: Any, **kwargs: Any) -> Any:
    given = schemas.bind(aten._native_multi_head_attention.default, args, kwargs)
    if given["mask"] is not None or given["need_weights"]:
        return NotImplemented
    return _multi_head(args[:3], args[4], *args[5:9]), args[0].new_empty(0)


@ATTENTION.rewrite(aten._transformer_encoder_layer_fwd)
def fused_encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    (use_gelu, norm_first, eps), first_norm, second_norm = args[4:7], args[7:9], args[9:11]
    if any(mask is not None for mask in args[15:16]):
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        return _multi_head([x] * 3, heads, *args[:4])

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *args[11:13])
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), *args[13:15])

    for branch, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        normalize = partial(F.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + branch(normalize(x)) if norm_first else normalize(x + branch(x))
    return x
