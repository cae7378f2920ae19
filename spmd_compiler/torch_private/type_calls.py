"""Finds and redirects the calls of `type` in code that may compare the result with a tensor's class."""

import dis
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo import bytecode_transformation, convert_frame


def names_tensor_class(code: types.CodeType) -> bool:
    return any(
        name.endswith(("Tensor", "Parameter"))
        for name in (*code.co_names, *code.co_freevars, *code.co_varnames, *code.co_cellvars)
    )


def _loads_of_type(instructions: Iterable[Any]) -> Iterator[Any]:
    """Yield the instructions that load the global `type` to call it on a variable, as `type(x)` and `type(x[0])` do."""
    for load, following in itertools.pairwise(each for each in instructions if each.opname != "EXTENDED_ARG"):
        if (load.opname, load.argval) == ("LOAD_GLOBAL", "type") and following.opname.startswith(
            ("LOAD_FAST", "LOAD_DEREF")
        ):
            yield load


@functools.lru_cache(maxsize=4096)
def _calls_type(code: types.CodeType) -> bool:
    return "type" in code.co_names and names_tensor_class(code) and any(_loads_of_type(dis.get_instructions(code)))


def with_type_renamed(code: types.CodeType, name: str) -> types.CodeType:
    """Return `code` so that it, and the code nested in it, calls the global `name` in place of `type`."""
    constants = [with_type_renamed(x, name) if isinstance(x, types.CodeType) else x for x in code.co_consts]
    if any(new is not old for new, old in zip(constants, code.co_consts)):
        code = code.replace(co_consts=tuple(constants))

    if not _calls_type(code):
        return code

    def rename(instructions: list[Any], options: dict[str, Any]) -> None:
        options["co_names"] += (name,)
        for load in list(_loads_of_type(instructions)):
            load.argval = name

    # The stack's size stays, and Dynamo cannot work out that of a generator.
    same_size = mock.patch.object(bytecode_transformation, "stacksize_analysis", lambda _: code.co_stacksize)
    with convert_frame.compile_lock, same_size:
        return bytecode_transformation.transform_code_object(code, rename, safe=True)[0]
