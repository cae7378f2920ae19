"""Writes through `.data` in Dynamo's graphs, and a patch that breaks the graph where tracing would lose a write."""

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.variables import builder
from torch._subclasses.fake_tensor import FakeTensor

from spmd_compiler.torch_private.dtensor import root_of
from spmd_compiler.torch_private.dynamo import (
    break_graph,
    graphs_in,
    hides_its_history,
    nodes_in,
    path_of,
    traced_value,
    was_written,
)
from spmd_compiler.torch_private.traced_subclasses import is_for_us
from spmd_compiler.torch_private.tracing import storage_id

_GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
# What Dynamo records for `x.data = y`. In torch 2.11, it is `set_`, and then a call that undoes its count.
_ASSIGNMENTS = getattr(torch.ops.aten, "shallow_copy_data_", torch.Tensor.set_), torch.Tensor.set_
_OP_ERRORS = exc.TorchRuntimeError, getattr(exc, "FakeTensorObservedException", exc.TorchRuntimeError)
_UNDOES_COUNT = "_lower_version_count_by_1"


def get_data(x: torch.Tensor) -> torch.Tensor:
    return x.data


def set_data(x: torch.Tensor, data: torch.Tensor) -> None:
    x.data = data


def keeping_versions(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Return a context whose writes to these tensors are not counted."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(x for x in tensors if not x.is_inference()))  # type: ignore[attr-defined]


def spell_out_assignments(module: fx.GraphModule) -> None:
    """Make a Dynamo graph use `.data` as Python does, by `get_data` and `set_data`, so that our patch sees it."""
    for each in graphs_in(module):
        for node in list(each.graph.nodes):
            if node.op == "call_function" and node.target in _ASSIGNMENTS:
                node.target = set_data
                node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
                each.recompile()
            elif node.target is _GET_DATA:
                node.target = get_data
                each.recompile()
            elif getattr(node.target, "__name__", "") == _UNDOES_COUNT:
                each.graph.erase_node(node)
                each.recompile()


def _is_symbolic_input(node: fx.Node) -> bool:
    return node.op == "placeholder" and any(isinstance(size, torch.SymInt) for size in traced_value(node).shape)


def _writes_data(node: fx.Node) -> bool:
    value = traced_value(node)
    return node.target in (set_data, *_ASSIGNMENTS) or (
        node.target in (get_data, _GET_DATA) and value is not None and was_written(value)
    )


def writes_data(module: fx.GraphModule) -> bool:
    """Return whether a Dynamo graph, or one nested in it, assigns to a `.data` or writes into one."""
    return any(map(_writes_data, nodes_in(module)))


@functools.cache
def watch_inputs() -> None:
    """Patch Dynamo to note an input's version for `was_written`. It fakes one with gaps or an offset by a write.

    An input that hides its history would crash it, so our backends leave that to eager mode.
    """
    wrap = builder.wrap_to_fake_tensor_and_record

    def wrap_and_note(x: Any, tx: Any, **kwargs: Any) -> Any:
        if is_for_us(tx.output) and isinstance(x, torch.Tensor) and hides_its_history(x):
            break_graph("A view was taken under no_grad, and its base has been written since")
        if isinstance(fake := wrap(x, tx, **kwargs), FakeTensor) and not fake.is_inference():
            vars(root_of(fake)).setdefault("spmd_first_version", fake._version)
        return fake

    builder.wrap_to_fake_tensor_and_record = wrap_and_note  # type: ignore[assignment]


@functools.cache
def break_where_tracing_differs(may_raise: Callable[[fx.Node], bool]) -> None:
    """Patch Dynamo, for our backends only, to leave these to eager mode:

    - an op that raises after a write, since the graph with that write would never run;
    - an op that `may_raise` after a parameter or buffer is assigned, which Dynamo does once the graph has returned;
    - a `.data` that is given another shape, which the traced tensor does not take;
    - a `.data` that is assigned of an input with symbolic sizes, for which Dynamo could then write no guards;
    - in torch 2.11, a `.data` that is given an input's memory, as the two would seem to have shared it all along;
    - `new_zeros` and its like with `requires_grad=True`, whose leaf would get no gradient from inside the graph;
    - `storage_offset`, which would become a constant that no guard checks.

    It also counts the writes that fakes miss.
    """
    wrap = builder._wrap_fx_proxy

    def wrap_fx_proxy(target_cls: Any, tx: Any, proxy: fx.Proxy, *args: Any, **options: Any) -> Any:
        if not is_for_us(tx.output):
            return wrap(target_cls, tx, proxy, *args, **options)
        node = proxy.node
        if node.target == "storage_offset":
            break_graph("storage_offset")
        if not tx.output.root_tx.one_graph and may_raise(node) and _has_assigned_state(tx.output):
            break_graph("An op may raise after a parameter or buffer is assigned")
        if node.op == "call_method" and node.kwargs.get("requires_grad") and node.target != "requires_grad_":
            break_graph("A new tensor requires grad")
        if node.target in _ASSIGNMENTS and len({f"{x.shape} {x.stride()}" for x in map(traced_value, node.args)}) > 1:  # type: ignore[arg-type]
            break_graph("`.data` is given another shape")
        if node.target in _ASSIGNMENTS and _is_symbolic_input(node.all_input_nodes[0]):
            break_graph("`.data` is assigned of an input whose sizes change")
        if node.target is torch.Tensor.set_ and _takes_an_inputs_memory(node):
            break_graph("`.data` is given the memory of another input")
        snapshots = getattr(tx.output, "_shallow_copy_placeholder_snapshots", {})
        if node.target in _ASSIGNMENTS and (x := node.args[0]) in snapshots:
            # The backend gets this detached copy as the input's traced value, and would see no path for its gradient.
            snapshots[x].requires_grad_(traced_value(x).requires_grad)  # type: ignore[arg-type]
        try:
            result = wrap(target_cls, tx, proxy, *args, **options)
        except _OP_ERRORS:
            if not tx.output.root_tx.one_graph and _has_written(tx.output):
                break_graph("An op raises after a write")
            raise
        torch.autograd.graph.increment_version(_uncounted_writes(node))
        return result

    builder._wrap_fx_proxy = wrap_fx_proxy
    if torch.__version__ < "2.14":  # its guards would not see that a weight has `.data` of another shape
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False


def _takes_an_inputs_memory(assignment: fx.Node) -> bool:
    def storages(nodes: Sequence[Any]) -> set[int]:
        values = (traced_value(each) for each in nodes if isinstance(each, fx.Node))
        return {storage_id(x) for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided}

    others = storages(assignment.graph.find_nodes(op="placeholder")) - storages(assignment.args[:1])
    return bool(others & storages(assignment.args[1:]))


def _uncounted_writes(node: fx.Node) -> list[torch.Tensor]:
    """List the fakes that a foreach op or a library's op writes. Only their kernels count that, or nothing does."""
    op: Any = node.target
    if isinstance(op, types.BuiltinFunctionType) and op.__name__.endswith("_"):
        op = getattr(torch.ops.aten, op.__name__, None)
    overloads = [getattr(op, name) for name in op.overloads()] if isinstance(op, torch._ops.OpOverloadPacket) else [op]
    written: list[fx.Node] = []
    for each in (each for each in overloads if isinstance(each, torch._ops.OpOverload)):
        for at, argument in enumerate(each._schema.arguments):
            is_counted = each.namespace == "aten" and not isinstance(argument.type, torch.ListType)
            if argument.is_write and not is_counted:
                is_positional = at < len(node.args) and not argument.kwarg_only
                fx.map_arg(node.args[at] if is_positional else node.kwargs.get(argument.name), written.append)
    return [x for x in map(traced_value, set(written)) if isinstance(x, torch.Tensor) and not x.is_inference()]


def _has_assigned_state(graph: Any) -> bool:
    effects = graph.side_effects
    changed = (each.source for each in effects.id_to_variable.values() if each.source and effects.is_modified(each))
    return any(map(_is_table_of_state, changed))


def _is_table_of_state(source: Any) -> bool:
    try:
        return path_of(source).rstrip("']").endswith(("_parameters", "_buffers"))
    except NotImplementedError:  # as for the cell of a variable that a closure reads
        return False


def _has_written(graph: Any) -> bool:
    inputs = map(traced_value, graph.graph.find_nodes(op="placeholder"))
    if any(isinstance(x, torch.Tensor) and was_written(x) for x in inputs):
        return True
    return any(map(_writes_data, graph.graph.nodes)) or not graph.side_effects.is_empty()
