"""Build the C++ kernels in `cpp/` on first use, with Inductor's compiler and into its cache."""

import array
import ctypes
import functools
import platform
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from spmd_compiler.kernels.cpu import gelu
from spmd_compiler.torch_private import inductor

FILES = ("common.h", "product.cpp", "depthwise.cpp")


def source() -> str:
    tables = {"OF_VALUE": gelu.OF_VALUE, "DENOMINATOR": gelu.DENOMINATOR}
    constants = [f"constexpr float {name}[] = {{{str(values)[1:-1]}}};" for name, values in tables.items()]
    files = [Path(__file__).with_name("cpp").joinpath(name).read_text() for name in FILES]
    return "\n".join([f"constexpr float LIMIT = {gelu.LIMIT};", *constants, *files])


def is_supported() -> bool:
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_vectors and platform.machine() == "x86_64" and sys.platform == "linux"


@functools.cache
def load() -> ctypes.CDLL | None:
    """Load the kernels, or return None. Each op then calls ATen, so a rank's graph does not depend on its CPU."""
    if not is_supported():
        return None
    try:
        return inductor.compiled_library(source())
    except (RuntimeError, OSError) as error:
        warnings.warn(
            "The CPU kernels of spmd-compiler did not build, so ATen's slower ones run. Point CXX at g++ or clang++, "
            f"or set kernels=False. The cause: {str(error)[-500:]}",
            stacklevel=2,
        )
        return None


def outruns_blas(with_gelu: bool) -> bool:
    """Tell whether our product is faster. On Intel's CPUs torch's BLAS wins, unless it needs a pass for a GELU."""
    return bool((library := load()) and (with_gelu or library.is_amd()))


def call(name: str, tensors: Sequence[torch.Tensor | None], numbers: Sequence[int]) -> None:
    """Call a kernel. Each takes a pointer for each tensor, and then one to its integers."""
    if others := {tensor.dtype for tensor in tensors if tensor is not None} - {torch.float32}:
        raise TypeError(f"The kernel {name} takes float32 tensors, not {others.pop()}.")
    integers = array.array("q", numbers)
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    getattr(load(), name)(*map(ctypes.c_void_p, (*addresses, integers.buffer_info()[0])))
