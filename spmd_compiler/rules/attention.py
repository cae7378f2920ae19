"""Scaled dot-product attention. It stays one op until each rank lets torch pick a kernel for its own queries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from .. import ops, torch_private
from ..factors import Factor, Hint, Port, broadcast_roles
from ..memory_order import with_order_of
from ..placements import SUM
from ..registry import composite, local, rewrite, rule
from ..site import Site

aten = torch.ops.aten
Tensor = torch.Tensor
ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale"


@ops.define(f"attention({ARGUMENTS}) -> Tensor")
def attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return ops.empty_resized(query, query.ndim - 1, value.shape[-1])


@ops.define(f"attention_backward(Tensor grad, {ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
def attention_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, (query, key, value)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None


torch.library.register_autograd(attention, _differentiate, setup_context=_remember)


@composite(aten.scaled_dot_product_attention)
def keep_attention_whole(*args: Any, **kwargs: Any) -> Tensor:
    given = torch_private.bind(aten.scaled_dot_product_attention.default, args, kwargs)
    query, key, value, mask, dropout, is_causal, scale, grouped = given.values()
    stock = torch_private.stock_result(F.scaled_dot_product_attention, *args, **kwargs)
    if grouped:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    if (
        dropout
        or (mask is not None and mask.requires_grad)
        or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    ):
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
        result = aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, is_causal, scale=scale)[0]
    else:
        result = attention(query, key, value, mask, is_causal, scale)
    return with_order_of(result, stock)


@rule(attention, attention_backward)
def attention_rule(
    x: Port, query: Port, key: Port, value: Port, mask: Port | None, out: Port | tuple[Port, ...]
) -> Iterator[Hint]:
    by_query, by_key = ([query, out], []) if isinstance(out, Port) else ([query, x, out[0]], out[1:])
    for dim in range(query.ndim - 2):
        yield Factor(broadcast_roles(query, dim, [*by_query, *by_key, key, value, mask]))
    # Every query reads every key, so keys and values are gathered, and their gradients summed.
    yield Factor({**broadcast_roles(query, query.ndim - 2, [*by_query, mask]), **dict.fromkeys(by_key, SUM)})


def _attend(site: Site, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mask, is_causal, tile = site.args["mask"], site.args["is_causal"], site.tiles["query"]
    if is_causal and tile.is_cut(-2):
        mask = tile.positions(query.ndim - 2)[:, None] >= torch.arange(key.shape[-2], device=key.device)
        is_causal = False
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=site.args["scale"])


@local(attention)
def attend_locally(site: Site) -> Tensor:
    return _attend(site, site.args["query"], site.args["key"], site.args["value"])


@local(attention_backward)
def attend_backward_locally(site: Site) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        inputs = [site.args[name].detach().requires_grad_() for name in ("query", "key", "value")]
        return torch.autograd.grad(_attend(site, *inputs), inputs, site.x)


# In inference, torch's attention layers call fused ops. These take them apart again.


def _multi_head(inputs: Sequence[Tensor], heads: int, *weights: Tensor) -> Tensor:
    in_weight, in_bias, out_weight, out_bias = weights
    projected = (F.linear(*each) for each in zip(inputs, in_weight.chunk(3), in_bias.chunk(3)))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    return F.linear(attention(query, key, value, None, False, None).transpose(1, 2).flatten(2), out_weight, out_bias)


@rewrite(aten._native_multi_head_attention)
def fused_attention(*args: Any, **kwargs: Any) -> Any:
    given = torch_private.bind(aten._native_multi_head_attention.default, args, kwargs)
    if given["mask"] is not None or given["need_weights"]:
        return NotImplemented
    return _multi_head(args[:3], args[4], *args[5:9]), args[0].new_empty(0)


@rewrite(aten._transformer_encoder_layer_fwd)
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
