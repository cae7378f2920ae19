"""A `torch.compile` backend that splits one sample of a convolutional network across devices.

The public API is `backend="spmd"`, the names in `__all__`, `spmd_compiler.testing` and the `spmd-dump-graph`
command. Every other module is internal, and may change in any release.
"""

from . import comm
from .dtensors import local_slices
from .errors import FallbackError, FallbackWarning, SpmdError
from .explanation import explain
from .pins import pin
from .plan import Plan
from .rules.custom import register_rule
from .sharded import compile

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
]
