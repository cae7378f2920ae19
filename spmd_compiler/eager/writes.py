"""In-place ops on values: which inputs their programs take, and how their results are stored."""

import torch

from spmd_compiler.eager import op_calls
from spmd_compiler.eager.op_calls import OpCall
from spmd_compiler.eager.op_programs import Use
from spmd_compiler.eager.values import Geometry, Input, LocalShard, Value, View
from spmd_compiler.local.memory_order import copy_into, may_overlap

TWO_NAMES = (
    "The model writes an input of shape {shape} both as an argument and under a name that the compiler cannot see. The "
    "two would not stay equal. Pass that tensor as an argument too, or pass a clone."
)
SHARED_DATA = (
    "{assigned} makes a DTensor's values the `.data` of a plain tensor, and by {line} one of the two is written. They "
    "cannot share memory, so the other would miss that. Assign a clone."
)


def is_written_whole(value: Value) -> bool:
    """Return whether a write to this view cannot be made functional, so that its base must be gathered."""
    while not may_overlap(*value.geometry[:2]):
        if not isinstance(value, View):
            return False
        if value.call.op.namespace != "aten":
            return True
        value = value.parent
    return True


def with_geometry(x: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    return copy_into(x.new_empty_strided(*geometry[:2]), x)


def inputs_of_write(call: OpCall, operands: list[Input]) -> tuple[list[Input], tuple[Use, ...]]:
    """Return the inputs of an in-place op's program, and how the op's operands derive from them.

    A view that is written is replaced by its base, since that is what gets a new value.
    """
    written, uses = op_calls.written_positions(call), []
    inputs: list[Input] = []
    source: Input
    places: dict[int, int] = {}
    for at, x in enumerate(operands):
        if at in written:
            source, chain = (x, ()) if isinstance(x, torch.Tensor) else (x.base, x.chain)
            uses.append(Use(places.setdefault(id(source), len(inputs)), chain, True))
        else:
            source = x
            uses.append(Use(len(inputs), (), False))
        if uses[-1].input == len(inputs):  # else two written operands have one base
            inputs.append(source)
    return inputs, tuple(uses) if written else ()


def store(target: Input, part: LocalShard) -> None:
    """Store the new shard of a tensor that an in-place op has written."""
    if isinstance(target, torch.Tensor):
        target.data.copy_(part.tensor)  # autograd has counted the write already, if it counts
    elif target.base.is_held:
        with torch.no_grad():
            copy_into(target.base.part.tensor, part.tensor)
        target.base.note_write()
    else:
        target.base.part = part
        target.base.writes += 1
