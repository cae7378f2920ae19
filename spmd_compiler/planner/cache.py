"""The plan cache: a folder of JSON files beside Inductor's cache, and the keys for both.

Inductor's own keys hold neither the rank nor our options, so we add ours to them. A hit there skips our passes, so what
a rank must still know of its plan is stored here. Each entry also goes into `torch.compiler.save_cache_artifacts`, and
`load_cache_artifacts` puts it into the folder `LOADED`.
"""

import contextlib
import functools
import hashlib
import json
import operator
import uuid
from collections.abc import Iterator, Mapping, Sequence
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
from spmd_compiler.torch_private import cache_artifacts, dynamo, inductor, node_meta, tracing

FORMAT = 1
OWN, LOADED = f"spmd/{FORMAT}/own", f"spmd/{FORMAT}/loaded"
Key = Mapping[str, str]  # a digest of each thing that an entry depends on, under the name that users know it by


def digest(*parts: object) -> str:
    """Hash values by their `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def tensor_digest(x: torch.Tensor) -> str:
    """Hash the contents of a real tensor, on the host."""
    with tracing.real_tensors():
        dense = x.detach().to_dense().resolve_conj().resolve_neg().cpu()
        flat = dense.contiguous().as_strided((x.numel(),), (1,))  # `view` would keep any stride of a single element
        return hashlib.sha1(flat.view(torch.uint8).numpy().data).hexdigest()


def constant_digest(value: object) -> str | None:
    """Hash the contents of a constant in a graph."""
    return tensor_digest(value) if type(value) is torch.Tensor and not value.is_meta else None


@functools.cache
def _source_digest() -> str:
    # The C++ kernels are left out: their library has a cache key of its own.
    return digest([file.read_bytes() for file in package.source_files()])


def compiler_digest() -> str:
    """Hash this package's source and the rules that the user has registered."""
    return digest(_source_digest(), sorted(REGISTRY.user_rules.items()))


def code_digest(module: fx.GraphModule) -> str:
    """Hash a graph's code and its constants."""
    nodes = [(each, node) for each in dynamo.graphs_in(module) for node in each.graph.find_nodes(op="get_attr")]
    constants = [constant_digest(operator.attrgetter(node.target)(each)) for each, node in nodes]
    return digest([each.code for each in dynamo.graphs_in(module)], constants, pins_in(module))


def lines_digest(module: fx.GraphModule) -> str:
    """Hash each node's source line and module, which can change with no change to the graph's code."""
    nodes = dynamo.nodes_in(module)
    return digest([(node_meta.stack_trace(node), node_meta.innermost_module(node)) for node in nodes])


def can_key(module: fx.GraphModule) -> bool:
    """Tell whether a key covers all that the plan of this Dynamo graph depends on. None covers a user's function."""
    return not REGISTRY.has_halo_functions and cache_artifacts.is_told_by_code(module)


def settings_key(module: fx.GraphModule, options: Options) -> Key:
    """Hash what a plan depends on, apart from the graph, its inputs and the mesh."""
    chosen = (
        options.shard,
        options.strict,
        options.memory_budget,
        options.shares_budget,
        options.kernels,
        options.gradient_dtype,
        options.halo_depth,
        options.eager_random,
    )
    return {
        "the version of spmd-compiler": _source_digest(),
        "the version of torch": digest(torch.__version__),
        "the rules from register_rule": digest(sorted(REGISTRY.user_rules.items())),
        "the options": digest(chosen),
        "the machine": digest(options.machine_on(ir.device_of(map(dynamo.traced_value, module.graph.nodes)))),
        "torch's settings, such as the grad mode and autocast": digest(
            cache_artifacts.tracing_state(), tf32_settings(), tracing.attention_settings()
        ),
    }


def plan_key(module: fx.GraphModule, examples: Sequence[Any], roles: InputRoles, options: Options) -> Key:
    """Hash what the plan of a Dynamo graph depends on, apart from the mesh."""
    inputs = [
        (x.shape, x.stride(), x.dtype, x.device.type, x.requires_grad) if isinstance(x, torch.Tensor) else str(x)
        for x in examples
    ]
    positions = [sorted(each) for each in (roles.weights, roles.parameters, roles.written)]
    return {
        **settings_key(module, options),
        "the model's code": code_digest(module),
        "the inputs' sizes or types": digest(inputs, roles.main, roles.trainable_input, positions),
        "the contents of an index table": digest(roles.constant_indices),
    }


def store(name: str, value: Any) -> None:
    """Write an entry atomically. If that fails, the next run plans again. `name` may have folders."""
    if cache_artifacts.are_caches_off():
        return
    entry = [_checksum(value), value]
    cache_artifacts.record_json(f"{LOADED}/{name}.json", entry)
    with contextlib.suppress(OSError):
        file = inductor.inductor_cache_dir() / OWN / f"{name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(entry))
        draft.replace(file)


def load(name: str) -> Any:
    """Return an entry, or None if it is missing or damaged."""
    for folder in () if cache_artifacts.are_caches_off() else (OWN, LOADED):
        if (value := _read(inductor.inductor_cache_dir() / folder / f"{name}.json")) is not None:
            cache_artifacts.record_json(f"{LOADED}/{name}.json", [_checksum(value), value])
            return value
    return None


def entries_in(name: str, folders: Sequence[str] = (OWN, LOADED)) -> Iterator[Any]:
    """Yield the entries under a name. Unlike `load`, this adds none to the artifacts."""
    for folder in () if cache_artifacts.are_caches_off() else folders:
        with contextlib.suppress(OSError):
            yield from filter(None, map(_read, sorted((inductor.inductor_cache_dir() / folder / name).glob("*.json"))))


def _checksum(value: Any) -> str:
    return digest(json.dumps(value))


def _read(file: Path) -> Any:
    try:
        checksum, value = json.loads(file.read_text())
    except (OSError, ValueError, TypeError):
        return None
    return value if checksum == _checksum(value) else None
