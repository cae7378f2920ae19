"""Turns the writes through `.data` in a Dynamo graph into ordinary ones, which can be compiled.

before:  w.data *= mask                       after:  w.detach().mul_(mask)
         y = convolution(x, w)                        y = convolution(x, w)
         mean.data = y.data.mean()                    mean.detach().copy_(y.detach().mean())

Autograd does not count the former. So the two differ if it has saved that memory before the write, since its backward
then reads the new values, or if anything shows whose memory `mean` has now. A run on fakes finds both cases, and such a
graph runs op by op. Around the graph, the inputs keep their versions, and those that were assigned get new memory.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.torch_private import dynamo, pytree, traced_writes, tracing
from spmd_compiler.torch_private.dynamo import traced_value
from spmd_compiler.torch_private.subclasses import version_of


@dataclass(frozen=True)
class DataWrites:
    """A Dynamo graph without writes through `.data`, and the positions of the inputs that those concerned."""

    module: fx.GraphModule
    uncounted: frozenset[int] = frozenset()  # that are written in no other way
    assigned: frozenset[int] = frozenset()
    unsaved: frozenset[int] = frozenset()  # that eager mode's backward does not read

    def prepare(self, args: Sequence[Any]) -> None:
        for at in sorted(self.assigned):
            args[at].data = args[at].detach().clone()

    def keeping_versions(self, args: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        plain = [args[at] for at in self.uncounted if not isinstance(args[at], Sharded)]
        return traced_writes.keeping_versions(plain) if plain else contextlib.nullcontext()


def rewrite_data_writes(module: fx.GraphModule, examples: Sequence[Any]) -> DataWrites:
    """Rewrite a copy of the graph. If it has no such writes, or must keep them, the result holds the graph itself."""
    nested = [each for each in module.children() if isinstance(each, fx.GraphModule)]
    is_recomputed = any("checkpoint" in str(node.target) for node in module.graph.nodes if node.op == "call_function")
    if not traced_writes.writes_data(module) or is_recomputed or any(map(traced_writes.writes_data, nested)):
        return DataWrites(module)
    copy = dynamo.copy_dynamo_graph(module)
    inputs = copy.graph.find_nodes(op="placeholder")
    counted = {at for at, x in enumerate(map(traced_value, inputs)) if torch.is_tensor(x) and dynamo.was_written(x)}
    through_data = [node for node in copy.graph.nodes if node.target is traced_writes.get_data]
    for node in through_data:
        node.op, node.target = "call_method", "detach"
    run = _Run(copy, {node for node in through_data if dynamo.was_written(traced_value(node))})
    try:
        with dynamo.fresh_fake_inputs(copy, examples) as leaves, run.noting_saved_tensors():
            run.run(*(x.clone() if torch.is_tensor(x) and not y.is_leaf else x for x, y in zip(leaves, examples)))
        saved = run.saved_storages()
    except (_Differs, RuntimeError):  # autograd refuses some ordinary writes, as to one of several views
        return DataWrites(module)

    assigned = frozenset(inputs.index(node.args[0]) for node in run.assignments)
    setters = copy.graph.find_nodes(op="call_function", target=traced_writes.set_data)  # `x.data *= 2` ends in one too
    for at in counted:  # a setter makes the traced value lose the history of a write
        if any(node.args[0] is inputs[at] for node in setters) and not run.env[inputs[at]].is_leaf:
            return DataWrites(module)
    for node in setters:
        if node in run.assignments:
            _as_copy(node)
        copy.graph.erase_node(node)
    copy.recompile()
    written = {at for at, node in enumerate(inputs) if run.storages.get(node) in run.written}
    torch.autograd.graph.increment_version([traced_value(inputs[at]) for at in written])
    unsaved = frozenset(at for at in written if run.storages[inputs[at]] not in saved)
    return DataWrites(copy, frozenset(written - counted), assigned, unsaved)


def _as_copy(assignment: fx.Node) -> None:
    graph, (target, source) = assignment.graph, assignment.args
    with graph.inserting_before(assignment):
        ends = [graph.call_method("detach", (each,)) for each in (target, source)]
        for node, like in zip([*ends, graph.call_method("copy_", tuple(ends))], (target, source, target)):
            ir.inherit(node, assignment)
            dynamo.set_traced_value(node, traced_value(like))  # type: ignore[arg-type]


@dataclass(eq=False)
class _Saved:
    tensor: torch.Tensor
    version: int


class _Differs(Exception):
    pass


def _storages(value: Any) -> list[int]:
    return [
        tracing.storage_id(x) for x in pytree.tree_leaves(value) if torch.is_tensor(x) and x.layout == torch.strided
    ]


class _Run(fx.Interpreter):
    """Runs the rewritten graph on fakes. `aliases` are its nodes that were a `.data` to be written."""

    def __init__(self, module: fx.GraphModule, aliases: set[fx.Node]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback, self.aliases = False, aliases
        self.storages: dict[fx.Node, int] = {}  # of the inputs
        self.written: set[int] = set()  # storages
        self.saved: weakref.WeakSet[_Saved] = weakref.WeakSet()  # as long as autograd keeps them
        self.assignments: dict[fx.Node, tuple[tuple[torch.Tensor, int], ...]] = {}  # both sides, with their versions
        self.outdated: set[fx.Node] = set()  # aliases of the memory that an input had before it was assigned

    @contextlib.contextmanager
    def noting_saved_tensors(self) -> Iterator[None]:
        def pack(x: torch.Tensor) -> _Saved:
            self.saved.add(saved := _Saved(x.detach(), version_of(x)))
            return saved

        with (
            torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            yield

    def run_node(self, node: fx.Node) -> Any:
        if not self.outdated.isdisjoint(node.all_input_nodes):
            raise _Differs
        if node.target is traced_writes.set_data:
            return self._assign(node, *(self.env[each] for each in node.args))  # type: ignore[index]
        result = super().run_node(node)
        if node.op == "placeholder" and _storages(result):
            self.storages[node] = tracing.storage_id(result)
        if node.op == "output":
            self.outputs = result
        if node in self.aliases:
            self.written.update(_storages(result))
        if node.op == "output" and {tracing.storage_id(each[1][0]) for each in self.assignments.values()} & {
            *_storages(result)
        }:
            raise _Differs
        return result

    def _assign(self, node: fx.Node, x: torch.Tensor, data: torch.Tensor) -> None:
        storage, source = tracing.storage_id(x), tracing.storage_id(data)
        if source == storage and tracing.size_hint(x.storage_offset()) == tracing.size_hint(
            data.storage_offset()
        ):  # as at the end of `x.data *= 2`
            return
        taken = {tracing.storage_id(each[1][0]) for each in self.assignments.values()}
        if node.args[0] not in self.storages or source in {*self.storages.values(), *taken}:
            raise _Differs
        self.outdated.update(
            each for each, y in self.env.items() if each is not node.args[0] and storage in _storages(y)
        )
        x.detach().copy_(data.detach())
        self.written.add(storage)
        self.assignments[node] = (x, version_of(x)), (data.detach(), version_of(data))

    def saved_storages(self) -> set[int]:
        """Return the written storages that a backward from the outputs would read. Raise if one changed too late."""
        self.env = {
            node: x for node, x in self.env.items() if node.op == "placeholder"
        }  # frees what leads to no output
        read = [(each.tensor, each.version) for each in self.saved if self.written.intersection(_storages(each.tensor))]
        sides = [side for pair in self.assignments.values() for side in pair]
        if any(version_of(x) != version for x, version in (*read, *sides)):
            raise _Differs
        return {tracing.storage_id(x) for x, _ in read}
