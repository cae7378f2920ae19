"""The time that a rank's host needs to launch a step. Its GPU works meanwhile, so the slower of the two counts."""

from spmd_compiler import ir
from spmd_compiler.cost import timing
from spmd_compiler.cost.op_kinds import Kind, kind_of
from spmd_compiler.options.machines import Machine

# A library call comes with a loop that prepares its operands or takes up its result. A large reduction has two stages,
# and a collective is packed and unpacked. Other pointwise ops are fused into those.
LAUNCHES = {Kind.KERNEL: 2, Kind.REDUCTION: 2}
LAUNCHES_OF_ROUND = 2


def op_launches(program: ir.Program) -> int:
    ops = filter(ir.is_op, program.graph.nodes)
    return sum(LAUNCHES.get(kind_of(node), 0) * (1 + ir.info(node).recomputed) for node in ops)


def rounds(program: ir.Program) -> int:
    return sum(each.rounds for each in timing.messages(program) if not each.leader)


def seconds_for(launches: int, rounds: int, machine: Machine) -> float:
    return (launches + rounds * LAUNCHES_OF_ROUND) * machine.launch_overhead + rounds * machine.message_overhead


def host_seconds(program: ir.Program, machine: Machine) -> float:
    if not (machine.launch_overhead or machine.message_overhead):
        return 0.0
    return seconds_for(op_launches(program), rounds(program), machine)
