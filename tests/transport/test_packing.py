"""Messages of several types in one buffer."""

import pytest
import torch

from spmd_compiler.transport.packing import PackedAllToAll, PeerBuffers


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_halves_beside_float32_keep_their_size_and_every_bit(half):
    bits = torch.randint(-(1 << 31), 1 << 31, (999,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    tensors = [bits.view(half)[:1001], bits.view(torch.float32), torch.tensor([-0.0, torch.inf, torch.nan])]
    sent = []

    def echo(op, x, *_):
        sent.append(x.nbytes)
        return x

    packed = PackedAllToAll([PeerBuffers([[x]], [[tuple(x.shape)]], x, [0]) for x in tensors], echo)
    assert sent == [sum(x.nbytes for x in tensors)]
    for at, x in enumerate(tensors):
        ((got,),) = packed.received(at)
        assert got.dtype == x.dtype and torch.equal(got.view(torch.int16), x.view(torch.int16))
