"""Keeps the type and the attributes of a tensor subclass, such as MONAI's MetaTensor, through a call.

Ranks compute on plain data. Each torch function is then called a second time, on meta tensors of the subclass. So the
subclass's own `__torch_function__` decides the type and attributes of the result, as it would in eager mode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.eager import op_calls, tensor, torch_function
from spmd_compiler.eager.observers import stands_for
from spmd_compiler.eager.op_programs import Signature, results_of
from spmd_compiler.eager.sizes import Sizes
from spmd_compiler.eager.structures import tensors_in
from spmd_compiler.eager.tensor import Sharded, untraced
from spmd_compiler.eager.values import Geometry
from spmd_compiler.errors import SpmdError
from spmd_compiler.torch_private import dynamo, profiler, pytree, subclasses, traced_subclasses, tracing
from spmd_compiler.torch_private.subclasses import is_plain_subclass, named_as_tensor, without_subclass_functions
from spmd_compiler.torch_private.tracing import TorchDispatchMode

META = torch.device("meta")
REMEDY = "Pass x.as_subclass(torch.Tensor) instead, and give the result its type yourself."
_ALIASES = torch.ops.aten.alias.default, torch.ops.aten.detach.default
_known_harmless: set[tuple[Any, ...]] = set()  # functions and types for which the subclass is known to change no op


class SubclassInfo(NamedTuple):
    """The class and the attributes of a tensor of a subclass."""

    cls: type[torch.Tensor]
    attributes: dict[str, Any]

    def apply_to(self, x: torch.Tensor) -> torch.Tensor:
        """Return `x` with this class and these attributes. A `Sharded` tensor is changed in place."""
        if isinstance(x, Sharded):
            x.spmd_kind, x.__class__ = self, ShardedSubclass  # type: ignore[attr-defined]
            return x
        with without_subclass_functions():
            result = x.as_subclass(self.cls)
        result.__dict__ = self.attributes
        return result

    def copied(self) -> "SubclassInfo":
        return SubclassInfo(self.cls, dict(self.attributes))


class PassesForSubclass:
    """Makes a tensor of ours pass for an instance of the user's subclass, with its attributes and methods."""

    __slots__ = ()
    spmd_kind: SubclassInfo

    @property
    def __class__(self) -> type:
        return self.spmd_kind.cls

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, cls)

    def __getattr__(self, name: str) -> Any:
        cls, attributes = object.__getattribute__(self, "spmd_kind")
        if name in attributes:
            return attributes[name]
        found = getattr(cls, name)
        return found.__get__(self) if isinstance(found, property) or subclasses.is_method_of(cls, name) else found

    def __setattr__(self, name: str, value: Any) -> None:
        cls, attributes = self.spmd_kind
        if name == "__dict__":
            super().__setattr__("spmd_kind", SubclassInfo(cls, value))
        elif name in ("spmd_kind", "spmd_value") or hasattr(type(self), name):
            super().__setattr__(name, value)
        elif isinstance(found := getattr(cls, name, None), property):
            found.__set__(self, value)
        else:
            attributes[name] = value


@named_as_tensor
class ShardedSubclass(PassesForSubclass, Sharded):  # type: ignore[misc]
    """A `Sharded` tensor that stands for one of the user's subclass."""

    @classmethod
    @untraced
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Sharded.__torch_function__(function, types, args, kwargs)
        if function in torch_function.SPECIAL_FUNCTIONS or not (made := _tensors(result)):
            return result
        function = own_method(function, args)
        with without_subclass_functions():
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda x: _on_meta_device(x, subclass_of(x)), (args, kwargs or {})
            )
            kinds = _subclasses_of_results(function, args, kwargs, made, ir.current_line)
        for x, kind in zip(made, kinds):
            if kind and isinstance(x, Sharded):
                kind.apply_to(x)
        return result


def subclass_of(x: Any) -> SubclassInfo | None:
    """Return the user's subclass that `x` has or stands for, if any."""
    if issubclass(type(x), PassesForSubclass):
        return x.spmd_kind
    return SubclassInfo(type(x), vars(x)) if is_plain_subclass(x) else None


def own_method(function: Any, args: Sequence[Any]) -> Any:
    """Return the subclass's version of a method of Tensor, if it has one. MetaTensor's `clone` copies the metadata."""
    name, kind = getattr(function, "__name__", ""), subclass_of(args[0]) if args else None
    return getattr(kind.cls, name) if kind and getattr(torch.Tensor, name, None) is function else function


def plain(x: Any) -> Any:
    """Return `x` without its subclass, but with its memory and autograd history."""
    if not is_plain_subclass(x):
        return x
    with without_subclass_functions():
        return x.as_subclass(torch.Tensor)


def checked(kind: SubclassInfo) -> SubclassInfo:
    """Return `kind` for a result of the call, unless the subclass has stored one of our meta tensors in it."""
    if any(x.is_meta for x in tensors_in(kind.attributes)):
        raise SpmdError(f"{kind.cls.__name__} keeps tensors that it computes from an op's data. {REMEDY}")
    return kind


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def _on_meta_device(x: torch.Tensor, kind: SubclassInfo | None) -> torch.Tensor:
    """Make a meta tensor like `x`. All floating dtypes become float32, since autocast does not act on meta tensors."""
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    blank = torch.empty(tuple(map(int, x.shape)), dtype=dtype, device=META)
    return kind.apply_to(blank) if kind else blank


class _ShapesOnly(TorchDispatchMode):
    """Answers ops on meta tensors from cached shapes, which is much faster, and records how each was computed."""

    def __init__(self, expected: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.expected = expected
        self.reads = 0  # of values
        self.made: dict[int, tuple[torch.Tensor, Any]] = {}  # by storage: a result, and how it was computed

    def history_of(self, x: torch.Tensor) -> Any:
        storage = tracing.storage_id(x)
        return self.made[storage][1] if storage in self.made else storage

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call, operands = op_calls.separate_tensors(op, args, kwargs | ({"device": META} if "device" in kwargs else {}))
        if op in _ALIASES or not any(x.is_meta for x in operands):  # work on the subclass's attributes
            return op(*args, **kwargs)
        history = call, [self.history_of(x) for x in operands if x.is_meta]
        result = args[0] if subclasses.written_names(op)[:1] == ("self",) else self._answer(call, operands)
        self.made |= {tracing.storage_id(x): (x, history) for x in _tensors(result)}
        return result

    def _answer(self, call: op_calls.OpCall, operands: Sequence[torch.Tensor]) -> Any:
        try:
            results = results_of(Signature(call, tuple(Geometry.of(x)._replace(device=META) for x in operands)))
        except (RuntimeError, IndexError, ValueError, TypeError):  # the real call has passed
            results = None
        if results is not None:
            return pytree.tree_unflatten(list(map(_meta_result, results.leaves)), results.structure)
        if torch.Tag.data_dependent_output in call.op.tags:
            self.reads += 1
            return 0
        made = [_on_meta_device(x, None) for x in self.expected]
        return made[0] if len(made) == 1 else tuple(made)


def _meta_result(leaf: Any) -> Any:
    return torch.empty_strided(*leaf[:2], dtype=leaf.dtype, device=META) if type(leaf) is Geometry else leaf


def _subclasses_of_results(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], made: Sequence[torch.Tensor], line: Callable[[], str]
) -> list[SubclassInfo | None]:
    """Call `function` on the meta tensors `args`, to find the subclass of each real result in `made`.

    The first time, also call it without the subclass, and raise if the subclass changes which ops run.
    """

    def run(context: Any) -> tuple[list[torch.Tensor], _ShapesOnly]:
        with context, torch.no_grad(), profiler.profiled(False), _ShapesOnly(made) as mode:
            return _tensors(function(*args, **kwargs)), mode

    def computed(results: list[torch.Tensor], mode: _ShapesOnly) -> Any:
        return list(map(mode.history_of, results)), mode.reads

    results, mode = run(subclasses.with_subclass_functions())
    key = (getattr(function, "args", function), *{type(x) for x in _tensors((args, kwargs))})
    if key not in _known_harmless:
        if computed(*run(without_subclass_functions())) != computed(results, mode):
            names = " or ".join(cls.__name__ for cls in key[1:] if cls is not torch.Tensor)
            raise SpmdError(f"At {line()}, {names} changes what an op computes, or reads its data. {REMEDY}")
        _known_harmless.add(key)
    return list(map(subclass_of, results))


def _call_method(name: str, x: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)


def _subclasses_of_outputs(
    module: fx.GraphModule, given: Sequence[SubclassInfo | None], evaluate: Callable[[Any], Any]
) -> list[SubclassInfo | None]:
    """Propagate subclasses from the inputs of a Dynamo graph to its outputs. `evaluate` gives a size in this run."""
    kinds = {node: [kind] for node, kind in zip(module.graph.find_nodes(op="placeholder"), given)}

    def at_this_size(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return evaluate(x)
        is_fixed = all(isinstance(size, int) for size in x.shape)
        return x if is_fixed else torch.empty(list(map(evaluate, x.shape)), dtype=x.dtype, device=META)

    def blanks(node: fx.Node) -> Any:
        remaining, value = iter(kinds.get(node, ())), pytree.tree_map(at_this_size, dynamo.traced_value(node))
        return pytree.tree_map_only(torch.Tensor, lambda x: _on_meta_device(x, next(remaining, None)), value)

    for node in module.graph.nodes:
        made = list(map(at_this_size, _tensors(dynamo.traced_value(node))))
        if not (node.op.startswith("call") and made and any(any(kinds.get(x, ())) for x in node.all_input_nodes)):
            continue
        sources = [x for x in pytree.tree_leaves(node.args) if isinstance(x, fx.Node)]
        bodies = (getattr(module, x.target) for x in sources if x.op == "get_attr")  # type: ignore[arg-type]
        if body := next((each for each in bodies if isinstance(each, fx.GraphModule)), None):  # such as a checkpoint's
            count = len(body.graph.find_nodes(op="placeholder"))
            operands = [None] * count + [kinds.get(x, [None])[0] for x in sources if x.op != "get_attr"]
            kinds[node] = _subclasses_of_outputs(body, operands[-count:], evaluate)
        else:
            function = functools.partial(_call_method, node.target) if node.op == "call_method" else node.target
            args, kwargs = ir.map_arguments(node, blanks)
            kinds[node] = _subclasses_of_results(function, args, kwargs, made, functools.partial(ir.source_line, node))
    outputs = pytree.tree_leaves(module.graph.output_node().args)
    return [next(iter(kinds.get(x, ())), None) if isinstance(x, fx.Node) else None for x in outputs]


def keeping_types(
    module: fx.GraphModule, examples: Sequence[Any], compile_plain: Callable[[Sequence[Any]], Callable[..., Any]]
) -> Callable[..., Any]:
    """Compile a Dynamo graph for plain tensors, and wrap it so that its outputs get eager mode's subclasses."""
    if not any(map(subclass_of, examples)):
        return compile_plain(examples)
    original = dynamo.copy_dynamo_graph(module)
    compiled = compile_plain([traced_subclasses.plain_example(x) for x in examples])
    sizes = Sizes(original)

    def run(*args: Any) -> list[Any]:
        given = list(map(plain, args))
        results, theirs = compiled(*given), {id(x): arg for x, arg in zip(given, args)}
        evaluate = functools.partial(sizes.evaluate, values=sizes.values_in(args))
        with without_subclass_functions():
            kinds = _subclasses_of_outputs(original, list(map(subclass_of, args)), evaluate)
        ranks = next((x.ranks for x in args if isinstance(x, Sharded)), None)

        def typed(x: Any, kind: SubclassInfo | None) -> Any:
            if id(x) in theirs or not isinstance(x, torch.Tensor):
                return theirs.get(id(x), x)
            if kind is None:
                return x.as_subclass(torch.Tensor) if type(x) is ShardedSubclass else x
            result = kind.apply_to(tensor.as_sharded(x, ranks)) if ranks else checked(kind).apply_to(x)
            stands_for(result, x)
            return result

        return list(map(typed, results, kinds))

    return run


def users_attributes(x: torch.Tensor) -> dict[str, Any]:
    """Return what the user has stored on a tensor, such as an image's spacing or a weight's unquantized copy."""
    return {name: value for name, value in vars(x).items() if not name.startswith(("_", "spmd_"))}
