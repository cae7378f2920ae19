"""Records the torch functions that code calls on real tensors, as a graph, and turns that into a Python function.

A trace on fakes takes a hundred times as long as a small op. A recording only adds a node for each call.
"""

import contextlib
import contextvars
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload as Op

Tensor = torch.Tensor
_current: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("recorder", default=None)
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default, Tensor.view)
_READING = (
    Tensor.item,
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
    Tensor.__index__,
)
_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_RESOLVING = (Tensor.resolve_conj, Tensor.resolve_neg)  # they may have work to do for the next operand


class Recorder(torch.overrides.TorchFunctionMode):
    """Adds a node to `graph` for each call. That holds for any inputs with the shapes, strides and types of these.

    It keeps no tensor alive, apart from constants. `stand_ins` run in the place of ops that have no kernel.
    """

    def __init__(self, stand_ins: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.graph, self._stand_ins = fx.Graph(), stand_ins
        self._nodes: dict[int, tuple[weakref.ref[Tensor], fx.Node]] = {}  # by the tensor's id

    def add_input(self, x: Tensor) -> Tensor:
        """Return the tensor to compute with. It is a new one, since two inputs may be the same only this once."""
        self._bind(x := x.detach(), self.graph.placeholder(f"x{len(self._nodes)}"))
        return x

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the calls in this context, which no other mode sees."""
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        try:
            with _as_current(self), torch._C._EnableTorchFunction(), self:
                yield
        finally:
            for mode in reversed(modes):
                torch._C._push_on_torch_function_stack(mode)

    def node_of(self, x: Any) -> Any:
        """Return the node of a tensor that has one. Anything else is a constant, and stands for itself."""
        known = self._nodes.get(id(x))
        return known[1] if known and known[0]() is x else x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _current.get() is not self:
            return function(*args, **kwargs)
        if function in _READING and isinstance(self.node_of(args[0]), fx.Node):
            raise RuntimeError(f"Local code must not read a shard's values, as {function.__name__} does.")
        if function is torch.tensor:  # a copy is quicker than reading the list again
            function, args, kwargs = Tensor.clone, (function(*args, **kwargs),), {}
        elif function in _VIEWS and not (kwargs or isinstance(args[-1], torch.dtype)):
            function = Tensor.reshape  # the code was written for the strides of fakes, and a kernel's may differ
        result = self._stand_ins.get(function, function)(*args, **kwargs)
        if isinstance(result, Tensor):
            if not (args and result is args[0]) or function in _RESOLVING or _writes(function, kwargs):
                self._bind(result, self._add(function, args, kwargs))
        elif isinstance(result, list | tuple) and any(isinstance(each, Tensor) for each in result):
            node = self._add(function, args, kwargs)
            for at, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._bind(each, self._add(operator.getitem, (node, at), {}))
        elif result is None and (isinstance(function, Op) or _writes(function, kwargs)):
            self._add(function, args, kwargs)
        return result

    def _add(self, function: Any, args: Any, kwargs: Any) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self.node_of)
        return self.graph.create_node("call_function", function, args, kwargs, f"v{len(self.graph.nodes)}")

    def _bind(self, x: Tensor, node: fx.Node) -> None:
        self._nodes[id(x)] = weakref.ref(x), node

    def finish(self, outputs: Sequence[Tensor]) -> fx.Graph:
        """Return the graph, without the calls that these outputs do not need."""
        self.graph.output(list(map(self.node_of, outputs)))
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not (node.users or node.is_impure() or _writes(node.target, node.kwargs)):
                self.graph.erase_node(node)
        return self.graph


def _writes(function: Any, kwargs: Mapping[str, Any]) -> bool:
    return writes_first(function.__name__.partition(".")[0]) or "out" in kwargs or bool(kwargs.get("inplace"))


def writes_first(name: str) -> bool:
    """Return whether the function of this name writes its first argument."""
    return name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))


def current() -> Recorder | None:
    return _current.get()


@contextlib.contextmanager
def _as_current(recorder: Recorder | None) -> Iterator[None]:
    token = _current.set(recorder)
    try:
        yield
    finally:
        _current.reset(token)


paused = functools.partial(_as_current, None)


def as_function(graph: fx.Graph) -> Callable[..., list[Tensor]]:
    """Write a recorded graph as Python. Each value is freed after its last use.

    FX's own code generator takes far longer, and needs a name under which it can import each function.
    """
    constants: dict[str, Any] = {}

    def spelled(value: Any) -> str:
        if isinstance(value, fx.Node):
            return value.name
        if isinstance(value, list | tuple):
            items = "".join(f"{spelled(each)}, " for each in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if value is None or type(value) in (int, bool):
            return repr(value)
        constants[name := f"c{len(constants)}"] = value._op if type(value) is Op else value
        return name

    last_users = {source: node for node in graph.nodes for source in (node, *node.all_input_nodes)}
    lines = [f"def run({', '.join(node.name for node in graph.find_nodes(op='placeholder'))}):"]
    for node in graph.nodes:
        if node.op == "call_function":
            arguments = [*map(spelled, node.args), *(f"{name}={spelled(x)}" for name, x in node.kwargs.items())]
            lines.append(f" {node.name} = {spelled(node.target)}({', '.join(arguments)})")
            lines += [f" del {each.name}" for each in (node, *node.all_input_nodes) if last_users[each] is node]
    lines.append(f" return {spelled(graph.output_node().args[0])}")
    file = f"{__file__} <recording>"  # inside the package, so that it does not pass for the user's code
    exec(compile("\n".join(lines), file, "exec"), constants)
    return constants.pop("run")
