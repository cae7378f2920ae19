"""Follows the numbers that go into our DTensors outside a call, until ranks can compare them.

One rank alone may scale its shard, as for a log, so ranks cannot compare the factor then. The result carries it
instead, up to the next op that sends or the next call.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from spmd_compiler.eager.values import Base, Scalars
from spmd_compiler.outside.dtensor import ShardedDTensor

MAX_TENSORS = 8  # the latest so many, since a running mean would collect one in every step
NUMBERS = (int, float, complex, np.number)


def carriers(tensors: Sequence[Any]) -> Sequence[Any]:
    """Shorten a foreach op's list for `scalars_in`: in an optimizer's, all tensors carry the same."""
    try:
        carried = [x._link.value.scalars for x in tensors]
    except AttributeError:  # a view, or no DTensor of ours
        return tensors
    return tensors[:1] if len(set(map(id, carried))) == 1 else tensors


def scalars_in(operands: Iterable[Any]) -> Scalars | None:
    """Collect the numbers and plain tensors of one element among an op's operands, and those that they carry."""
    digests: list[int] = []
    tensors: dict[int, torch.Tensor] = {}
    for x in operands:
        if isinstance(x, ShardedDTensor):
            if type(value := x._link.value) is not Base:  # a view's indices are numbers too
                digests.append(zlib.crc32(repr([call.args for call in value.chain]).encode()))
                value = value.base
            if carried := value.scalars:
                digests.append(carried.digest)
                for each in carried.tensors:
                    tensors[id(each)] = each
        elif isinstance(x, NUMBERS):
            digests.append(hash(x) if x == x else 0)  # that of a NaN is its address
        elif type(x) in (list, tuple):
            is_simple = set(map(type, x)) == {float} and not math.isnan(sum(x))  # as an optimizer's step sizes are
            numbers = x if is_simple else (each for each in x if isinstance(each, NUMBERS) and each == each)
            digests.append(hash(tuple(numbers)))
        elif isinstance(x, torch.Tensor) and not isinstance(x, DTensor) and x.numel() == 1:
            tensors[id(x)] = x.detach() if x.requires_grad else x
    if not (digests or tensors):
        return None
    digest = digests[0] if len(digests) == 1 else hash((*digests,))
    return Scalars(digest, tuple(tensors.values())[-MAX_TENSORS:] if tensors else ())
