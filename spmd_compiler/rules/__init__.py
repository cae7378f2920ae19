"""How each op can be split: the vocabulary of rules, their registry, and the choice among their strategies.

It may import torch_private, sharding and local.
"""

from spmd_compiler.rules import builtin
from spmd_compiler.rules.registry import REGISTRY

__all__ = ["REGISTRY", "builtin"]
