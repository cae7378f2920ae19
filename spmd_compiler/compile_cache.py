"""What Inductor's caches must know about us. Their own keys hold no rank."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from . import ir, passes, torch_private
from .fallbacks import Fallback, find_fallbacks
from .memory_order import dim_order
from .registry import REGISTRY

_COPIES = (torch.ops.aten.clone.default, torch.ops.aten._unsafe_view.default)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parent
    folders = (package, package / "rules", Path(passes.__file__).parent)
    return digest([file.read_bytes() for folder in folders for file in sorted(folder.glob("*.py"))])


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
    code = [(each.code, [node.meta.get("stack_trace") for node in each.graph.nodes]) for each in graphs]
    return digest(code, inputs, state)


def _plan_digest(program: ir.Program) -> str:
    """Equal on ranks that compute the same and send the same, whether Dynamo traced fixed or symbolic sizes."""
    entries: list[object] = [compiler_digest()]
    for node in program.graph.nodes:
        tensors = [value for value in ir.result_values(node) if isinstance(value, torch.Tensor)]
        if step := ir.step_of(node):
            entries += [(step, ir.type_of(node), dim_order(tensors[0]))] if step.communicates else []
        elif node.target is ir.reduce_bucket:
            entries.append([(ir.type_of(tensor), dim_order(tensor)) for tensor in tensors])
        elif ir.is_op(node) and tensors and not getattr(node.target, "is_view", False) and node.target not in _COPIES:
            leaves = torch_private.pytree.tree_leaves((list(node.args), dict(node.kwargs)))
            numbers = [leaf for leaf in leaves if isinstance(leaf, int | float | str)]
            entries.append((ir.op_name(node), numbers, list(map(ir.type_of, tensors))))
    return digest(entries)[:16]


@dataclasses.dataclass(frozen=True)
class PlanRecord:
    """What a running rank needs to know of its plan. A cache hit skips our passes, so it is kept beside the cache."""

    digest: str
    fallbacks: list[Fallback]

    @classmethod
    def of(cls, program: ir.Program) -> PlanRecord:
        return cls(_plan_digest(program), find_fallbacks(program))

    def store(self, key: str) -> None:
        file = _record_file(key)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(file)

    @classmethod
    def load(cls, key: str) -> PlanRecord | None:
        try:
            fields = json.loads(_record_file(key).read_text())
        except (OSError, ValueError):
            return None
        return cls(fields["digest"], [Fallback(**each) for each in fields["fallbacks"]])


def _record_file(key: str) -> Path:
    return torch_private.inductor_cache_dir() / "spmd" / f"{key}.json"
