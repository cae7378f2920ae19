"""Takes aliasing out of a Dynamo graph: outputs that are views, and writes to sharded inputs.

AOTAutograd would replay these on the local tensors, but the shard of a view need not be a view of the base's shard. So
they run after the graph instead, as single ops on `Sharded` tensors.

before:  x.relu_()                            after:  y = convolution(x.relu_(), w)
         y = convolution(x, w)                        return y, x
         return y, *y.chunk(2)                then, op by op:  x.copy_(the new x);  y.chunk(2)
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.values import Geometry
from spmd_compiler.eager.writes import with_geometry
from spmd_compiler.frontend.inputs import has_random_ops
from spmd_compiler.local.memory_order import may_overlap
from spmd_compiler.torch_private import dynamo, pytree, subclasses, symbols, traced_functions, tracing
from spmd_compiler.torch_private.autograd_engine import is_plain_view
from spmd_compiler.torch_private.dynamo import hides_its_history, traced_value

NORMS = re.compile("batch_norm|instance_norm")
CHANGE_GEOMETRY = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "detach_"}


class FunctionalGraph:
    """A copy of a Dynamo graph whose results alias nothing.

    `module` returns the tensors that the graph makes, followed by the new values of the inputs at the positions
    `returned`. `written` has the positions of all inputs that are written.
    """

    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], is_whole_call: bool, uncounted: Collection[int] = ()
    ) -> None:
        """The inputs at the positions `uncounted` are written through `.data`, which leaves their history as it is."""
        self.module = dynamo.copy_dynamo_graph(module)
        for each in self.module.modules() if any(isinstance(x, Sharded) for x in examples) else ():
            if isinstance(each, fx.GraphModule):
                _keep_copies(each)
        graph = self.module.graph
        self._inputs, self._outputs = graph.find_nodes(op="placeholder"), ir.outputs_of(graph)
        values = {at: traced_value(node) for at, node in enumerate(self._inputs) if torch.is_tensor(examples[at])}
        self.written = [at for at, value in values.items() if dynamo.was_written(value)]
        has_history = {at for at in self.written if hides_its_history(values[at]) or not values[at].is_leaf}
        varying = {at for at in self.written if any(symbols.expression_of(n).free_symbols for n in values[at].shape)}
        self.returned = [at for at in self.written if isinstance(examples[at], Sharded) or at in has_history | varying]
        names = {getattr(node.target, "__name__", node.target) for node in graph.nodes if node.op.startswith("call")}
        self.statistics = running_statistics(graph)
        self.has_open_shapes = any(_is_tensor(x) and subclasses.depends_on_data(traced_value(x)) for x in graph.nodes)
        self.reads_memory = any("as_strided" in str(name) for name in names)
        # An output is replayed from its root if that is an input, is shared with another output, or leaves gaps.
        roots = {node: node if names & CHANGE_GEOMETRY else _root(node) for node in self._outputs if _is_tensor(node)}
        sharers = Counter(roots.values())
        shared = {
            node: root
            for node, root in roots.items()
            if root.op == "placeholder" or sharers[root] > 1 or not (is_whole_call or _is_dense(traced_value(node)))
        }
        # AOTAutograd would take a view of a view from the root, and one of several, as from `unbind`, from the graph.
        # The gradient of that view would then not pass its parent.
        views = [node for node in shared if traced_value(node).requires_grad and node is not shared[node]]
        parents = (each for node in views for each in view_chain(node)[1:])
        self.must_replay_views = any(each in views or not _is_tensor(each) for each in parents)
        made = (shared.get(node, node) for node in self._outputs if isinstance(node, fx.Node))
        self._made = [node for node in dict.fromkeys(made) if node.op != "placeholder"]
        results = [*self._made, *(self._inputs[at] for at in self.returned)]
        self.result_positions = {node: at for at, node in enumerate(results)}
        self._uncounted = {self._inputs[at] for at in uncounted}
        self.leaving = [node for node in results if node not in self._uncounted]
        self.leaving += [node for node in roots if node.op != "placeholder"]  # the replayed views
        with graph.inserting_before(graph.output_node()):
            ends = [graph.call_method("detach", (node,)) if node in self._uncounted else node for node in results]
            ends = [graph.call_method("clone", (node,)) if _is_custom_view(node) else node for node in ends]
        graph.output_node().args = (tuple(ends),)
        self.module.recompile()
        self.as_python = traced_functions.as_python(self.module, has_random_ops)

    def writes_an_alias(self, args: Sequence[Any]) -> bool:
        """Return whether the graph would write one of these arguments that shares memory with another."""
        if not self.written:
            return False
        memory = [_memory_of(x) for x in args]
        for x in args:
            for each in x.spmd_value.base.copies if isinstance(x, Sharded) else ():
                memory += [] if each.holder is None else [_memory_of(x), _memory_of(each.holder)]
        users = Counter(memory)
        return any(users[memory[at]] > 1 and args[at].numel() for at in self.written)

    def with_inputs_copied(self, except_at: Collection[int] = ()) -> fx.GraphModule:
        """Copy `module`, and make it write clones in place of the inputs whose new values it returns."""
        module = dynamo.copy_dynamo_graph(self.module)
        for at, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if at in self.returned and at not in except_at:
                with module.graph.inserting_before(ir.first_slot_after(node)):
                    clone = module.graph.call_method("clone", (node,))
                dynamo.set_traced_value(clone, traced_value(node))
                node.replace_all_uses_with(clone, lambda user, clone=clone: user is not clone)  # type: ignore[misc]
        module.recompile()
        return module

    def copy_as_traced(self, position: int, x: torch.Tensor) -> torch.Tensor:
        """Copy an input with the gaps that it had. Without them, an op might save it instead of a copy."""
        traced = traced_value(self._inputs[position])
        is_fixed = all(isinstance(size, int) for size in (*traced.shape, *traced.stride()))
        if not is_fixed or _is_dense(traced) or may_overlap(traced.shape, traced.stride()):
            return x.clone()
        return with_geometry(x, Geometry.of(traced))

    def outputs_for(self, args: Sequence[Any]) -> "Outputs":
        return Outputs(
            dict(zip(self._inputs, args)), dict(enumerate(self.result_positions)), self._outputs, self._uncounted
        )


@dataclass
class Outputs:
    """Makes the original graph's outputs from the results of one run: it writes the inputs, and replays the views."""

    known: dict[fx.Node, Any]
    missing: dict[int, fx.Node]  # the results that it has yet to get, by position
    nodes: Sequence[Any]
    uncounted: Collection[fx.Node]

    def take(self, position: int, result: Any) -> None:
        if (node := self.missing.pop(position)).op != "placeholder":
            self.known[node] = result
            return
        with torch.set_grad_enabled(not traced_value(node).is_leaf):
            (self.known[node].data if node in self.uncounted else self.known[node]).copy_(result)

    def value_of(self, node: fx.Node) -> Any:
        with torch.enable_grad():
            return _replayed(node, self.known)

    def finish(self, results: Sequence[Any]) -> list[Any]:
        for position in list(self.missing):
            self.take(position, results[position])
        return list(fx.map_arg(self.nodes, self.value_of))


def _memory_of(x: Any) -> object:
    """Return a value that is equal for tensors that share memory."""
    if isinstance(x, Sharded):
        return x.spmd_value.base if x.spmd_value.base.memory is None else tracing.storage_id(x.spmd_value.base.memory)
    return tracing.storage_id(x) if isinstance(x, torch.Tensor) and x.layout == torch.strided else None


def running_statistics(graph: fx.Graph) -> list[int]:
    """Return the positions of the inputs that norms may update. No version counter says that those are written."""
    norms = [node for node in graph.nodes if NORMS.search(str(node.target)) and node.op == "call_function"]
    flags = [{x for x in (*node.args, *node.kwargs.values()) if type(x) is bool} for node in norms]
    norms = [node for node, given in zip(norms, flags) if given != {False}]  # which says `training=False`
    operands = {source for node in norms for source in node.all_input_nodes[1:] if _is_tensor(source)}
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return [at for at, node in inputs if node in operands and not traced_value(node).requires_grad]


def _is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(traced_value(node), torch.Tensor)


def _is_custom_view(node: fx.Node) -> bool:
    """Return whether an autograd function returns a view here. AOTAutograd would replay that without its backward."""
    source = view_chain(node)[-1] if _is_tensor(node) else node
    source = source.args[0] if source.target is operator.getitem else source  # type: ignore[assignment]
    is_applied = getattr(source.target, "__name__", "") == "autograd_function_apply"
    return is_applied and any(storages_of(each) & storages_of(node) for each in source.all_input_nodes)


def _is_size(node: fx.Node) -> bool:
    return isinstance(value := traced_value(node), torch.SymInt) and not subclasses.depends_on_data(value)


def _is_dense(value: torch.Tensor) -> bool:
    """Return whether a tensor has no gaps or overlaps. Only such a result keeps its strides when it leaves a graph."""
    if subclasses.depends_on_data(value):
        return True
    shape, strides = (tuple(map(tracing.size_hint, each)) for each in (value.shape, value.stride()))
    return Geometry(shape, strides, 0, value.dtype, value.device).dense().strides == strides


def storages_of(node: fx.Node) -> set[int]:
    leaves = pytree.tree_leaves(traced_value(node))
    return {tracing.storage_id(x) for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided}


def _keep_copies(module: fx.GraphModule) -> None:
    """Insert a clone where an op such as `contiguous` copies an input that has gaps, if either is written.

    The input's shard arrives without gaps, so the op would return the input itself.
    """
    graph = module.graph
    inputs = filter(_is_tensor, graph.find_nodes(op="placeholder"))
    gapped = {storage for node in inputs if not _is_dense(traced_value(node)) for storage in storages_of(node)}
    for node in list(filter(_is_tensor, graph.nodes)) if gapped else ():
        source = next(iter(node.all_input_nodes), None)
        if not (source and _is_tensor(source) and storages_of(source) & gapped and not storages_of(node) & gapped):
            continue
        is_new = not any(storages_of(node) & storages_of(each) for each in node.all_input_nodes)
        if is_new and any(dynamo.was_written(traced_value(each)) for each in (node, source)):
            with graph.inserting_before(node):
                copy = graph.call_method("clone", (source,))
            ir.inherit(copy, node)
            node.replace_input_with(source, copy)
            module.recompile()


def _parent(node: fx.Node) -> fx.Node | None:
    """Return the node that `node` is a view of, if the view can be replayed from that node alone."""
    sources = [source for source in node.all_input_nodes if not _is_size(source)]
    if node.target is not operator.getitem and not all(map(_is_tensor, sources)):
        return None
    if node.target is operator.getitem and len(sources) > 1:
        return None
    return next((source for source in sources if storages_of(source) & storages_of(node)), None)


def view_chain(node: fx.Node) -> list[fx.Node]:
    """List `node`, the node that it is a view of, and so on."""
    return [node, *(view_chain(parent) if (parent := _parent(node)) else ())]


def _root(node: fx.Node) -> fx.Node:
    """Return the tensor at the start of the chain of views that leads to `node`."""
    root = node
    while parent := _parent(node):
        node = parent
        root = node if _is_tensor(node) else root
    return root


def _replayed(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    """Compute `node` by replaying its views on the nearest value in `known`."""
    if node in known:
        return known[node]
    parent, example = _parent(node), traced_value(node)
    assert parent is not None
    value = _replayed(parent, _without_views(known, node) if _was_rebased(node) else known)
    if example is not traced_value(parent):  # else an op that returns its operand, and has run in the graph
        args, kwargs = ir.map_arguments(node, lambda source: value if source is parent else _stand_in(source, known))
        function: Callable[..., Any] = getattr(args[0], node.target) if node.op == "call_method" else node.target  # type: ignore[arg-type, assignment]
        value = function(*args[node.op == "call_method" :], **kwargs)
    if isinstance(value, torch.Tensor) and value.requires_grad and not example.requires_grad:
        value = value.detach()
    known[node] = value
    return value


def _was_rebased(node: fx.Node) -> bool:
    """Return whether the gradient of a view of a view goes straight to the base, as it does after a write."""
    views = [traced_value(each) for each in view_chain(node) if _is_tensor(each)]
    return _is_tensor(node) and len(views) > 2 and views[0].requires_grad and not is_plain_view(*views[:2])


def _without_views(known: dict[fx.Node, Any], node: fx.Node) -> dict[fx.Node, Any]:
    chain = view_chain(node)
    views = chain[: chain.index(_root(node))]
    return {each: value for each, value in known.items() if each not in views}


def _stand_in(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    """Return a size in this run, or a tensor without data for the second operand of `view_as` and its like."""
    symbols = {tracing.symbolic_expression(traced_value(each)): known[each] for each in known if _is_size(each)}

    def size(traced: int | torch.SymInt) -> int:
        return traced if isinstance(traced, int) else int(tracing.symbolic_expression(traced).subs(symbols))

    if not isinstance(value := traced_value(node), torch.Tensor):
        return size(value)
    return torch.empty((), dtype=value.dtype, device=value.device).expand(tuple(map(size, value.shape)))
