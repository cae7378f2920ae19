"""Keeps ranks in step while they run op by op, without a meeting for each op.

Every op leaves a mark, and the marks are compared at the next meeting. Only an op that sends could hang or mix up
data before then. It needs a meeting of its own unless it is the one op that has ever been sent at this point since
that meeting. So ranks that skip the meeting all send the same, and a rank that strays sends nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch.distributed as dist

MAX_POINTS = 1 << 16
BRANCHES = -1


@dataclass
class Trail:
    ops: int = 0  # a hash of the ops since the last meeting
    sends: int = 0  # how many of them sent unannounced
    point: int = 0  # a hash of the last planned meeting, and of the ops that have sent since
    backward: int = -1  # the one in which the last meeting was held
    successors: dict[int, int] = field(default_factory=dict)  # by point
    groups: list[dist.ProcessGroup] = field(default_factory=list)  # of the last op that sent

    def mark(self, op: int) -> None:
        self.ops = hash((self.ops, op))

    @property
    def is_on_track(self) -> bool:
        """Whether the next op that sends may do so unannounced."""
        return self.successors.get(self.point, BRANCHES) != BRANCHES

    def expects(self, op: int, backward: int) -> bool:
        return self.successors.get(self.point) == op and backward in (self.backward, -1)

    def follow(self, op: int, was_announced: bool) -> None:
        """For an op that is about to send."""
        if was_announced:
            if len(self.successors) >= MAX_POINTS:
                self.successors.clear()
            self.successors[self.point] = op if self.successors.get(self.point, op) == op else BRANCHES
        self.sends += not was_announced
        self.point = hash((self.point, op))

    def hand_in(self, backward: int) -> list[int]:
        marks, self.ops, self.sends, self.backward = [self.ops, self.sends], 0, 0, backward
        return marks
