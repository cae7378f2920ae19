"""The part of `propagate` that decides whether a sharded parameter's layout flows on through an op.

    y = mul(w, 2)               w: Shard(0)                     y: Shard(0), since w is the op's main tensor
    z = convolution(x, y)       x: Shard(3), y: Shard(0)        z: Shard(3), and y is gathered

Such a layout only says where the parameter is stored. It must not spread to the activations, and gathering it is no
fallback. So an op follows it only where the parameter is the op's main tensor. Otherwise the op is planned as if
the parameter were replicated, and `insert_collectives` fetches what the op then reads.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.rules.factors import is_split, numel
from spmd_compiler.rules.registry import REGISTRY, Cost
from spmd_compiler.rules.strategies import Choice, Query, StrategyCache
from spmd_compiler.sharding.placements import RowPlacement, Shard, replicated, split_dims

aten = torch.ops.aten
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)


def decide(node: fx.Node, query: Query, stored: Sequence[int], cache: StrategyCache) -> tuple[ir.Decision, bool]:
    """Choose an op's strategy, and tell whether its results are sharded only for storage, as `stored` operands are."""
    stored = [at for at in stored if split_dims(query.layouts[at])]
    others = [at for at in range(query.operands) if at not in stored and any(map(is_split, query.layouts[at]))]

    def ask(kept: int | None) -> ir.Decision:
        unsharded = replicated(len(cache.mesh))
        layouts = tuple(unsharded if at in stored and at != kept else each for at, each in enumerate(query.layouts))
        own = replace(query, layouts=layouts) if stored else query
        return ir.Decision(own, cache.choose(own))

    if (main := _main_operand(node, query, stored)) is not None:
        decision = ask(main)
        if decision.choice.fits and all(_stays(query, decision.choice, at) for at in others):
            return decision, not others and node.target not in CONVOLUTIONS
    return ask(None), False


def _main_operand(node: fx.Node, query: Query, stored: Sequence[int]) -> int | None:
    if not stored:
        return None
    if node.target in CONVOLUTIONS:  # an image that is being optimised, and never a kernel
        images = (at for at in stored if at < (1 if node.target is aten.convolution.default else 2))
        return next((at for at in images if 1 not in split_dims(query.layouts[at])), None)
    largest, family = max(stored, key=lambda at: numel(query.specs[at])), REGISTRY.families.get(node.target)
    rivals = query.specs if family and family.cost is Cost.PRODUCT else query.specs[: query.operands]
    return largest if numel(query.specs[largest]) >= max(map(numel, rivals)) else None


def _stays(query: Query, choice: Choice, operand: int) -> bool:
    pairs = zip(query.layouts[operand], choice.layouts[operand])
    return all(isinstance(new, RowPlacement) and new.dim == old.dim for old, new in pairs if isinstance(old, Shard))
