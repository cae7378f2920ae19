"""The process that loads: one pass over the user's loader, and whether it may be read ahead."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from spmd_compiler import package
from spmd_compiler.data import generators
from spmd_compiler.errors import SpmdError


class Outcome(NamedTuple):
    """What `next` has done. At the end of the loader, the error is a StopIteration."""

    batch: Any
    error: Exception | None
    draws: generators.Draws


# What was read ahead from an iterator, until the loop takes it. After a `break`, the next loop starts with that.
_untaken: weakref.WeakKeyDictionary[Any, Outcome] = weakref.WeakKeyDictionary()


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class Source:
    """The user's loader, and what its passes have shown of the random generators that it and the loop draw from."""

    def __init__(self, loader: Any, prefetch: bool) -> None:
        self.loader, self.prefetch = loader, prefetch and _survives_a_break(loader)
        self.loader_draws: set[str] = set()
        self.step_draws: set[str] | None = None

    def note_step(self, before: generators.States) -> None:
        self.step_draws = {*(self.step_draws or ()), *generators.draws_since(before)}

    @property
    def keeps_order_of_draws(self) -> bool:
        """Reading ahead moves the loader's draws in front of the step's, so the two must use different generators."""
        return not (self.loader_draws if self.step_draws is None else self.loader_draws & self.step_draws)


def _survives_a_break(loader: Any) -> bool:
    """Tell whether a batch that was read ahead, and that the loop never takes, is not lost."""
    if hasattr(loader, "state_dict"):  # a checkpoint of it would skip that batch
        return False
    if isinstance(loader, Iterator):
        return bool(type(loader).__weakrefoffset__ and type(loader).__hash__)  # so that `_untaken` can hold it
    # Workers start afresh in each pass. A stream of unknown length may go on where it was.
    return bool(getattr(loader, "num_workers", 0)) or length_of(loader) is not None


def _promised_length(loader: Any) -> int | None:
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    is_estimate = is_stream and getattr(loader, "num_workers", 0) > 1 and getattr(loader, "drop_last", False)
    return None if is_estimate or isinstance(loader, Iterator) else length_of(loader)


class Loading:
    """One pass. It can go on after an error, as a DataLoader's can."""

    def __init__(self, source: Source) -> None:
        self.source, self.batches = source, iter(source.loader)
        self.count, self.promised = 0, _promised_length(source.loader)
        self.is_resumable = source.prefetch and isinstance(source.loader, Iterator)

    @property
    def may_read_ahead(self) -> bool:
        """A loop that counts the batches never asks for the end, at which a sampler may draw again."""
        return self.source.prefetch and self.source.keeps_order_of_draws and self.count != self.promised

    def next(self) -> Any:
        self.count += 1
        try:
            return next(self.batches)
        except StopIteration:
            length, self.promised = self.promised, None
            if length is not None and self.count <= length:
                raise SpmdError(
                    f"The loader at {package.current_line()} has ended after {self.count - 1} batches, but its len() "
                    f"is {length}. If no data is missing, correct or remove that `__len__`."
                ) from None
            raise

    def read(self) -> Outcome:
        """Call `next`, and put the global generators back. Its draws count once the loop takes the outcome."""
        if self.is_resumable and self.batches in _untaken:
            return _untaken[self.batches]
        before, batch, error = generators.states(), None, None
        try:
            batch = self.next()
        except Exception as raised:
            error = raised
        outcome = Outcome(batch, error, generators.draws_since(before))
        generators.undo(outcome.draws)
        self.source.loader_draws.update(outcome.draws)
        if self.is_resumable and not isinstance(error, StopIteration):
            _untaken[self.batches] = outcome
        return outcome

    def note_taken(self) -> None:
        with contextlib.suppress(TypeError):  # it cannot be a key, so it is none
            _untaken.pop(self.batches, None)
