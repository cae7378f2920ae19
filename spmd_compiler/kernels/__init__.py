"""Faster forms of local ops. Each is listed only for the devices and types on which it was measured to help.

It may import torch_private, sharding and local.
"""

import torch

from spmd_compiler.kernels import cpu
from spmd_compiler.kernels.kernel_set import KernelSet

_BY_DEVICE, _NONE = {"cpu": cpu.KERNELS}, KernelSet()


def kernels_for(device: torch.device) -> KernelSet:
    return _BY_DEVICE.get(device.type, _NONE)
