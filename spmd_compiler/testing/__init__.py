"""Check a model's partitioning in one process, with no process group and no Inductor."""

from .comparison import Report, check
from .network import CollectiveMismatch

__all__ = ["CollectiveMismatch", "Report", "check"]
