"""Whether ranks hold the same tensors: now, with a wait for the device, or one call later with none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import CHECKS, Options
from spmd_compiler.runtime import fingerprints, sketches, turns
from spmd_compiler.runtime.history import Note
from spmd_compiler.runtime.meeting import SAME_DATA, Channel, Header, Judge, name_ranks
from spmd_compiler.runtime.summaries import Routine
from spmd_compiler.runtime.watched import SAME_WEIGHTS, Watched, differences
from spmd_compiler.torch_private import subclasses

MAX_NOTES = 64  # beyond that, they do not wait for the next call


def meet_with_notes(
    channel: Channel, header: Header, judge: Judge, options: Options, opens_call: bool, varying: tuple[str, ...] = ()
) -> Any:
    """A meeting before a forward or backward. One that `opens_call` also compares the notes of earlier calls."""
    history = channel.history
    history.note_caller()
    header = {**header, "compare": header["compare"] or history.is_in_doubt, "check": CHECKS.index(options.check)}
    if (opens_call and subclasses.backward_number() < 0) or len(history.notes) > MAX_NOTES:
        header["notes"] = {label: note.read() for label, note in history.notes.items()}

    def judge_all(headers: dict[int, Header]) -> list[Any]:
        return [judge(headers), max(each["check"] for each in headers.values()), *_judge_notes(headers, history.notes)]

    routine = Routine(("compare", "new", "check", *varying), history.notes if "notes" in header else {})
    result, check, unread, problem = channel.meet(header, judge_all, options.timeout, routine)
    history.check = CHECKS[check]
    if "notes" in header:
        history.notes = {label: note for label, note in history.notes.items() if label in unread}
    if problem:
        history.is_in_doubt = True  # a wrong step may have left the weights different
        channel.failures += 1
        raise SpmdError(problem)
    return result


def _judge_notes(headers: dict[int, Header], notes: dict[str, Note]) -> tuple[list[str], str | None]:
    """The notes for which some rank's device is behind, and the first difference in the others."""
    handed, unread = {rank: header.get("notes", {}) for rank, header in headers.items()}, []
    for label in (label for label in notes if all(label in each for each in handed.values())):
        readings = {rank: each[label] for rank, each in handed.items()}
        if None in readings.values():
            unread.append(label)
            continue
        for number, first, ranks in differences(readings, sketches.differ):
            return [], (
                f"The previous step was wrong. Ranks passed different data: {notes[label].names[number]} on "
                f"{name_ranks(ranks)} differed from rank {first}'s. Discard its results, and load the last checkpoint "
                f"if it has changed the weights. {SAME_DATA}"
            )
    return unread, None


def compare(
    watched: Sequence[Watched],
    values: Sequence[Any],
    coordinate: Sequence[int],
    channel: Channel,
    timeout: float | None,
) -> None:
    # Keys count tensors only, since Dynamo may add sizes to the inputs on some ranks alone.
    tensors = [each for each in watched if isinstance(values[each.position], torch.Tensor)]
    # A part that only one rank holds has nothing to be compared with.
    shared = {n: each for n, each in enumerate(tensors) if not 0 < len(each.split_axes) == len(coordinate)}
    found = fingerprints.fingerprints([(values[each.position], each.computed) for each in shared.values()])
    prints = {each.key(number, coordinate): own for (number, each), own in zip(shared.items(), found)}
    header: Header = {"call": "a comparison of tensors", "prints": prints}
    if any(each.split_axes for each in tensors) and subclasses.backward_number() < 0:
        header["threads"] = turns.busy_threads()
    point = channel.trail.point  # whether a call compares must not make its ops seem new
    try:
        channel.meet(header, lambda headers: _judge_tensors(headers, tensors), timeout)
    except SpmdError:
        channel.history.notes.clear()  # one error is enough for a step
        raise
    channel.trail.point = point
    channel.history.is_in_doubt &= subclasses.backward_number() >= 0  # gradients say nothing of the weights


def _judge_tensors(headers: dict[int, Header], tensors: Sequence[Watched]) -> None:
    prints, problems = {rank: header["prints"] for rank, header in headers.items()}, {}
    for number, first, ranks in differences(prints, lambda one, other: not fingerprints.match(one, other)):
        tensor = tensors[number]
        kind, remedy = (
            ("hold different weights", SAME_WEIGHTS) if tensor.is_weight else ("pass different data", SAME_DATA)
        )
        if kind not in problems:
            problems[kind] = f"Ranks {kind}: {tensor.name} on {name_ranks(ranks)} differs from rank {first}'s. {remedy}"
    if problems:
        raise SpmdError("\n".join(problems.values()))
    _judge_threads({rank: header["threads"] for rank, header in headers.items() if "threads" in header})


def _judge_threads(threads: dict[int, list[str]]) -> None:
    """Parts cannot be compared. It looks like a mix-up if each of two ranks calls from a thread that the other has."""
    for rank, (name, *others) in threads.items():
        first, (first_name, *first_others) = next(iter(threads.items()))
        if name != first_name and name in first_others and first_name in others:
            raise SpmdError(
                f"Ranks call the model from different threads: {first_name!r} on rank {first}, but {name!r} on rank "
                f"{rank}. {turns.SAME_ORDER} Their order must be the same on every rank."
            )
