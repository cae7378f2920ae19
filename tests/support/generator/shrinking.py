"""Makes a failing case smaller. A try takes a second, so it removes lines, not single random choices."""

import dataclasses
import math
import re
import traceback

from generator.case import NAME, Case
from generator.running import run_step


def kind_of(error):
    """Describe an error without its names and numbers, which change while a case shrinks."""
    error = getattr(error, "inner_exception", error)
    text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return re.sub(r"\b[xwvmkhp]\d+(\.(weight|bias))?(\.grad)?|[-+\d.e]*\d|\binf\b|\[.*", "", text)[:90]


def as_comment(error):
    """Format an error as a Python comment. A wrong value needs no traceback."""
    places = "" if " differs by " in str(error) else "".join(traceback.format_tb(error.__traceback__)[-3:])
    return "".join(f"# {line}\n" for line in f"{places}{type(error).__name__}: {str(error)[:400]}".splitlines())


def shrink(case, still_fails):
    """Return the smallest case found for which `still_fails` holds. It is asked only of cases that eager mode runs."""
    is_smaller = True
    while is_smaller:
        is_smaller = False
        for simplify in (_one_output, _fewer_lines, _plainer_script, _plainer_options, _plainer_tensors):
            while smaller := next(filter(still_fails, _valid(simplify(case), case)), None):
                case, is_smaller = smaller, simplify is not _one_output
    return case


def _valid(candidates, case):
    """Yield the candidates that differ from `case` and run in eager mode, without their unused tensors."""
    for each in candidates:
        used = {name for line in (*each.lines, *each.before, *each.outputs) for name in NAME.findall(line)}
        tensors = {name: text for name, text in each.tensors.items() if name in {"x0", *used}}
        wrt, unused = (tuple(name for name in names if name in each.outputs) for names in (each.wrt, each.unused))
        each = each.but(tensors=tensors, wrt=wrt, unused=unused)
        try:
            run_step(each)
        except Exception:
            continue
        if each != case and each.outputs:
            yield each


def _without_dead_lines(case):
    needed, lines = set(case.outputs), []
    for line in reversed(case.lines):
        made, names = line.partition(" = ")[0], NAME.findall(line)
        if made in needed or (not NAME.fullmatch(made) and (not names or needed & {"x0", *names})):
            needed |= set(names)
            lines.append(line)
    before = tuple(line for line in case.before if needed | {"x0"} >= set(NAME.findall(line)))
    return case.but(lines=lines[::-1], before=before)


def _one_output(case):
    """Yield the case with a single output, and only the lines that it needs."""
    for line in case.lines:
        if NAME.fullmatch(made := line.partition(" = ")[0]) and case.outputs != [made]:
            yield _without_dead_lines(case.but(outputs=[made]))


def _fewer_lines(case):
    """Yield the case without one of its lines. The lines that read its result may read its first operand instead."""
    for at, line in reversed(list(enumerate(case.lines))):
        rest, (made, _, expression) = [*case.lines[:at], *case.lines[at + 1 :]], line.partition(" = ")
        if len(case.outputs) > 1 or made not in case.outputs:
            yield case.but(lines=rest, outputs=[name for name in case.outputs if name != made])
        if NAME.fullmatch(made) and (source := re.search(r"\b[xv]\d+\b", expression)) and made not in case.outputs:
            yield case.but(lines=[re.sub(rf"\b{made}\b", source[0], each) for each in rest])


def _plainer_script(case):
    for field in ("before", "unused", "wrt"):
        items = getattr(case, field)
        yield from (case.but(**{field: items[:at] + items[at + 1 :]}) for at in range(len(items)))
    for name in case.outputs:
        yield case.but(outputs=[each for each in case.outputs if each != name])


def _plainer_options(case):
    if math.prod(case.mesh) > 2 and case.shard:
        yield from (case.but(mesh=(min(ranks, 2),), shard=(dim,)) for ranks, dim in zip(case.mesh, case.shard))
    for field in dataclasses.fields(Case)[5:]:
        if not (field.name == "mode" and case.dtensors):
            yield case.but(**{field.name: field.default})


def _plainer_tensors(case):
    for name, text in case.tensors.items():
        for pattern in (r", scale=[^,)]+(, mean=[^,)]+)?", r"\.requires_grad_\(\)|, holes=-?\w+", r"\.contig.*?\)"):
            yield case.but(tensors=case.tensors | {name: re.sub(pattern, "", text)})
