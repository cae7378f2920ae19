"""Recurrent layers in float32, for which eager mode has kernels that keep a workspace."""

import pytest
import torch
from far_reaching import Net
from torch import nn

from spmd_compiler.testing import check


def recurrent(layer, autocast=False):
    def forward(self, x):
        with torch.autocast("cpu", enabled=autocast):
            return self.layer(x * 2)

    return Net(forward, layer=layer)


@pytest.mark.parametrize("layer", [nn.LSTM, *(pytest.param(each, marks=pytest.mark.slow) for each in (nn.GRU, nn.RNN))])
def test_the_batch_stays_sharded(layer):
    assert not check(recurrent(layer(2, 2)), torch.randn(2, 5, 2), shard=1, strict=True).plan.fallbacks


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::spmd_compiler.FallbackWarning")
@pytest.mark.parametrize("autocast", [False, True])
def test_layers_in_both_directions_along_sharded_time(autocast):
    if autocast and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("on this CPU, eager mode has no LSTM in bfloat16")
    layer = nn.LSTM(2, 2, 2, dropout=0.0 if autocast else 0.5, bidirectional=True)
    check(recurrent(layer, autocast), torch.randn(3, 1, 2), shard=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::spmd_compiler.FallbackWarning")
def test_a_packed_sequence():
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x * 2, [2, 4, 3], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.layer(packed)[0])

    check(Net(forward, layer=nn.LSTM(2, 2)), torch.randn(4, 3, 2, requires_grad=True), shard=0)
