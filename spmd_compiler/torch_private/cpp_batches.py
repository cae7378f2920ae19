"""A patch that makes Inductor compile a graph's C++ kernels in a few files, instead of one file each.

The C++ compiler takes over a second for any file, however small, and every collective cuts a kernel in two.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

KERNELS_IN_A_FILE = 48
_PLAIN = re.compile(r'\s*(#include <torch/csrc/inductor/cpp_prefix.h>)\s*extern "C"\s+(void\s+kernel\(.*)', re.DOTALL)


@dataclass(frozen=True)
class _Kernel:
    types: Sequence[str]  # of its arguments, which are all pointers
    include: str
    definition: str


def _source(kernels: Sequence[_Kernel], width: int) -> str:
    """Write one C++ file whose entry point takes a kernel's number and `width` pointers, and calls that kernel."""
    lines, cases = [kernels[0].include], []
    for number, kernel in enumerate(kernels):
        lines.append(f"namespace k{number} {{\n__attribute__((noinline)) static {kernel.definition}\n}}")
        arguments = ", ".join(f"({kind})p{at}" for at, kind in enumerate(kernel.types))
        cases.append(f"case {number}: return k{number}::kernel({arguments});")
    pointers = "".join(f", void* p{at}" for at in range(width))
    return "\n".join(
        [*lines, f'extern "C" void kernel(int64_t number{pointers}) {{ switch (number) {{', *cases, "}}\n"]
    )


def _call(entry: Callable[..., None], number: int, spare: int, *tensors: Any) -> None:
    entry(number, *tensors, *tensors[:1] * spare)


@contextlib.contextmanager
def batching_cpp_kernels() -> Iterator[None]:
    """Patch `AsyncCompile` to batch C++ kernels, since one compiler run for each makes compiling slow.

    A generated module requests its kernels one by one, and then waits for them all. The requests are only recorded
    here, and the wait compiles them.
    """
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CodeCacheFuture

    bind, wait = AsyncCompile.cpp_pybinding, AsyncCompile.wait

    def record(self: AsyncCompile, types: list[str], source: str) -> Any:
        plain = _PLAIN.fullmatch(source)
        if plain and types and all(kind.endswith("*") for kind in types):
            return _Kernel(types, *plain.groups())
        return bind(self, types, source)

    def build(self: AsyncCompile, scope: dict[str, Any]) -> None:
        names, files = [name for name, value in scope.items() if isinstance(value, _Kernel)], []
        for start in range(0, len(names), KERNELS_IN_A_FILE):
            kernels = {name: scope[name] for name in names[start : start + KERNELS_IN_A_FILE]}
            width = max(len(kernel.types) for kernel in kernels.values())
            entry = bind(self, ["int64_t", *["void*"] * width], _source(list(kernels.values()), width))
            files.append((kernels, width, entry))
        for kernels, width, entry in files:
            function = entry.result() if isinstance(entry, CodeCacheFuture) else entry
            for number, (name, kernel) in enumerate(kernels.items()):
                scope[name] = functools.partial(_call, function, number, width - len(kernel.types))
        wait(self, scope)

    with mock.patch.multiple(AsyncCompile, cpp_pybinding=record, wait=build):
        yield
