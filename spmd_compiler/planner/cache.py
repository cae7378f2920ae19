"""The plan cache: a folder of JSON files beside Inductor's cache, and the keys for both.

Inductor's own keys hold neither the rank nor our options, so we add ours to them. A hit there skips our passes, so what
a rank must still know of its plan is stored here.
"""

import contextlib
import functools
import hashlib
import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir, package
from spmd_compiler.cost.op_kinds import tf32_settings
from spmd_compiler.options.parse import Options
from spmd_compiler.planner.inputs import InputRoles
from spmd_compiler.planner.pins import pins_in
from spmd_compiler.rules import REGISTRY
from spmd_compiler.torch_private import dynamo, inductor, node_meta, tracing


def digest(*parts: object) -> str:
    """Hash values by their `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def tensor_digest(x: torch.Tensor) -> str:
    """Hash the contents of a real tensor, on the host."""
    with tracing.real_tensors():
        dense = x.detach().to_dense().resolve_conj().resolve_neg().cpu()
        flat = dense.contiguous().as_strided((x.numel(),), (1,))  # `view` would keep any stride of a single element
        return hashlib.sha1(flat.view(torch.uint8).numpy().data).hexdigest()


@functools.cache
def _source_digest() -> str:
    # The C++ kernels are left out: their library has a cache key of its own.
    return digest([file.read_bytes() for file in package.source_files()])


def compiler_digest() -> str:
    """Hash this package's source and the rules that the user has registered."""
    return digest(_source_digest(), sorted(REGISTRY.user_rules.items()))


def graph_digest(module: fx.GraphModule, examples: Sequence[Any]) -> str:
    """Hash all that the joint graph of a Dynamo graph depends on, and its source lines."""
    inputs = [
        (x.shape, x.stride(), x.dtype, x.device.type, x.requires_grad) if isinstance(x, torch.Tensor) else str(x)
        for x in examples
    ]
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    state = torch.__version__, torch.is_grad_enabled(), torch.get_default_dtype(), autocast
    graphs = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    code = [(each.code, list(map(node_meta.stack_trace, each.graph.nodes))) for each in graphs]
    return digest(code, inputs, state)


def settings_digest(module: fx.GraphModule, roles: InputRoles, options: Options) -> str:
    """Hash all that a plan depends on, apart from the graph's ops and the mesh."""
    chosen = (
        options.shard,
        options.strict,
        options.machine_on(ir.device_of(map(dynamo.traced_value, module.graph.nodes))),
        tf32_settings(),
        options.memory_budget,
        options.shares_budget,
        options.kernels,
        options.gradient_dtype,
        options.halo_depth,
        options.eager_random,
        tracing.attention_settings(),
    )
    positions = [sorted(each) for each in (roles.weights, roles.parameters, roles.written)]
    return digest(
        compiler_digest(), chosen, pins_in(module), roles.main, roles.trainable_input, roles.constant_indices, positions
    )


def store(key: str, value: Any) -> None:
    """Write an entry atomically. If that fails, the next run plans again."""
    with contextlib.suppress(OSError):
        file = _file(key)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(value))
        draft.replace(file)


def load(key: str) -> Any:
    """Return an entry, or None if it is missing or damaged."""
    try:
        return json.loads(_file(key).read_text())
    except (OSError, ValueError):
        return None


def _file(key: str) -> Path:
    return inductor.inductor_cache_dir() / "spmd" / f"{key}.json"
