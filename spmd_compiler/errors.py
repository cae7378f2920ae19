"""The errors and warnings that users see."""


class SpmdError(RuntimeError):
    """The program cannot be partitioned or run as asked."""


class FallbackError(SpmdError):
    """Under `strict`, an op would gather a sharded tensor because it has no sharding rule."""


class FallbackWarning(UserWarning):
    """An op gathers a sharded tensor because it has no sharding rule. The result is still correct."""


class PlanError(SpmdError):
    """The compiler contradicted itself. This is a bug in the compiler or in a registered rule."""


class GraphBreak(SpmdError):
    """Code that had to be one graph has a graph break."""


class NeedsValues(SpmdError):
    """A model cannot be planned without real tensors."""


class OverBudget(SpmdError):
    """A rank needs `least` bytes, which is more than `memory_budget`."""

    def __init__(self, message: str, least: int = 0) -> None:
        super().__init__(message)
        self.least = least
