"""A `torch.compile` backend that splits one sample of a convolutional network across devices.

The public API is `backend="spmd"`, the names in `__all__`, `spmd_compiler.testing`, and the commands `spmd-dump-graph`
and `-m spmd_compiler.measure`. Every other module is internal, and may change in any release.
"""

from importlib import metadata

from spmd_compiler import comm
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

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "Plan",
    "SpmdError",
    "comm",
    "compile",
    "explain",
    "local_slices",
    "pin",
    "register_rule",
    "shard_weights",
]
