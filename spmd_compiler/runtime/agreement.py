"""Before each forward and backward, ranks make sure that they are about to run one program on one set of data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import Options
from spmd_compiler.runtime.comparisons import compare, meet_with_notes
from spmd_compiler.runtime.meeting import Channel, Header, require_same
from spmd_compiler.runtime.process_groups import MeshPosition
from spmd_compiler.runtime.summaries import Routine
from spmd_compiler.runtime.watched import Watched
from spmd_compiler.torch_private import cuda_graphs, dynamo, patches, tracing


@dataclass
class AgreedGraph:
    """A compiled graph that runs only when all ranks are about to run it."""

    compiled: Callable[..., Any]
    identity: Header  # options, inputs and program, as text
    inputs: Sequence[Watched]
    output_axes: Sequence[tuple[int, ...]]  # the axes that split each output
    options: Options
    position: MeshPosition
    channel: Channel
    opens_call: Callable[[], bool] = lambda: True  # or has the call held a meeting already?
    forwards: int = 0
    backwards: int = 0
    known_weights: set[int] = field(default_factory=set)
    backward_guarded: bool = False

    def __call__(self, *args: Any) -> Any:
        if tracing.any_fake(args):  # DDP's graph splitter runs graphs on fake tensors
            return self.compiled(*args)
        self.channel.turns.keep_for_backward()
        with self.channel.turns.taking():
            return self._forward(args)

    def _forward(self, args: Sequence[Any]) -> Any:
        weights = [args[each.position] for each in self.inputs if each.is_weight]
        instance = instance_of(weights)  # Dynamo uses one graph for every instance of a class
        is_new = instance not in self.known_weights
        compare, any_is_new = self._meet("the model's forward", self.forwards, is_new, self.opens_call())
        origin = self.channel.meetings
        if any_is_new and self.options.broadcast_weights:
            whole = [args[each.position] for each in self.inputs if each.is_weight and not each.split_axes]
            broadcast(whole, self.position, self.channel, self.options.timeout)
        self._check(self.inputs, args, at_once=compare)
        self.known_weights.add(instance)
        self.forwards += 1
        with self._running():
            outputs = self.compiled(*args)
        if node := patches.compiled_node(outputs, args):
            node.origin = origin
            if not self.backward_guarded:
                self.backward_guarded = True
                patches.around_backward(outputs, args, self._backward)
        return outputs

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.channel.communicating(self.position.every_group, self.options.timeout))
            if self.position.wiring.captured:
                stack.enter_context(cuda_graphs.asking_before_captures(self._agree_on_capture))
            yield

    def _agree_on_capture(self, intent: str) -> int | None:
        """NCCL needs all ranks to record a call, all to replay that very recording, or all to run it plainly.

        Returns a number for the occasion if all ranks have this intent.
        """
        header = {"call": "a CUDA graph", "intent": intent}
        agreed = self.channel.meet(header, _have_one_intent, self.options.timeout, Routine(("intent",)))
        return self.channel.meetings if agreed else None

    @contextlib.contextmanager
    def _backward(self, node: Any, tangents: Sequence[Any], offset: int) -> Iterator[None]:
        self.channel.turns.keep_for_backward()
        with self.channel.turns.taking():
            self.channel.history.note_origin(getattr(node, "origin", 0))
            watched = [
                Watched(offset + number, f"the gradient of output {number}", computed=True, split_axes=axes)
                for number, axes in enumerate(self.output_axes)
            ]
            self._check(watched, tangents, at_once=self._meet("the model's backward", self.backwards)[0])
            self.backwards += 1
            del tangents  # the backward frees them as it goes
            with self._running():
                yield

    def _meet(self, call: str, earlier_calls: int, is_new: bool = False, opens_call: bool = False) -> tuple[bool, bool]:
        """Whether any rank wants tensors compared, and whether any has new weights or has recompiled."""
        compare = is_new or is_due(earlier_calls, self.options.check)
        header = {**self.identity, "call": call, "compare": compare, "new": is_new}
        return meet_with_notes(self.channel, header, judge_programs, self.options, opens_call)

    def _check(self, watched: Sequence[Watched], values: Sequence[Any], at_once: bool) -> None:
        channel, position = self.channel, self.position
        if at_once:
            compare(watched, values, position.coordinate, channel, self.options.timeout)
        elif channel.history.check == "late":
            tensors = [each for each in watched if isinstance(values[each.position], torch.Tensor)]
            channel.history.note(str(channel.meetings), tensors, values, position.shape, position.coordinate)


def is_due(earlier_calls: int, check: str) -> bool:
    """Tensors are compared in calls 1, 2, 4, 8 and so on, since a first batch of zeros is the same everywhere."""
    return (earlier_calls + 1).bit_count() == 1 or check == "always"


def instance_of(weights: Sequence[torch.Tensor]) -> int:
    parameters = (x for x in weights if isinstance(x, torch.nn.Parameter) or x.requires_grad)
    return hash(tuple(map(tracing.storage_id, parameters)))


def broadcast(weights: Sequence[torch.Tensor], position: MeshPosition, channel: Channel, timeout: float | None) -> None:
    with channel.communicating(position.every_group, timeout):
        for weight in weights:
            dense = weight.data.to(position.wiring.staging or weight.device).contiguous()
            for axis, size in enumerate(position.shape):
                if size > 1 and dense.numel():
                    dist.broadcast(dense.view(-1).view(torch.uint8), group=position.groups[axis,], group_src=0)
            if dense.data_ptr() != weight.data_ptr():
                unique = tuple(slice(None) if stride else slice(1) for stride in weight.stride())
                weight.data[unique].copy_(dense[unique])


def _have_one_intent(headers: dict[int, Header]) -> bool:
    return len({each["intent"] for each in headers.values()}) == 1


def judge_programs(headers: dict[int, Header]) -> list[bool]:
    remedy = (
        "Every rank must hold the same model, in the same train, eval, autocast and grad mode, with the same "
        "parameters frozen, and run the same versions of torch and spmd-compiler. No code may depend on the rank."
    )
    require_same(headers, "program", "Ranks are about to run different programs", remedy, show=False)
    return [any(header[wish] for header in headers.values()) for wish in ("compare", "new")]


@contextlib.contextmanager
def sharing_failure(channel: Channel, action: str, timeout: float | None) -> Iterator[None]:
    """If this rank fails on its way to a meeting, it still goes there, so that the others learn why."""
    failures = channel.failures
    try:
        yield
    except Exception as error:
        if dynamo.is_control_flow(error):
            raise
        if channel.failures == failures and not channel.broken:
            if channel.trail.is_on_track:  # the others may be waiting for a message, and never come
                with channel.communicating(channel.trail.groups, timeout):
                    raise
            with contextlib.suppress(SpmdError):
                channel.meet(
                    {"failed": f"failed to {action}: {type(error).__name__}: {error}"[:4000]}, lambda _: None, timeout
                )
        if dynamo.would_run_eagerly(error):
            raise SpmdError(f"Failed to {action}: {type(error).__name__}: {error}") from error
        raise
