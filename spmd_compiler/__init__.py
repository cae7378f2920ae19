"""A `torch.compile` backend that splits one sample of a convolutional network across devices.

The public API is `backend="spmd"`, the names in `__all__`, `spmd_compiler.testing`, `spmd_compiler.lightning`, and the
commands `spmd-dump-graph` and `-m spmd_compiler.measure`. Every other module is internal, and may change at will.
"""

from importlib import import_module, metadata
from types import ModuleType

from spmd_compiler import comm
from spmd_compiler.compiling_ahead import compile_ahead
from spmd_compiler.data.loaders import distribute_loader
from spmd_compiler.data.reading import distribute
from spmd_compiler.data.writing import write_shards
from spmd_compiler.errors import FallbackError, FallbackWarning, SpmdError
from spmd_compiler.frontend.compiled_module import compile
from spmd_compiler.planner.pins import pin
from spmd_compiler.plans.explanation import explain
from spmd_compiler.plans.report import Plan
from spmd_compiler.rules.custom import register_rule
from spmd_compiler.runtime.dtensors import local_slices
from spmd_compiler.weights import shard_weights

try:
    __version__ = metadata.version("spmd-compiler")
except metadata.PackageNotFoundError:  # a checkout that is only on the path
    __version__ = "0+unknown"


def __getattr__(name: str) -> ModuleType:
    if name != "lightning":  # which is imported at its first use, since Lightning is optional
        raise AttributeError(f"module 'spmd_compiler' has no attribute {name!r}")
    return import_module("spmd_compiler.lightning")


__all__ = [
    "FallbackError",
    "FallbackWarning",
    "Plan",
    "SpmdError",
    "comm",
    "compile",
    "compile_ahead",
    "distribute",
    "distribute_loader",
    "explain",
    "local_slices",
    "pin",
    "register_rule",
    "shard_weights",
    "write_shards",
]
