"""The memory of a training step with its optimizer, for torch's optimizers with their default settings."""

from typing import NamedTuple

from spmd_compiler import ir
from spmd_compiler.cost import memory
from spmd_compiler.options.machines import Machine
from spmd_compiler.options.parse import OPTIMIZER_STATES


class StepMemory(NamedTuple):
    """The bytes of a forward and backward, on a rank or on a single device."""

    peak: int
    weights: int  # with the buffers
    trained: tuple[int, ...]  # of each weight that gets a gradient
    others: int  # what else remains after the backward: inputs and outputs

    def state(self, optimizer: str) -> int:
        return OPTIMIZER_STATES[optimizer] * sum(self.trained)

    def at_update(self, optimizer: str, machine: Machine) -> int:
        """Return the bytes during the optimizer's step, with its state and temporaries."""
        temporaries = 0
        if optimizer == "adam":
            # On a GPU it takes the roots of all second moments at once. On a CPU it makes two tensors for one weight
            # after another, while it still holds one for the last.
            second, largest = sorted([0, 0, *self.trained])[-2:]
            temporaries = sum(self.trained) if machine.has_gpus else 2 * largest + second
        return self.weights + sum(self.trained) + self.others + self.state(optimizer) + temporaries

    def peak_with(self, optimizer: str, machine: Machine) -> int:
        return max(self.peak + self.state(optimizer), self.at_update(optimizer, machine) * bool(self.state(optimizer)))

    def beside(self, weights: int) -> "StepMemory":
        """Add weights that the step never reads."""
        return self._replace(peak=self.peak + weights, weights=self.weights + weights)


def step_memory(program: ir.Program, on_one_device: bool = False) -> StepMemory:
    size = memory.global_bytes if on_one_device else memory.stored_bytes
    gradients = {at for at, primal in program.gradients.items() if primal in program.weights}
    outputs = {node for at, node in enumerate(program.outputs) if at not in gradients and ir.is_tensor(node)}
    inputs = set(program.graph.find_nodes(op="placeholder")) - {*program.tangents}
    return StepMemory(
        memory.peak_bytes(program, on_one_device),
        sum(map(size, program.weights)),
        tuple(sorted(map(size, program.weights & {*program.gradients.values()}))),
        sum(map(size, (inputs | outputs) - program.weights)),
    )
