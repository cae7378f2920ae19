"""Which differences between two ranks' tensors a check sees, and which it takes for rounding."""

import pytest
import torch
from crowd import Crowd, call
from torch.testing._internal.two_tensor import TwoTensor

from spmd_compiler.runtime.checks.checksums import COPIED_WHOLE, CPU_CHUNK
from spmd_compiler.runtime.checks.pending import DATA, CheckedTensor, SeenTensors


@pytest.fixture(scope="module")
def difference():
    """Gives the error for one list of tensors on each rank, or None. The ranks are past their first check."""
    crowd = Crowd((2, 1))

    def compare(*lists, may_round=False, before_the_check=lambda: None):
        for checker, tensors in zip(crowd.checkers, lists):
            checker.seen = SeenTensors()
            checker.watch(CheckedTensor(x, f"tensor {at}", DATA, may_round) for at, x in enumerate(tensors))
        before_the_check()
        first, second = crowd.run(call)
        assert first == second
        return first if isinstance(first, str) else None

    compare([], [])
    return compare


@pytest.mark.parametrize("size", [5, 2042, COPIED_WHOLE + 1, CPU_CHUNK + 3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.complex64])
def test_one_bit_is_enough(difference, dtype, size):
    x = (torch.rand(size) * 90 + 10).to(dtype)
    x[:2] = torch.tensor([1, 2])
    swapped, flipped = x.clone(), [x.clone(), x.clone()]
    swapped[:2] = torch.tensor([2, 1])
    flipped[0].view(torch.uint8)[0] ^= 1
    flipped[1].view(torch.uint8)[-1] ^= 128
    assert not difference([x], [x.clone()])
    assert all(difference([x], [other]) for other in (swapped, *flipped, -x, x.roll(1021 if size > 1021 else 1)))


@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int8, torch.uint16, torch.complex64])
@pytest.mark.parametrize("width", [8, 514])
def test_elements_that_change_or_move_are_seen(difference, dtype, may_round, width):
    image = (torch.rand(2, 3, 64, width) * 90 + 10).round()
    for layout in (lambda x: x, lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x[..., 1:]):
        changes = [image.flip(0), image.flip(3), image.clone(), image.clone()]
        changes[2][0, 1, 5, 7] += 9
        changes[3][-1, -1, -1, -1] += 9
        own = [layout(image.to(dtype))]
        assert not difference(own, [layout(image.to(dtype, copy=True))], may_round=may_round)
        assert all(difference(own, [layout(each.to(dtype))], may_round=may_round) for each in changes)


@pytest.mark.parametrize("size", [1000, 300_000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_is_allowed_at_any_scale(difference, dtype, size):
    for x in (torch.randn(size), torch.ones(size), torch.randn(size) * 1e-30, torch.randn(size) * 1e30):
        x = x.to(dtype)
        assert not difference([x], [x * (1 + torch.finfo(dtype).eps)], may_round=True)
        assert difference([x], [x * 2], may_round=True)


@pytest.mark.parametrize("size", [100, 300_000])
def test_values_that_are_not_finite_count_and_hide_nothing(difference, size):
    x, ends = torch.randn(size), torch.tensor([3, size - 1])
    with_nan, mask = x.index_fill(0, ends, torch.nan), torch.zeros(size).index_fill(0, ends, -torch.inf)
    assert not difference([with_nan, mask], [with_nan.clone(), mask.clone()], may_round=True)
    assert difference([with_nan], [with_nan * 2], may_round=True)
    assert difference([mask], [mask.roll(1)], may_round=True)
    assert difference([x.index_fill(0, ends, -1e9)], [(x + 0.1).index_fill(0, ends, -1e9)], may_round=True)


@pytest.mark.parametrize("may_round", [False, True])
def test_one_tensor_among_hundreds_is_named(difference, may_round):
    """Its neighbours are a million times as large."""
    tensors = [torch.randn(1 + 37 * at) * 1e6 for at in range(300)] + [torch.empty(0), torch.tensor(3)]
    tensors[200] /= 1e6
    others = [x.clone() for x in tensors]
    assert not difference(tensors, others, may_round=may_round)
    others[200][5] += 1
    assert "tensor 200 on rank 1" in difference(tensors, others, may_round=may_round)
    assert difference([tensors[0], -tensors[0]], [-tensors[0], tensors[0]], may_round=may_round)


def test_a_difference_counts_though_the_call_has_overwritten_it(difference):
    own, other = [torch.ones(3), torch.ones(3)], [torch.ones(3), torch.zeros(3)]
    assert "tensor 0 or a tensor beside it" in difference(own, other, before_the_check=lambda: other[1].fill_(1))


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_):
        raise AssertionError("the check ran a subclass's code")


@pytest.mark.parametrize(
    "kind",
    [
        lambda x: x.as_subclass(Tagged),
        lambda x: TwoTensor(torch.ones_like(x), x),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x[0, 0].expand(999, 999),
        lambda x: x.to(torch.complex64).conj(),
        lambda x: x.half().requires_grad_(),
        lambda x: x.to(torch.float8_e5m2),
        lambda x: x > 1,
    ],
)
@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_any_kind_of_tensor_is_compared(difference, kind, may_round):
    x = torch.ones(4, 4)
    own, same, other = kind(x), kind(x.clone()), kind(x * 2)
    with torch.autocast("cpu"):
        assert not difference([own, torch.ones(2).half()], [same, torch.ones(2).half()], may_round=may_round)
    assert difference([own], [other], may_round=may_round)
