"""The patches that shorten Inductor's work: those that keep its loops, and the one that joins copies."""

import contextlib
import re

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch._inductor import metrics
from torch._inductor.codegen import cpp
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import run_and_get_code
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from spmd_compiler.torch_private.cpp_batches import batching_cpp_kernels
from spmd_compiler.torch_private.even_pieces import joining_even_pieces
from spmd_compiler.torch_private.repeated_work import sparing_repeated_work


def compile_anew(function, inputs, patch, dynamic=False):
    """Check the compiled function against eager mode, and return its C++ kernels."""
    torch.compiler.reset()
    metrics.reset()
    with patch, batching_cpp_kernels(), torch._inductor.config.patch(fx_graph_cache=False):
        got, sources = run_and_get_code(torch.compile(function, dynamic=dynamic), *inputs)
    torch.testing.assert_close(got, function(*inputs))
    return re.findall(r"cpp_pybinding\((.*?)'''\)", "".join(sources), re.DOTALL)


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


def loops_of_all_kinds(x, odd):
    variance, mean = torch.var_mean(x, 0)
    y = F.pad(((x - mean) * variance.rsqrt()).relu(), (0, 0, 1, 1))
    return (
        y.t().contiguous() + 1,
        y.softmax(1),
        y.repeat_interleave(2, 1).sum(1),
        (odd.t() * 2).contiguous(),
        odd.sum(0),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_same_kernels_take_less_work(monkeypatch, dynamic):
    inputs, work = (torch.randn(30, 64), torch.randn(19, 37)), []
    questions = counting(monkeypatch, Scheduler, "can_fuse")
    for patch in (contextlib.nullcontext(), sparing_repeated_work(on_cpu=True)):
        work.append((compile_anew(loops_of_all_kinds, inputs, patch, dynamic), len(questions)))
        questions.clear()
    (kernels, all_questions), (same_kernels, fewer_questions) = work
    assert kernels and same_kernels == kernels
    assert fewer_questions < all_questions


def test_a_stride_is_read_off_as_sympy_finds_it():
    x, y, size = sympy.symbols("x0 x1 s0", integer=True, nonnegative=True)
    linear = [x, y, sympy.Integer(3), 5 * x + y + 2, size * x + 2 * x + y, x * y, x + FloorDiv(y, 4)]
    indices = [*linear, x * x + x, FloorDiv(x, 32), ModularIndexing(x, 1, 64) + x, y * (x + 1), x * FloorDiv(x, 3)]
    expected = [cpp.stride_at_vec_range(index, x, 16) for index in indices]
    with sparing_repeated_work(on_cpu=True):
        assert [cpp.stride_at_vec_range(index, x, 16) for index in indices] == expected


@pytest.mark.parametrize(
    "starts, copies",
    [
        ([0, 24, 48, 72], 1),
        ([3, 3, 3, 3], 1),
        ([1, 6, 11, 16], 1),
        ([0, 30, 60, 61], 2),
        ([72, 48, 24, 0], 4),
    ],
)
def test_evenly_spaced_pieces_are_copied_by_one_loop(starts, copies):
    def join(x, other):
        return torch.cat([other[:24].view(3, 8), *(x[start : start + 24].view(3, 8) for start in starts)])

    compile_anew(join, (torch.randn(100), torch.randn(100)), joining_even_pieces())
    assert metrics.ir_nodes_pre_fusion == copies + 2  # with the other tensor's copy, and the concatenation itself


@pytest.mark.parametrize("dynamic", [False, True])
def test_pieces_keep_their_values_whatever_their_strides(dynamic):
    def join(x, y):
        rows = [x[:, 0], x[:, 2], x[:, 4], y[:, 6], x[:, 6], x[0], x[1], x[2, :3], x[3, :3]]
        return torch.cat(rows), torch.stack([x[0], x[1], x[2]]), torch.cat([x[:, :2], x[:, 2:4], x[:, 4:6]], 1)

    assert compile_anew(join, (torch.randn(9, 9), torch.randn(9, 9)), joining_even_pieces(), dynamic)
