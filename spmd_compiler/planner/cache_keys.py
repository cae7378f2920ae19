"""What Inductor's caches must know about us. Their own keys hold no rank."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import package
from spmd_compiler.rules import REGISTRY
from spmd_compiler.runtime.fingerprints import digest
from spmd_compiler.torch_private import node_meta

aten = torch.ops.aten


@functools.cache
def _source_digest() -> str:
    # The C++ kernels are left out: their library has a cache key of its own.
    return digest([file.read_bytes() for file in package.source_files()])


def compiler_digest() -> str:
    """Changes with this package's source and with the rules that users have registered."""
    return digest(_source_digest(), sorted(REGISTRY.user_rules.items()))


def graph_digest(module: fx.GraphModule, examples: Sequence[Any]) -> str:
    """Changes with all that the joint graph of a Dynamo graph depends on, and with its source lines."""
    inputs = [
        (x.shape, x.stride(), x.dtype, x.device.type, x.requires_grad) if isinstance(x, torch.Tensor) else str(x)
        for x in examples
    ]
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    state = torch.__version__, torch.is_grad_enabled(), torch.get_default_dtype(), autocast
    graphs = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    code = [(each.code, list(map(node_meta.stack_trace, each.graph.nodes))) for each in graphs]
    return digest(code, inputs, state)
