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
_POINTERS_THEN_SIZES = re.compile(r"[^,]+\*(,[^,]+\*)*(,(const )?int64_t)*")


@dataclass(frozen=True)
class _Kernel:
    types: Sequence[str]  # of its arguments: pointers, and then sizes
    include: str
    definition: str

    @property
    def sizes(self) -> int:
        return sum(not kind.endswith("*") for kind in self.types)

    @property
    def pointers(self) -> int:
        return len(self.types) - self.sizes


def _source(kernels: Sequence[_Kernel], width: int, sizes: int) -> str:
    """Write one C++ file whose entry point takes a kernel's number, `width` pointers and `sizes` integers."""
    lines, cases = [kernels[0].include], []
    for number, kernel in enumerate(kernels):
        lines.append(f"namespace k{number} {{\n__attribute__((noinline)) static {kernel.definition}\n}}")
        pointers = [f"({kind})p{at}" for at, kind in enumerate(kernel.types[: kernel.pointers])]
        arguments = ", ".join([*pointers, *(f"s{at}" for at in range(kernel.sizes))])
        cases.append(f"case {number}: return k{number}::kernel({arguments});")
    given = "".join([*(f", void* p{at}" for at in range(width)), *(f", int64_t s{at}" for at in range(sizes))])
    return "\n".join([*lines, f'extern "C" void kernel(int64_t number{given}) {{ switch (number) {{', *cases, "}}\n"])


def _call(entry: Callable[..., None], number: int, count: int, spare: int, zeros: Sequence[int], *given: Any) -> None:
    """Call a kernel with `count` pointers. The entry point's further arguments are filled with anything."""
    entry(number, *given[:count], *given[:1] * spare, *given[count:], *zeros)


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
        if plain and _POINTERS_THEN_SIZES.fullmatch(",".join(types)):
            return _Kernel(types, *plain.groups())
        return bind(self, types, source)

    def build(self: AsyncCompile, scope: dict[str, Any]) -> None:
        names, files = [name for name, value in scope.items() if isinstance(value, _Kernel)], []
        for start in range(0, len(names), KERNELS_IN_A_FILE):
            kernels = {name: scope[name] for name in names[start : start + KERNELS_IN_A_FILE]}
            width, sizes = (max(getattr(each, name) for each in kernels.values()) for name in ("pointers", "sizes"))
            types = ["int64_t", *["void*"] * width, *["int64_t"] * sizes]
            files.append((kernels, width, sizes, bind(self, types, _source(list(kernels.values()), width, sizes))))
        for kernels, width, sizes, entry in files:
            function = entry.result() if isinstance(entry, CodeCacheFuture) else entry
            for number, (name, kernel) in enumerate(kernels.items()):
                spare = width - kernel.pointers, [0] * (sizes - kernel.sizes)
                scope[name] = functools.partial(_call, function, number, kernel.pointers, *spare)
        wait(self, scope)

    with mock.patch.multiple(AsyncCompile, cpp_pybinding=record, wait=build):
        yield
