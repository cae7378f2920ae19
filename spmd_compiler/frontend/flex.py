"""Rewrites `flex_attention` as attention under a mask, which the rules can shard.

    before:  flex_attention(q, k, v, block_mask)       after:  attention(q, k, v, mask_mod(b, h, i, j))

The indices are ranges that broadcast. Where the mask is a band, a rank computes only the blocks of it that it needs.
"""

import functools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from spmd_compiler import ir
from spmd_compiler.local.fused_attention import FEW_KEYS
from spmd_compiler.torch_private import node_meta
from spmd_compiler.torch_private.dynamo import traced_value

MAX_SCORES = 1 << 30  # that may be computed as a tensor, for a `score_mod` that does more than add
NO_BLOCKS = 1 << 30  # the block size of a call without a block mask


def spell_out_flex_attention(module: fx.GraphModule) -> None:
    """Rewrite each `flex_attention` in a Dynamo graph. One that cannot be rewritten falls back to a gather."""
    graph = module.graph
    for node in [node for node in graph.nodes if getattr(node.target, "__name__", "") == "flex_attention"]:
        previous = node.prev
        with graph.inserting_before(node):
            results = _spelled_out(module, node)
        if results is None:
            continue
        while (previous := previous.next) is not node:
            node_meta.copy_provenance(previous, node)
        for user in list(node.users):
            result = results[user.args[1]].node  # type: ignore[index]
            node_meta.copy_meta(result, user)
            user.replace_all_uses_with(result)
            graph.erase_node(user)
        graph.erase_node(node)
        module.recompile()


def _wide_attention(query: Any, key: Any, value: Any, bias: Any, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """Attend in float32. A fused kernel takes its bias in the queries' dtype, which rounds it more than flex does."""
    with torch.autocast(query.device.type, enabled=False):
        query, key, value = (x.to(dtype).float() for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True).to(dtype)


def _is_scalar_code(mod: fx.GraphModule) -> bool:
    """Return whether a mod computes only with scalars, and so does the same for tensors that broadcast."""
    return all(getattr(traced_value(node), "ndim", 0) == 0 for node in mod.graph.nodes if node.op.startswith("call"))


def _only_adds(score_mod: fx.GraphModule) -> bool:
    """Return whether `score_mod` only adds terms to the score, so that they can be passed as a bias."""
    node = score_mod.graph.find_nodes(op="placeholder")[0]
    while len(node.users) == 1 and (user := next(iter(node.users))).op != "output":
        is_added = user.target is operator.add or (user.target is operator.sub and user.args[0] is node)
        if not is_added or user.args.count(node) > 1:
            return False
        node = user
    return len(node.users) == 1


def _spelled_out(module: fx.GraphModule, node: Any) -> list[Any] | None:
    """Insert the nodes that replace a call. Return proxies for its results, or None if it must stay."""
    tracer = fx.proxy.GraphAppendingTracer(module.graph)
    proxy_of = functools.partial(fx.Proxy, tracer=tracer)
    score_mod, mask_mod = (getattr(module, each.target) for each in (node.args[3], node.args[4][-1]))
    query, key, value, _, _, scale, _, of_scores, of_mask = ir.map_arguments(node, proxy_of)[0]
    like, of_keys = traced_value(node.args[0]), traced_value(node.args[1])
    sizes = [*map(int, like.shape[:3]), int(of_keys.shape[2])]
    is_masked = any(index.users for index in mask_mod.graph.find_nodes(op="placeholder")[2:4])
    is_fused = bool(node.users) and _only_adds(score_mod) and all(user.args[1] == 0 for user in node.users)
    if not (_is_scalar_code(score_mod) and _is_scalar_code(mask_mod) and (is_fused or math.prod(sizes) <= MAX_SCORES)):
        return None
    if not is_masked and node.args[4][-2] != NO_BLOCKS:  # the blocks alone say what is seen
        return None

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return tracer.create_proxy("call_function", function, args, {**kwargs, "device": like.device})

    indices = [call(torch.arange, n, dtype=torch.int32).view([-1] + [1] * (3 - dim)) for dim, n in enumerate(sizes)]
    mask, wide = mask_mod(*indices, *of_mask) if is_masked else None, torch.promote_types(like.dtype, torch.float32)
    if is_fused:
        if has_bias := any(each.op.startswith("call") for each in score_mod.graph.nodes):
            bias = score_mod(call(torch.zeros, [1] * 4, dtype=wide), *indices, *of_scores).to(wide)
            mask = bias if mask is None else torch.where(mask, bias, -math.inf)
        if mask is None and sizes[3] < FEW_KEYS and like.is_cpu:  # unmasked, the kernel would make zeros of a NaN
            mask = call(torch.ones, [1], dtype=torch.bool)
        mask = None if mask is None else mask[(None,) * 4].flatten(0, -4)
        if has_bias and (dtype := traced_value(next(iter(node.users))).dtype) != wide:
            return [tracer.create_proxy("call_function", _wide_attention, (query, key, value, mask, scale, dtype), {})]
        return [F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)]
    key, value = (x.repeat_interleave(sizes[1] // int(of_keys.shape[1]), 1) for x in (key, value))
    scores = score_mod(query.to(wide) @ key.to(wide).transpose(2, 3) * scale, *indices, *of_scores)
    scores = scores if mask is None else torch.where(mask, scores, -math.inf)
    is_blind = (scores == -math.inf).all(3, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(3).masked_fill(is_blind, 0)
    return [weights.to(like.dtype) @ value, scores.logsumexp(3) / math.log(2), scores.amax(3) / math.log(2)]
