"""What many ranks bring to a meeting, in the size of what one brings.

A summary shows plain agreement, or is None. It never says who differs: that takes every rank's header.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spmd_compiler.runtime import fingerprints, sketches
from spmd_compiler.runtime.history import Note
from spmd_compiler.runtime.watched import WHOLE, Cut

Header = dict[str, Any]
Summary = dict[str, Any]


@dataclass(frozen=True)
class Routine:
    """Marks a meeting that recurs in every step, and so must do without the store.

    Its judge may see only two headers, with the least and the greatest value of each `varying` field.
    """

    varying: tuple[str, ...] = ()
    notes: Mapping[str, Note] = field(default_factory=dict)  # whose readings the header holds

    @property
    def cuts(self) -> set[Cut]:
        return {WHOLE, *(cut for note in self.notes.values() for cut in note.cuts.values())}


def blank() -> Summary:
    return {"digest": "", "ranges": {}, "unread": [], "spreads": {}}


def summarize(meeting: int, header: Header, routine: Routine) -> dict[Cut, Summary]:
    """For each way in which the noted tensors are cut, what goes to the ranks that hold the same parts."""
    summaries = {cut: blank() for cut in routine.cuts}
    fixed = [(name, value) for name, value in header.items() if name != "notes" and name not in routine.varying]
    summaries[WHOLE]["digest"] = fingerprints.digest(meeting, fixed, routine.varying)[:32]
    summaries[WHOLE]["ranges"] = {name: [header[name]] * 2 for name in routine.varying}
    for label, readings in header.get("notes", {}).items():
        if readings is None:
            summaries[WHOLE]["unread"].append(label)
        for key, reading in (readings or {}).items():
            tolerance, values = sketches.leeway(reading)
            if math.isfinite(tolerance):
                spreads = summaries[routine.notes[label].cuts[key]]["spreads"]
                spreads[f"{label} {key} {reading[0]}"] = [tolerance, values, values]
    return summaries


def merge(one: Summary | None, other: Summary | None) -> Summary | None:
    """In any order. It is None wherever the full comparison finds a difference, and a little sooner."""
    if one is None or other is None or one["digest"] != other["digest"]:
        return None
    spreads = one["spreads"] | other["spreads"]
    for name in one["spreads"].keys() & other["spreads"].keys():
        tolerances, lows, highs = zip(one["spreads"][name], other["spreads"][name])
        spreads[name] = tolerance, low, high = min(tolerances), list(map(min, *lows)), list(map(max, *highs))
        if any(most - least > tolerance for least, most in zip(low, high)):
            return None
    both = {name: ends + other["ranges"][name] for name, ends in one["ranges"].items()}
    return {
        "digest": one["digest"],
        "ranges": {name: [min(ends), max(ends)] for name, ends in both.items()},
        "unread": sorted({*one["unread"], *other["unread"]}),
        "spreads": spreads,
    }


def extremes(header: Header, summary: Summary) -> list[Header]:
    """Two headers that stand for all. The notes that were read have been compared on the way."""
    common = header | {"notes": dict.fromkeys(summary["unread"])}
    return [common | {name: ends[end] for name, ends in summary["ranges"].items()} for end in range(2)]
