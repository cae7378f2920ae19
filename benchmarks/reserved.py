"""The memory that the allocator reserves for one inner rank's ring and transpose, on mock GPUs.

tests/mock_cuda/run benchmarks/reserved.py
"""

import contextlib
import gc
from collections.abc import Callable

import mock_cuda
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import spmd_compiler
from spmd_compiler.runtime.world import join_world

RANKS, STEPS = 8, 4
WAYS = ("host in step", "host ahead", "reduce-overhead")


def attend(x: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(x.sin(), x * 0.5, x.cos())


def transform(x: torch.Tensor) -> torch.Tensor:
    return torch.fft.irfft(torch.fft.rfft(x.sin(), dim=2), dim=2).cos()


LAYERS = {"ring": (attend, torch.bfloat16), "transpose": (transform, torch.float32)}


def stacked(layer: Callable[[torch.Tensor], torch.Tensor], count: int) -> Callable[[torch.Tensor], torch.Tensor]:
    def model(x: torch.Tensor) -> torch.Tensor:
        for _ in range(count):
            x = x + layer(x)
        return x

    return model


def reserved_bytes(form: str, way: str, layers: int = 4, op_by_op: bool = False) -> int:
    """The peak of a few forwards and backwards. Each shard has 16 MiB."""
    layer, dtype = LAYERS[form]
    with mock_cuda.playing(1, RANKS), mock_cuda.host_ahead() if way == "host ahead" else contextlib.nullcontext():
        join_world()  # which drops what earlier code has left with its process group
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        local = torch.empty(16, 1, 16384 // dtype.itemsize, 64, dtype=dtype, device="cuda")
        x = DTensor.from_local(local, init_device_mesh("cuda", (RANKS,)), [Shard(2)]).requires_grad_()
        mode = way if way == "reduce-overhead" else None
        compiled = spmd_compiler.compile(stacked(layer, layers), strict=True, mode=mode, compile_after=STEPS * op_by_op)
        for step in range(STEPS):
            if step == 1:  # compiling allocates too
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            torch.compiler.cudagraph_mark_step_begin()
            x.grad = None
            compiled(x).to_local().backward(local)
            torch.cuda.synchronize()
        return torch.cuda.max_memory_reserved() - before


if __name__ == "__main__":
    rows = [[form, *(reserved_bytes(form, way) >> 20 for way in WAYS)] for form in LAYERS]
    print(tabulate(rows, ("MiB reserved", *WAYS), tablefmt="github"))
