"""Local rewrites equal the ops that they replace."""

import itertools
import math
import platform
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import COMM_CONFIG, inner_collectives, simulate, tensor, traced
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from spmd_compiler import ir
from spmd_compiler.kernels import kernels_for
from spmd_compiler.kernels.cpu import KERNELS, cpp_ops, gelu, library, reductions
from spmd_compiler.local.single_windows import convolve_safely
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.passes.localize import localize
from spmd_compiler.planner.pipeline import Planner
from spmd_compiler.transport import collectives

aten = torch.ops.aten


def kernel_for(op, tensors):
    return kernels_for(tensors[0].device).form_of(op, tensors)


def absorbed(node):
    return getattr(ir.info(node).kernel, "absorbed", False)


FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default


@st.composite
def convolutions(draw):
    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(dims)]

    dims, kind = (
        draw(st.integers(1, 3)),
        draw(st.sampled_from(["patches", "skipping", "spreading", "depthwise", "dense", "any"])),
    )
    kernel, padding, dilation, stride = each(1, 3), each(0, 3), each(1, 2), [1] * dims
    inputs, outputs, groups, transposed = draw(st.integers(1, 4)), draw(st.integers(1, 4)), 1, False
    size = [extra + step * (taps - 1) for extra, step, taps in zip(each(1, 4), dilation, kernel)]
    if kind == "patches":
        stride, padding, dilation, size = kernel, [0] * dims, [1] * dims, [a * b for a, b in zip(kernel, each(1, 3))]
    elif kind == "spreading":
        stride, padding, dilation, transposed = kernel, [0] * dims, [1] * dims, True
    elif kind == "skipping":
        kernel, padding, stride = [1] * dims, [0] * dims, each(1, 3)
    elif kind == "depthwise":
        groups = outputs = inputs
    elif kind == "any":
        stride, groups, transposed = each(1, 2), draw(st.integers(1, 2)), draw(st.booleans())
        inputs, outputs = inputs * groups, outputs * groups
        assume(not transposed or all(2 * pad < extent for pad, extent in zip(padding, size)))
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    geometry = stride, padding, dilation, transposed, [0] * dims, groups
    return (draw(st.integers(1, 2)), inputs, *size), (*channels, *kernel), outputs, geometry


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=300)
@given(convolutions())
@example(((2, 1, 5, 3), (4, 1, 3, 3), 4, ([1, 2], [1, 0], [2, 1], False, [0, 0], 1)))
@example(((2, 3, 9, 1), (3, 1, 3, 3), 1, ([1, 2], [1, 0], [1, 1], True, [0, 0], 1)))
def test_convolutions(dtype, case):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in case[:3])
    kernels, geometry = KERNELS.forms[dtype], case[3]
    close = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}  # sums in another order
    y = FORWARD(x, weight, bias, *geometry)
    torch.testing.assert_close(convolve_safely(FORWARD, kernels[FORWARD], x, weight, bias, *geometry), y, **close)
    backward = torch.randn_like(y), x, weight, list(bias.shape), *geometry, [True] * 3
    torch.testing.assert_close(convolve_safely(BACKWARD, kernels[BACKWARD], *backward), BACKWARD(*backward), **close)


@pytest.fixture(params=["C++", "C++ on 3 threads", "ATen"])
def implementation(request, monkeypatch):
    if request.param == "ATen":
        monkeypatch.setattr(library, "load", lambda: None)
    elif not library.is_supported():
        pytest.skip("the C++ kernels need Linux and AVX2")
    else:
        assert library.load()
    monkeypatch.setattr(library, "outruns_blas", lambda _: request.param != "ATen")
    torch.set_num_threads(3 if "threads" in request.param else 1)
    yield
    torch.set_num_threads(1)


def integers(*shape):
    """Sums of their products are exact in float32, in any order."""
    return torch.randint(-3, 4, shape).float()


def test_products_across_every_edge_of_a_block(implementation):
    sizes = itertools.product([0, 1, 5, 55], [0, 1, 7, 131, 300], [1, 9, 41, 403])
    for (m, k, n), flips in itertools.product(sizes, itertools.product([False, True], repeat=2)):
        left = integers(k, m).t() if flips[0] else integers(m, k)
        right = integers(n, k).t() if flips[1] else integers(k, 2 * n)[:, ::2]
        bias = integers(n)
        assert torch.equal(cpp_ops.product(left, right), left @ right)
        assert torch.equal(cpp_ops.product(left, right, bias), left @ right + bias)
        for flags in ((True, False), (False, True)):
            a, b = (F.gelu(x.double()) if flag else x.double() for x, flag in zip((left, right), flags))
            bound = 1e-6 * (left.abs() @ right.abs())
            assert ((cpp_ops.product(left, right, None, flags) - a @ b).abs() <= bound).all()


@pytest.mark.parametrize(
    ("shape", "weight_shape", "stride", "padding", "dilation", "groups"),
    [
        ((2, 21, 37, 43), (21, 1, 7, 7), 1, (3, 0), 1, 21),
        ((1, 16, 17, 70), (16, 1, 3, 5), 1, 6, (2, 1), 16),
        ((1, 33, 20, 33), (33, 1, 2, 9), 1, 1, 1, 33),
        ((1, 8, 19, 35), (8, 1, 4, 3), 1, 2, (1, 3), 8),
        ((1, 8, 19, 35), (8, 1, 3, 3), 1, 6, 6, 8),
        ((2, 64, 13, 17), (50, 64, 3, 3), 1, 1, 1, 1),
        ((1, 3, 40, 45), (7, 3, 7, 7), 2, (3, 0), 1, 1),
        ((2, 16, 7, 9, 11), (13, 16, 3, 2, 3), (2, 1, 2), (1, 2, 0), (1, 2, 1), 1),
    ],
)
def test_convolutions_of_several_tiles(implementation, shape, weight_shape, stride, padding, dilation, groups):
    x, weight, bias = integers(*shape), integers(*weight_shape), integers(weight_shape[0])
    steps = [list(each) if isinstance(each, tuple) else [each] * (x.ndim - 2) for each in (stride, padding, dilation)]
    geometry, kernels = (*steps, False, [0] * (x.ndim - 2), groups), KERNELS.forms[torch.float32]
    y = FORWARD(x.double(), weight.double(), bias.double(), *geometry)
    assert torch.equal(kernels[FORWARD](x, weight, bias, *geometry).double(), y)
    operands, rest = (integers(*y.shape), x, weight), (list(bias.shape), *geometry, [True] * 3)
    expected = BACKWARD(*(each.double() for each in operands), *rest)
    for got, wanted in zip(kernels[BACKWARD](*operands, *rest), expected, strict=True):
        assert torch.equal(got.double(), wanted)


def test_output_padding_that_is_as_wide_as_the_stride(implementation):
    x, weight, geometry = integers(1, 8, 9, 11), integers(8, 4, 3, 3), ([1, 1], [0, 0], [2, 2], True, [1, 0], 1)
    grad = integers(*FORWARD(x, weight, None, *geometry).shape)
    rest = None, *geometry, [False, True, False]
    expected = BACKWARD(grad.double(), x.double(), weight.double(), *rest)[1]
    assert torch.equal(KERNELS.forms[torch.float32][BACKWARD](grad, x, weight, *rest)[1].double(), expected)


def test_operands_of_two_types_are_left_for_aten_to_refuse():
    single, double = torch.ones(256, 256), torch.ones(256, 256, dtype=torch.float64)
    assert kernel_for(aten.mm.default, [single, single, single])
    assert not kernel_for(aten.mm.default, [single, double, single])
    with pytest.raises((TypeError, RuntimeError), match=r"float32|dtype"):
        cpp_ops.product(single, double)


def test_nan_spreads_only_where_it_does_in_aten(implementation):
    x, grad, weight = integers(1, 8, 9, 13), integers(1, 8, 7, 11), integers(8, 1, 3, 3)
    x[0, 2, 8, 12] = math.nan
    geometry, kernels = ([1, 1], [0, 0], [1, 1], False, [0, 0], 8), KERNELS.forms[torch.float32]
    assert kernels[FORWARD](x, weight, None, *geometry).isnan().nonzero().tolist() == [[0, 2, 6, 10]]
    for_weight = kernels[BACKWARD](grad, x, weight, None, *geometry, [False, True, False])[1]
    assert for_weight.isnan().nonzero().tolist() == [[2, 0, 2, 2]]


def test_kernels_that_do_not_build_leave_the_work_to_aten(monkeypatch):
    monkeypatch.setattr(library, "is_supported", lambda: True)
    monkeypatch.setattr(library, "source", lambda: "not C++")
    with pytest.warns(UserWarning, match="did not build.*CXX"):
        assert library.load.__wrapped__() is None


@pytest.mark.parametrize(
    ("function", "is_absorbed"),
    [
        (lambda x, w: F.conv2d(F.gelu(x), w), True),
        (lambda x, w: F.linear(F.gelu(x.movedim(1, -1).contiguous()), w.flatten(1), w[:, 0, 0, 0]), True),
        (lambda x, w: (y := F.gelu(x[0, 0].repeat(8, 1))).t() @ y, True),
        (lambda x, w: F.conv2d(F.gelu(x, approximate="tanh"), w), False),
        (lambda x, w: F.conv2d(F.gelu(x), w.expand(-1, -1, 3, 3)), False),
        (lambda x, w: F.conv2d(F.gelu(x), w, stride=2), False),
        (lambda x, w: F.conv2d(y := F.gelu(x), w) + y, False),
        (lambda x, w: (F.conv2d(y := F.gelu(x), w), y), False),
    ],
)
def test_gelu_is_absorbed_only_if_products_alone_read_it(function, is_absorbed):
    x, weight = tensor(1, 8, 50, 47, dtype=torch.float32), tensor(8, 8, 1, 1, dtype=torch.float32)
    simulate(function, x, weight, shard=2, strict=True)
    program = Planner(*traced(function, x, weight), Options(shard=(2,))).partition((3,))
    assert any(map(absorbed, program.graph.nodes)) == is_absorbed


def test_gelu_of_an_input_that_is_overwritten_may_be_absorbed():
    def overwriting(x, weight):
        y = F.conv2d(F.gelu(x), weight)
        x.zero_()
        return y

    x, weight = torch.randn(1, 8, 50, 47), tensor(8, 8, 1, 1, dtype=torch.float32)
    program = Planner(*traced(overwriting, x, weight), Options(shard=(2,))).partition((3,))
    assert [absorbed(node) for node in program.graph.nodes if node.target is aten.gelu.default] == [True]
    simulate(overwriting, x, weight, shard=2)


def test_halos_of_a_convolutional_model_are_sent_channels_last():
    def twice(x, weight):
        return F.conv2d(F.conv2d(x, weight, padding=1), weight, padding=1)

    x, weight = tensor(1, 8, 50, 47, dtype=torch.float32), tensor(8, 8, 3, 3, dtype=torch.float32)
    simulate(twice, x, weight)
    graph = localize(Planner(*traced(twice, x, weight), Options(shard=(3,))).partition((2,)), (0,), COMM_CONFIG).graph
    messages = graph.find_nodes(op="call_function", target=collectives.all_to_all)
    slices = [user for message in messages for user in message.users if user.target is aten.view.default]
    gathered_output = (1, 8, 50, 23)
    assert {ir.type_of(each).shape for each in slices} == {(1, 50, 1, 8), gathered_output}
    joined = [ir.type_of(node).shape for node in graph.find_nodes(op="call_function", target=aten.cat.default)]
    assert (1, 1, 1, 50, 26, 8) in joined  # Inductor stores a concatenation contiguously
    assert not [shape for shape in joined if 24 in shape]  # the slices that come back are added in place


@pytest.mark.parametrize("ranks", [2, 3])
def test_gradients_of_max_pooling_and_of_a_strided_shortcut(ranks):
    def stem(x, first, second):
        return F.conv2d(F.max_pool2d(F.conv2d(x, first, padding=1), 3, 2, 1), second, stride=2)

    shapes = (1, 16, 71, 77), (16, 16, 3, 3), (8, 16, 1, 1)
    plan = simulate(stem, *(integers(*shape).requires_grad_() for shape in shapes), mesh=(ranks,), shard=3)
    assert set(inner_collectives(plan)) == {"halo"}


FAULTS = """
import resource
from spmd_compiler.kernels.cpu import heap
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    held = [bytearray(b"x") * (4 << 20) for _ in range(32)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
counts = [faults(), faults()]
heap.keep_between_steps()
print(counts[1], [faults(), faults()][1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
def test_the_heap_is_kept_between_steps():
    output = subprocess.run([sys.executable, "-c", FAULTS], capture_output=True, check=True, timeout=120).stdout
    before, after = map(int, output.split())
    assert after * 10 < before


@pytest.mark.parametrize("dims", [[0, 2, 3], [2, 3], [-1], [1], [0, 1, 2, 3], [0]])
@pytest.mark.parametrize("width", [7, 32, 1040])
@pytest.mark.parametrize("keepdim", [False, True])
def test_reductions(dims, width, keepdim):
    x = (torch.randn(2, 3, 5, width, dtype=torch.float64) + 1000).to(memory_format=torch.channels_last)
    torch.testing.assert_close(reductions.total(x, dims, keepdim), x.sum(dims, keepdim))
    options = {"correction": 0, "keepdim": keepdim}
    torch.testing.assert_close(reductions.var_mean(x, dims, **options), torch.var_mean(x, dims, **options))


def test_gelu_is_right_to_rounding():
    x = torch.cat([torch.linspace(-8, 8, 400_001), torch.tensor([-1e30, -1e4, 0, 1e-20, 1e4, 1e30])])
    ones = torch.ones_like(x)
    assert ((gelu.forward(x) - F.gelu(x.double())).abs() <= 4e-7 * x.abs()).all()
    assert (gelu.backward(ones, x) - aten.gelu_backward(ones.double(), x.double())).abs().max() < 4e-7
    assert gelu.forward(torch.tensor(math.nan)).isnan() and gelu.backward(ones[0], torch.tensor(math.nan)).isnan()
    assert torch.equal(gelu.forward(x, approximate="tanh"), F.gelu(x, approximate="tanh"))


@pytest.mark.parametrize(("enabled", "op"), [(True, "spmd.product"), (False, "aten.convolution")])
def test_the_pass_can_be_switched_off(enabled, op):
    planner = Planner(*traced(F.conv2d, torch.ones(1, 8, 64, 64), torch.ones(8, 8, 1, 1)), Options(kernels=enabled))
    names = set(map(ir.op_name, localize(planner.partition((2,)), (0,), COMM_CONFIG).graph.nodes))
    assert names & {"spmd.product", "aten.convolution"} == {op}


def test_no_kernel_is_used_on_a_device_where_it_was_not_measured():
    assert kernel_for(FORWARD, [torch.empty(1 << 20)])
    assert not kernel_for(FORWARD, [torch.empty(1 << 20, device="meta")])


def test_keeping_freed_memory_is_an_option_of_its_own():
    given = [{}, {"kernels": False}, {"keep_freed_memory": False}, {"kernels": False, "keep_freed_memory": True}]
    assert [parse_options(each).keep_freed_memory for each in given] == [True, False, False, True]
