"""Passes a `.data` that a call has assigned on to the tensors that stood for the same one in earlier calls.

In one process, autograd saves a weight itself. So the backward of an earlier call reads the weight's latest `.data`.
"""

import torch
from torch.utils.weak import WeakTensorKeyDictionary

_earlier = WeakTensorKeyDictionary()  # by the user's tensor: its stand-ins, as long as autograd keeps them


def pass_on_data(theirs: torch.Tensor, stand_in: torch.Tensor) -> None:
    known = _earlier.setdefault(theirs, WeakTensorKeyDictionary())
    for each in list(known):
        if (each.shape, each.dtype) == (stand_in.shape, stand_in.dtype):
            each.data = stand_in.data
    known[stand_in] = True
