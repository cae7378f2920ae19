"""Small models whose forward is a given function."""

from itertools import pairwise

import torch
from torch import nn


class Program(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter)
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)
        self.double()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def convolutions(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Conv2d(*pair, 3, padding=1), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def around(middle):
    """`middle` between two convolutions."""
    return Program(lambda self, x: self.last(middle(self.first(x))), first=convolutions(2, 4), last=convolutions(4, 2))


class Reversal(torch.autograd.Function):
    """The identity, with its gradient negated."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def stop(x=None):
    torch._dynamo.graph_break()
    return x
