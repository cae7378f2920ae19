"""Runs a planned op on one rank, with ATen's kernels, so that nothing is compiled.

The first run walks the program as `localize` does, but on the real shards, and is recorded. Later runs replay that.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.op_programs import OpProgram
from spmd_compiler.passes.localize import labels
from spmd_compiler.passes.localize.tracer import RankTracer
from spmd_compiler.passes.lower_collectives import lower_collectives, lowered
from spmd_compiler.passes.schedule import schedule
from spmd_compiler.runtime import profiling
from spmd_compiler.runtime.mesh_position import MeshPosition
from spmd_compiler.torch_private import recording, tracing
from spmd_compiler.torch_private.distributed import FUNCTIONAL
from spmd_compiler.transport import collectives

WAIT = FUNCTIONAL.wait_tensor.default


class LocalProgram:
    """This rank's part of an op, for local inputs with certain strides. Run it with `__torch_function__` disabled."""

    def __init__(self, op: OpProgram, position: MeshPosition) -> None:
        self.groups = position.every_group
        self.run: Callable[..., Sequence[torch.Tensor]] = self._record
        self._program, self._position, self._is_view = op.program, position, op.request.signature.call.op.is_view

    def _record(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        is_opaque = any(ir.info(node).limits.opaque for node in self._program.graph.nodes)
        first = _FirstRun(self._program, self._position)
        outputs, graph = first.record(_at_start(tensors) if is_opaque else tensors, self._is_view)
        function = recording.as_function(graph)
        self.run = (lambda *parts: function(*_at_start(parts))) if is_opaque else function
        return outputs


def _at_start(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Prepare the operands of an op that counts from the start of their storage."""
    return [x.clone() if x.storage_offset() else x for x in tensors]


class _FirstRun(RankTracer):
    """Computes a program's outputs. It waits for each collective at once, where the recording overlaps them."""

    def __init__(self, program: ir.Program, position: MeshPosition) -> None:
        super().__init__(program, position.coordinate, dataclasses.replace(position.comm_config, captured=False))
        self._last_users = {source: node for node in program.graph.nodes for source in node.all_input_nodes}
        self._source: fx.Node | None = None  # the node of the program that is running
        self._device: torch.device | None = None  # on which it has sent

    def record(self, tensors: Sequence[torch.Tensor], may_alias: bool) -> tuple[list[torch.Tensor], fx.Graph]:
        """Return the outputs and their graph. Unless `may_alias`, none shares memory with an input."""
        sends = {op: functools.partial(self._send, op) for op in collectives.COLLECTIVES}
        recorder = recording.Recorder({**sends, collectives.keep: lambda x, _: x.detach()})
        inputs = tuple(map(recorder.add_input, tensors))
        given = set() if may_alias else set(map(tracing.storage_id, inputs))  # the user may write those later
        with recorder.recording():
            outputs = [x.clone() if tracing.storage_id(x) in given else x for x in self.run(inputs)]
        graph = recorder.finish(outputs)
        if self._device:
            self._lower(graph)
        return outputs, graph

    def _translate(self, node: fx.Node) -> Any:
        if previous := self._source:
            for source in previous.all_input_nodes:
                if self._last_users[source] is previous and source.op != "placeholder":
                    del self.values[source]
        self._source = node
        return super()._translate(node)

    def _send(self, op: Any, x: torch.Tensor, *args: Any) -> torch.Tensor:
        assert self._source
        self._device, label = x.device, labels.label_of(self._source)
        start, arguments = lowered(op, (x, *args), x.device, self.rank.comm_config)
        return _named(WAIT, label)(_named(start, label)(*arguments))

    def _lower(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node.target in collectives.COLLECTIVES:
                ir.set_value(node, torch.empty(0, device=self._device))  # the passes read only its device
        schedule(graph, self.rank.comm_config)
        lower_collectives(graph, self.rank.comm_config)
        for node in graph.nodes:
            if label := ir.info(node).label:
                node.target = _named(node.target, label)


def _named(op: Any, label: ir.Label) -> Callable[..., Any]:
    return profiling.named_message(op, [kind for kind, *_ in label.members], op is WAIT)
