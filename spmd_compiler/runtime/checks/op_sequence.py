"""Keeps ranks in step while they run op by op, without a check for each op.

Every op goes into a hash, which the next check compares. Only an op that sends could hang or mix up data before
then. It gets a check of its own, unless it is the only op that has ever been sent at this point of the program. So
ranks that skip the check all send the same, and a rank that takes another path sends nothing.
"""

from dataclasses import dataclass, field

import torch.distributed as dist

from spmd_compiler.runtime.checks.signatures import Signature

MAX_POINTS = 1 << 16
SEVERAL = -1  # in place of an op, at a point where the program branches


@dataclass
class OpSequence:
    ops: int = 0  # a hash of the ops since the last check
    sends: int = 0  # how many of them sent without a check
    point: int = 0  # a hash of the latest call or graph, and of the ops that have sent since it began
    backward: int = -1  # the backward pass in which the last check ran, by autograd's number
    forwards: set[tuple[int, int]] = field(default_factory=set)  # backward passes, each with a forward it has reached
    next_ops: dict[int, int] = field(default_factory=dict)  # by point
    groups: list[dist.ProcessGroup] = field(default_factory=list)  # of the last op that sent

    def restart(self, signature: Signature) -> None:
        self.point = hash((signature.get("call"), signature.get("inputs"), signature.get("program")))

    def add(self, op: int) -> None:
        """Note an op that sends nothing."""
        self.ops = hash((self.ops, op))

    def add_send(self, op: int, was_checked: bool) -> None:
        if was_checked:
            if len(self.next_ops) >= MAX_POINTS:
                self.next_ops.clear()
            self.next_ops[self.point] = op if self.next_ops.get(self.point, op) == op else SEVERAL
        self.sends += not was_checked
        self.point = hash((self.point, op))

    @property
    def may_send_unchecked(self) -> bool:
        return self.next_ops.get(self.point, SEVERAL) != SEVERAL

    def expects(self, op: int, backward: int) -> bool:
        """Tell whether this op may send without a check. The first of a backward pass may not."""
        return self.next_ops.get(self.point) == op and backward in (self.backward, -1)

    def take(self, backward: int) -> Signature:
        """Return what has happened since the last check, and start afresh."""
        forwards = sorted(check for its_backward, check in self.forwards if its_backward == backward)
        fields = {"ops": self.ops, "sends": self.sends, "forwards": forwards}
        self.ops, self.sends, self.backward, self.forwards = 0, 0, backward, set()
        return fields
