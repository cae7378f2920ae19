"""A graph's C++ kernels share a file."""

import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache

from spmd_compiler.torch_private.cpp_batches import batching_cpp_kernels


def test_kernels_with_different_arguments_come_from_one_file(monkeypatch):
    def function(x, index):
        y = (x.sin() @ x).cos() @ x
        return (y + x + index.double()).sum(0), index * 2

    sources, load = [], CppPythonBindingsCodeCache.load_pybinding_async

    def noting(types, source, *args, **kwargs):
        sources.append(source)
        return load(types, source, *args, **kwargs)

    monkeypatch.setattr(CppPythonBindingsCodeCache, "load_pybinding_async", noting)
    inputs = torch.randn(40, 40, dtype=torch.float64), torch.arange(40)
    with batching_cpp_kernels():
        got = torch.compile(function)(*inputs)
    torch.testing.assert_close(got, function(*inputs))
    assert [source.count("namespace k") for source in sources] == [3]
