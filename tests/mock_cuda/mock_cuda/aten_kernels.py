"""Runs ATen's CUDA kernels as the CPU's, on the same memory."""

import contextlib
import math
import os
import warnings

import torch
import torch.nn.functional as F
import torch.utils._pytree as pytree
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from . import is_capturing, lock, note, run_or_capture, state

aten = torch.ops.aten
REAL = """
    empty empty_strided set_ resize_ record_stream is_pinned is_set_to _fused_sdp_choice _efficientzerotensor
"""
LARGE = 1 << 22  # elements, from which a dry run skips any op
MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def on_host(x):
    """A CPU tensor on the same memory, which does not keep that memory allocated."""
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return torch.device("cpu") if isinstance(x, torch.device) else None if isinstance(x, torch.Generator) else x
    storage = x.untyped_storage()
    if not x.numel():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    y = torch.empty(0, dtype=x.dtype, device="cpu").set_(alias, x.storage_offset(), x.shape, x.stride())
    y = y.conj() if x.is_conj() else y
    return y._neg_view() if x.is_neg() else y


@contextlib.contextmanager
def plainly():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisablePythonDispatcher():
        yield


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def empty_as(like, device=None):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device or like.device)


def predicted(op, args, kwargs):
    """The results' layouts, as torch's own fake kernel has them for CUDA."""
    with lock, FakeTensorMode():
        args, kwargs = pytree.tree_map_only(torch.Tensor, empty_as, (args, kwargs))
        return op(*args, **kwargs)


def by_name(op, args, kwargs):
    given = {each.name: each.default_value for each in op._schema.arguments}
    return given | dict(zip(given, args)) | kwargs


def require_alignment(op, args, kwargs):
    """Attention kernels load 16 bytes at a time. cuDNN takes a mask with any length of rows, if it starts so."""
    for name, x in by_name(op, args, kwargs).items():
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
            assert x.data_ptr() % 16 == 0, f"misaligned address: {name} of {op}"
            if name != "logsumexp" and not (name == "attn_bias" and "cudnn" in op.name()):
                *outer, last = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride()))
                is_aligned = last <= 1 and not any(stride * x.itemsize % 16 for stride in outer)
                assert is_aligned, f"misaligned strides {x.stride()}: {name} of {op}"


def attention(op, *args, **kwargs):
    given = by_name(op, args, kwargs)
    assert not given["dropout_p"] and all(given[name].stride(-1) == 1 for name in ("query", "key", "value"))
    q, k, v = (given[name].double() for name in ("query", "key", "value"))
    repeats = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    bias, scale, rows = given.get("attn_bias"), given["scale"] or q.shape[-1] ** -0.5, q.shape[-2]
    is_efficient, is_flash = "efficient" in op.name(), "flash" in op.name()
    assert not (is_flash and q.shape[-1] % 8), "flash attention needs heads of a multiple of 8"
    scores = q @ k.mT * scale + (0 if bias is None else bias)
    if given["is_causal"]:  # flash attention aligns the triangle with the last key
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril((k.shape[-2] - rows) * is_flash)
        scores = scores.masked_fill(~seen, -math.inf)
    if "backward" not in op.name():
        sums = scores.logsumexp(-1).nan_to_num(neginf=0)
        result = (scores - sums[..., None]).exp() @ v
        return [result, F.pad(sums, [0, -rows % 32]) if is_efficient else sums]
    assert given["logsumexp"].is_contiguous() and given["logsumexp"].shape[2] == rows + -rows % 32 * is_efficient
    out = given["out"]
    assert not is_efficient or rows == 1 or out.stride(2) == out.shape[1] * out.shape[3], "the kernel assumes this"
    weights, grad = (scores - given["logsumexp"].flatten(2)[..., :rows, None]).exp(), args[0].double()
    of_scores = weights * (grad @ v.mT - (grad * given["out"]).sum(-1, keepdim=True)) * scale
    return [of_scores @ k, *(x.unflatten(1, (-1, repeats)).sum(2) for x in (of_scores.mT @ q, weights.mT @ grad))]


def widened(op, *args, **kwargs):
    args = pytree.tree_map_only(torch.Tensor, lambda x: x.float() if x.element_size() == 2 else x, args)
    return pytree.tree_leaves([op(*args, **kwargs)])


def wide_product(op, left, right, dtype, out=None):
    return [torch.matmul(left.to(dtype), right.to(dtype), out=out)]


# The CPU has no kernel for these, or one whose results lie otherwise in memory.
SPECIAL = {aten.convolution.default: widened, aten.convolution_backward.default: widened}
SPECIAL |= dict.fromkeys((aten.mm.dtype, aten.mm.dtype_out, aten.bmm.dtype, aten.bmm.dtype_out), wide_product)
for _kind in ("flash", "efficient", "cudnn"):
    for _suffix in ("", "_backward"):
        SPECIAL[getattr(aten, f"_scaled_dot_product_{_kind}_attention{_suffix}").default] = attention


def describe_convolution(op, args):
    """The weight's shape, the backend, its memory format, and the number of activations that ATen would copy."""
    *activations, weight = args[: 2 + ("backward" in op.name())]
    geometry, wanted = args[len(activations) + 2 :][:6], args[10:] and args[10][:2]
    backend = torch._C._select_conv_backend(activations[-1], weight, None, *geometry)
    form = torch._C._conv_determine_backend_memory_format(activations[-1], weight, backend)
    copies = sum(not x.is_contiguous(memory_format=form) for x in activations)
    parts = "+".join(name for name, needed in zip(("input", "weight"), wanted) if needed) or "forward"
    return parts, "x".join(map(str, weight.shape)), backend.name, str(form).removeprefix("torch."), copies


def fill(targets, values):
    for target, value in zip(targets, values):
        if isinstance(target, torch.Tensor) and value is not None:
            target.copy_(value.reshape(target.shape))


def kernel_of(op):
    names = [each.name for each in op._schema.arguments]
    written = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    is_product = op.overloadpacket in (aten.mm, aten.addmm, aten.bmm)

    def compute(args, kwargs):
        if op in SPECIAL:
            return SPECIAL[op](op, *args, **kwargs)
        if op is aten.cudnn_grid_sampler.default:
            return aten.grid_sampler_2d(*args, 0, 0, True)
        if op is aten.cudnn_grid_sampler_backward.default:
            return aten.grid_sampler_2d_backward(args[2], *args[:2], 0, 0, True, [True, True])
        pairs = zip(op._schema.arguments, args)
        has_number = any(str(a.type) == "Tensor" and isinstance(x, int | float) for a, x in pairs)
        target = op.overloadpacket if has_number else op
        return (torch._decomp.decomposition_table[op] if "cudnn_batch_norm" in op.name() else target)(*args, **kwargs)

    def deferred(args, kwargs, hosts, skipped):
        """The results are allocated now. They are filled now, at each replay of a graph, or never."""
        if written:
            given = dict(zip(names, args)) | kwargs
            results = tuple(given[name] for name in written)[: len(op._schema.returns)]
            results, targets = results[0] if len(results) == 1 else results or None, []
        else:
            results = pytree.tree_map_only(torch.Tensor, empty_as, predicted(op, args, kwargs))
            targets = list(map(on_host, pytree.tree_leaves([results])))

        def step():
            with plainly(), torch.no_grad():
                fill(targets, pytree.tree_leaves([compute(*hosts)]))

        if not skipped:
            run_or_capture(step)
        return results

    def immediate(args, kwargs, hosts, device):
        def on_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            result = empty_as(value, device)
            on_host(result).copy_(value)
            return result

        result, back = compute(*hosts), {}
        sides = (dict(zip(names, each[0])) | each[1] for each in ((args, kwargs), hosts))
        for x, host in zip(*(tensors_in([side.get(name) for name in written]) for side in sides)):
            if x.shape != host.shape:
                on_host(x.resize_(host.shape)).copy_(host)
            back[id(host)] = x
        return pytree.tree_map(lambda value: back[id(value)] if id(value) in back else on_device(value), result)

    def kernel(*args, **kwargs):
        with plainly():
            tensors = tensors_in((args, kwargs))
            devices = {x.device for x in tensors if x.is_cuda or (x.ndim and x.is_floating_point())}
            if op is aten._local_scalar_dense.default or (op is aten.copy_.default and args[0].is_cpu):
                assert not is_capturing(), f"{op} reads the device during a capture"
                is_asynchronous = op is aten.copy_.default and args[2:] == (True,)
                note("to_host_later" if is_asynchronous else "to_host", op, args[0].numel() * args[0].itemsize)
            elif len(devices) > 1 and op is not aten.copy_.default:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}")
            if SPECIAL.get(op) is attention:
                require_alignment(op, args, kwargs)
            hosts, largest = pytree.tree_map(on_host, (args, kwargs)), max(map(torch.numel, tensors), default=0)
            skipped = state.dry and (op in SPECIAL or is_product or largest >= LARGE)
            if not skipped and sum(x.numel() * x.itemsize for x in tensors) > MEMORY / 4:
                raise MemoryError(f"{op} would fill this machine's memory. Use mock_cuda.dry().")
            if op in SPECIAL or skipped or is_capturing():
                results = deferred(args, kwargs, hosts, skipped)
            else:
                device = next((x.device for x in tensors if x.is_cuda), kwargs.get("device"))
                results = immediate(args, kwargs, hosts, device)
            details = describe_convolution(op, args) if SPECIAL.get(op) is widened else ()
            size = sum(x.numel() * x.itemsize for x in tensors_in(args[0] if results is None else results))
            note("aten", op.overloadpacket.__name__, size, *details)
            return results

    return kernel


_library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    for _name in {*_names, "aten::copy_", "aten::convolution"}:
        _packet, _, _overload = _name.removeprefix("aten::").partition(".")
        if _name.startswith("aten::") and _packet not in REAL.split():
            _op = getattr(getattr(aten, _packet), _overload or "default")
            if not _op.is_view:
                _library.impl(_op, kernel_of(_op), "CUDA", allow_override=True)
