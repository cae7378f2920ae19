"""The memory of graphs that run one after the other, and whose backwards run in reverse."""

from collections.abc import Sequence
from typing import NamedTuple

from spmd_compiler import ir
from spmd_compiler.cost import memory


class Footprint(NamedTuple):
    """A rank's bytes for one graph."""

    peak: int
    weights: int
    kept: int  # from the forward for the backward, apart from weights and from the outputs that the next graph counts
    gradients: int


def footprint(program: ir.Program, on_one_device: bool = False) -> Footprint:
    size = memory.global_bytes if on_one_device else memory.stored_bytes
    points = memory.one_device_timeline(program) if on_one_device else memory.timeline(program)
    weights = sum(map(size, program.weights))
    turn = next((at for at, (node, _) in enumerate(points) if ir.is_backward(node)), None)
    kept = 0
    if turn:
        outputs = {node for node in program.outputs[: program.forward_outputs] if ir.is_tensor(node)}
        kept = max(points[turn - 1][1] - weights - sum(map(size, outputs)), 1)
    return Footprint(
        max((live for _, live in points), default=0), weights, kept, memory.trained_bytes(program, on_one_device)
    )


def floors(footprints: Sequence[Footprint]) -> list[int]:
    """Return, for each graph, the bytes that the others hold while it runs."""
    others, found = sum(each.weights + each.gradients for each in footprints), []
    for each in footprints:
        others -= each.weights + each.gradients
        found.append(others)
        others += each.weights + each.kept
    return found


def peak_in_turn(footprints: Sequence[Footprint]) -> int:
    return max((floor + each.peak for floor, each in zip(floors(footprints), footprints)), default=0)
