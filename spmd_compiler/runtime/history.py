"""What a rank has noted since earlier meetings, for a later one to compare."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from spmd_compiler.runtime.sketches import Reading, Sketch
from spmd_compiler.runtime.watched import Cut, Watched
from spmd_compiler.torch_private import subclasses


@dataclass
class Note:
    """Of one call's inputs, or of the gradients that a backward got."""

    names: list[str]
    sketches: dict[str, Sketch]  # by `Watched.key`
    cuts: dict[str, Cut]  # likewise
    readings: dict[str, Reading] = field(default_factory=dict)

    def read(self) -> dict[str, Reading] | None:
        """None while the device is behind."""
        for key in list(self.sketches):
            if (reading := self.sketches[key].read()) is None:
                return None
            self.readings[key] = reading
            del self.sketches[key]
        return self.readings


@dataclass
class History:
    check: str = "first"  # the strictest that any rank has asked for in the latest call
    notes: dict[str, Note] = field(default_factory=dict)  # those that no meeting has compared yet
    origins: set[tuple[int, int]] = field(default_factory=set)  # backwards, each with a forward that it has reached
    caller: threading.Thread | None = None
    is_in_doubt: bool = False  # whether calls must compare at once, until one finds the ranks alike

    def note_caller(self) -> None:
        """After a change of threads, ranks may be in the calls of different ones."""
        if subclasses.backward_number() < 0 and self.caller is not threading.current_thread():
            self.caller, self.is_in_doubt = threading.current_thread(), True

    def note_origin(self, meeting: int) -> None:
        """The running backward has reached the forward that held this meeting."""
        self.origins.add((subclasses.backward_number(), meeting))

    def hand_in_origins(self) -> list[int]:
        origins, self.origins = self.origins, set()
        return sorted(meeting for backward, meeting in origins if backward == subclasses.backward_number())

    def note(
        self,
        label: str,
        watched: Sequence[Watched],
        values: Sequence[Any],
        mesh: Sequence[int],
        coordinate: Sequence[int],
    ) -> None:
        """`label` is the same on all ranks. A part that only one rank holds has nothing to be compared with."""
        data = [each for each in watched if not each.is_weight]
        sketches = {
            each.key(number, coordinate): Sketch(x, each.computed or not x.is_leaf)
            for number, each in enumerate(data)
            if math.prod(mesh[axis] for axis in each.split_axes) < math.prod(mesh)
            and _has_values(x := values[each.position])
        }
        if sketches:
            cuts = {
                key: each.cut(mesh) for at, each in enumerate(data) if (key := each.key(at, coordinate)) in sketches
            }
            self.notes[label] = Note([each.name for each in data], sketches, cuts)


def _has_values(x: Any) -> bool:
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_meta or not x.numel():
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())
