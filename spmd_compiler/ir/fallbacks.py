"""Ops that gather a sharded tensor for want of a rule: finding them, and telling the user."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from spmd_compiler import ir
from spmd_compiler.errors import FallbackError, FallbackWarning
from spmd_compiler.rules.registry import REGISTRY, is_random

_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Fallback:
    node: str
    op: str
    source: str
    bytes: int  # of the gathered tensors that each rank ends up with
    remedy: str

    def __str__(self) -> str:
        return f"{self.op} at {self.source} gathers {self.bytes:,} bytes on every rank. {self.remedy}"


def find_fallbacks(program: ir.Program) -> list[Fallback]:
    found = []
    for node in program.graph.nodes:
        if ir.is_op(node) and (gathered := ir.choice_of(node).gathered):
            operands, op, origin = ir.operands_of(node), ir.op_name(node), ir.info(node).origin.user_op
            if is_random(node.target):
                remedy = "It cannot be drawn in shards: build it from torch.rand_like or torch.randn_like."
            elif REGISTRY.rule_for(node.target):
                remedy = "Its rule cannot keep this dimension split: shard another one."
            else:
                remedy = "It has no sharding rule: replace it, or add one with spmd_compiler.register_rule."
            size = sum(ir.type_of(operands[index]).nbytes for index in gathered)
            name = op if origin in (None, op) else f"{op} (part of {origin})"
            found.append(Fallback(node.name, name, ir.source_line(node), size, remedy))
    return found


def report_fallbacks(fallbacks: Iterable[Fallback], strict: bool) -> None:
    """Raise under `strict`. Otherwise warn once for each op and source line."""
    distinct = {(fallback.op, fallback.source): fallback for fallback in fallbacks}
    if strict and distinct:
        raise FallbackError("\n".join(["strict=True forbids these fallbacks:", *map(str, distinct.values())]))
    for key, fallback in distinct.items():
        if key not in _warned:
            warnings.warn(str(fallback), FallbackWarning, stacklevel=2)
            _warned.add(key)
