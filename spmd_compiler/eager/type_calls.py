"""Rewrites a function's bytecode so that it calls another global in place of `type`."""

import dis
import functools
import sys
import types
from collections.abc import Sequence

CALLS = ("CALL_FUNCTION", "PRECALL", "CALL")  # of Python 3.10, 3.11 and later ones
SHIFT = int(sys.version_info >= (3, 11))  # the lowest bit of LOAD_GLOBAL's argument is a flag there


def _calls_with_one_argument(instructions: Sequence[dis.Instruction]) -> bool:
    """Return whether these instructions push one value, and then call on it what was on top of the stack."""
    depth = 0
    for each in instructions:
        if each.opname in CALLS and each.arg == depth == 1:
            return True
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        if depth <= 0 and each.opname != "EXTENDED_ARG":
            return False
    return False


@functools.lru_cache(maxsize=4096)
def _loads_to_rename(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    """Find the loads of `type` that ask for an object's class, unlike that in `isinstance(x, type)`."""
    has_room = len(code.co_names) << SHIFT < 256  # so that no instruction grows, and no jump moves
    instructions = list(dis.get_instructions(code)) if has_room and "type" in code.co_names else []
    return tuple(
        each
        for at, each in enumerate(instructions)
        if (each.opname, each.argval) == ("LOAD_GLOBAL", "type") and _calls_with_one_argument(instructions[at + 1 :])
    )


def with_type_renamed(code: types.CodeType, name: str) -> types.CodeType:
    """Return `code` so that it, and the code nested in it, has `name(x)` in place of `type(x)`."""
    loads = _loads_to_rename(code)
    constants = [with_type_renamed(x, name) if isinstance(x, types.CodeType) else x for x in code.co_consts]
    if any(new is not old for new, old in zip(constants, code.co_consts)):
        code = code.replace(co_consts=tuple(constants))
    if not loads:
        return code
    bytecode = bytearray(code.co_code)
    for load in loads:
        bytecode[load.offset + 1] += (len(code.co_names) - code.co_names.index("type")) << SHIFT
    return code.replace(co_code=bytes(bytecode), co_names=(*code.co_names, name))
