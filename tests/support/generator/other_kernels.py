"""Results that torch leaves open, as another kernel gives them: ties, long sums, and how far a NaN spreads."""

import re

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from spmd_compiler.torch_private.tracing import without_backend

aten = torch.ops.aten
# These add one term after another, so that their own error grows with the length.
SUMS_IN_TURN = aten.renorm.default, aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default


def other_result(op, args, kwargs):
    """Return another valid result of this call, or None if it has only one."""
    if op is aten.topk.default:
        return _stable_topk(*args)
    if op is aten.native_batch_norm.default and args[0].numel():  # its kernel adds in turn, which drifts on a constant
        own = op(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs)
        return tuple(x.to(like.dtype) for x, like in zip(decomposition_table[op](*args, **kwargs), own))
    if op in SUMS_IN_TURN and args[0].dtype == torch.float32:
        return op(args[0].double(), *args[1:]).float()
    if op is aten.convolution_backward.default and args[0].dtype == torch.float32:  # a small shard gets this kernel
        return _without_onednn(op, *args, **kwargs)
    kernel = next(
        (each for pattern, each in KERNELS.items() if re.fullmatch(pattern, op.overloadpacket.__name__)), None
    )
    return kernel(op, *args, **kwargs) if kernel and not _are_finite(args) else None


def _are_finite(args):
    return all(x.isfinite().all() for x in tree_leaves(args) if torch.is_tensor(x) and x.is_floating_point())


def _stable_topk(x, k, dim=-1, largest=True, sorted=True):
    """Compute `topk` with the first of equal values."""
    return tuple(each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=largest, stable=True))


def _other_gelu(op, x, **options):
    """Swap inf and NaN in `gelu(inf)`. Torch's own kernel gives inf, and oneDNN's, for a dense tensor, NaN."""
    result = op(x, **options)
    return result.masked_fill(x.isposinf(), torch.inf).masked_fill(result.isposinf(), torch.nan)


def _without_zero_times_inf(op, x, *args, **kwargs):
    """Resize, with inf where only an infinite tap makes NaN. At an edge, ATen reads a tap again with the weight 0."""
    result = op(x, *args, **kwargs)
    return result.masked_fill(result.isnan() & ~op(x.masked_fill(x.isinf(), 0), *args, **kwargs).isnan(), torch.inf)


def _element_by_element(op, *args, **kwargs):
    """Give the operands gaps. A NaN takes another branch in a CPU's scalar code, and on a GPU, than in vector code."""
    return op(*tree_map_only(torch.Tensor, lambda x: torch.stack([x, x], -1)[..., 0], args), **kwargs)


def _without_onednn(op, *args, **kwargs):
    """Convolve with ATen's own kernel, which adds terms in turn, and multiplies by the padding that oneDNN skips."""
    with without_backend("mkldnn"):
        return op(*args, **kwargs)


def _in_float32(op, *args, **kwargs):
    """Sample in float32. The cast of a NaN to an index is undefined, and gives 0 in a CPU's bfloat16."""
    results = op(*tree_map_only(torch.Tensor, lambda x: x.float() if x.itemsize == 2 else x, args), **kwargs)
    return tree_map_only(torch.Tensor, lambda x: x.to(args[0].dtype), results)


KERNELS = {
    "gelu": _other_gelu,
    r"upsample_\w*(linear|cubic)\dd": _without_zero_times_inf,
    r"(hard\w+|elu|leaky_relu|soft(plus|shrink)|threshold)_backward": _element_by_element,
    "convolution(_backward)?": _without_onednn,
    r"grid_sampler_\dd(_backward)?": _in_float32,
}


class SkippingMaskedKeys(TorchFunctionMode):
    """Attends without reading masked keys and values, as a kernel does that skips whole blocks.

    A CPU's fused kernel takes a row of NaN scores for a masked one. With `fused`, so does this, if eager mode has.
    """

    def __init__(self, fused):
        super().__init__()
        self.fused = fused

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention and not _are_finite(args[:3]):
            with sdpa_kernel(SDPBackend.MATH):
                result = _attend(*args, **kwargs or {})
            is_fused = self.fused and (result.isnan() & (function(*args, **kwargs or {}) == 0)).any()
            return _attend(*args, **kwargs or {}) if is_fused else result
        return function(*args, **kwargs or {})


def _attend(query, key, value, mask=None, is_causal=False, **options):
    """It works in float64, where few weights underflow to 0, as they need not within a block."""
    if query.dtype != torch.float64:
        dtype = F.scaled_dot_product_attention(query, key, value).dtype
        mask = mask.double() if mask is not None and mask.is_floating_point() else mask
        return _attend(query.double(), key.double(), value.double(), mask, is_causal, **options).to(dtype)
    if is_causal:
        mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if mask is None or mask.dtype != torch.bool:
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    rows = (
        F.scaled_dot_product_attention(query[..., [at], :], key[..., seen, :], value[..., seen, :], **options)
        for at, seen in enumerate(mask)
    )
    return torch.cat(list(rows), -2)
