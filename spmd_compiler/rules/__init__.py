"""Sharding rules: how each op can be split, the registry of those rules, and the choice among their strategies.

It may import torch_private, sharding and local.
"""

from spmd_compiler.rules import builtin
from spmd_compiler.rules.registry import REGISTRY

__all__ = ["REGISTRY", "builtin"]
