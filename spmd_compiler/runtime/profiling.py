"""The names under which `torch.profiler` shows messages and checks. With the profiler off, none is worked out."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from spmd_compiler import package
from spmd_compiler.torch_private import call_sites, profiler, subclasses, wrapper_events
from spmd_compiler.torch_private.call_sites import Site

Members = Sequence[Sequence[str]]
"""The kind, module and line of each message in one collective, the leader's first. Modules count from the graph's."""

_NOTHING = contextlib.nullcontext()


def named(what: str) -> contextlib.AbstractContextManager[None]:
    """Record this context as `spmd: <what> at <the user's line>`, if the profiler is on."""
    if not profiler.is_on():
        return _NOTHING
    return profiler.event(f"spmd: {what}{_at(call_sites.current_site().line)}")


def named_check(call: str, line_of_backward: Callable[[], str]) -> contextlib.AbstractContextManager[None]:
    """Record this context as the consistency check of `call`, if the profiler is on."""
    if not profiler.is_on():
        return _NOTHING
    module, line = call_sites.current_site()
    line = line_of_backward() if subclasses.backward_number() >= 0 else line
    return profiler.event(f"spmd: check of {call}{f' in {module}' if module else ''}{_at(line)}")


def named_message(op: Callable[..., Any], kinds: Sequence[str], is_wait: bool) -> Callable[..., Any]:
    """Wrap a collective or wait of a single op's program. Many lines share that, so each call looks up its own."""
    members = [(kind, "", "") for kind in kinds]

    def message(*args: Any) -> Any:
        if not profiler.is_on():
            return op(*args)
        with profiler.event(_name(members, call_sites.current_site(), is_wait)):
            return op(*args)

    return message


def naming_graph(collectives: Sequence[Members], site: Site | None) -> contextlib.AbstractContextManager[None]:
    """Name the collectives of the compiled forward or backward that runs in this context, unless `site` is None."""
    if site is None:
        return _NOTHING
    return wrapper_events.naming(functools.partial(_name_by_number, collectives, site))


def _name_by_number(collectives: Sequence[Members], site: Site, number: int, is_wait: bool) -> str:
    return _name(collectives[number], site, is_wait)


def _name(members: Members, site: Site, is_wait: bool) -> str:
    paths = [".".join(filter(None, (site.module, module))) for _, module, _ in members]
    leader, *others = dict.fromkeys(f"{kind} of {path}" if path else kind for (kind, *_), path in zip(members, paths))
    prefix = "wait for " * is_wait + "backward " * (subclasses.backward_number() >= 0)
    return f"spmd: {prefix}{leader}{_at(members[0][2] or site.line)}" + "".join(f", with {each}" for each in others)


def _at(line: str) -> str:
    return "" if line in ("", package.UNKNOWN_LINE) else f" at {os.path.basename(line)}"
