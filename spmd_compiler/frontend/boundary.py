"""Converts tensors at the start and the end of a call: the user's become `Sharded` ones, and back.

Throughout, `theirs` is a tensor of the user's, and `ours` the `Sharded` tensor that stands for it during the call.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from spmd_compiler.eager import memory, special_functions, tensor, tensor_types
from spmd_compiler.eager.calls import Call, in_call
from spmd_compiler.eager.executor import Executor
from spmd_compiler.eager.factories import SplitFactories
from spmd_compiler.eager.structures import Walk, tensors_in, variables_used_by
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.eager.tensor_types import users_attributes
from spmd_compiler.eager.values import Base
from spmd_compiler.errors import SpmdError
from spmd_compiler.frontend.exports import Entry, Exports
from spmd_compiler.frontend.input_writes import write_back
from spmd_compiler.frontend.inputs import check_shard
from spmd_compiler.frontend.later_writes import announce
from spmd_compiler.frontend.sharing import share_storage
from spmd_compiler.sharding.chunk_layouts import NO_DIM, chunk_layout
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import dynamo, modules, sequential, subclasses, symbols

special_functions.install()
memory.install()


class Boundary:
    """Finds the tensors and modules of one call, and runs the call with the tensors converted."""

    def __init__(self, arguments: Any, roots: Sequence[torch.nn.Module], function: Any = None) -> None:
        """`function` is the user's, whose variables may name the same memory as an argument."""
        self.arguments, self.function = arguments, function
        found: dict[int, torch.Tensor] = {}
        walk = Walk(lambda x: found.setdefault(id(x), x))
        walk(arguments)
        self.tensors = list(found.values())
        self.roots = [*roots, *walk.modules]
        self.modules = _modules_under(self.roots)
        data = (x for x in self.tensors if x.ndim)
        self.main = max(data, key=lambda x: (not isinstance(x, Parameter), x.numel()), default=None)
        # The dict and the name of each sharded DTensor parameter.
        self.split_parameters: list[tuple[dict[str, Any], str]] = []
        self._entered: dict[int, Entry] = {}  # by the id of the user's tensor
        self._originals: dict[int, torch.Tensor] = {}  # by the id of ours
        self.entries = self._entered.values()
        self._buffers: dict[tuple[int, str], torch.Tensor] = {}  # as they were, by the id of their dict and their name
        self.gathered: list[torch.Tensor] = []  # the results that were gathered into plain tensors

    def run(self, call: Call, function: Callable[..., Any], op_by_op: bool) -> Any:
        """Call `function` on the converted arguments, and return its results as the user's kind of tensor."""
        self.call, self.executor = call, call.executor
        memory.patch_data()
        with _tracking():
            arguments, is_common = self._enter(op_by_op), call.executor.watch_failures()
        mode = _op_by_op(call.executor) if op_by_op else sequential.unrolling(self.modules)
        try:
            with self._with_parameters_adopted(), in_call(call), mode:
                outputs = function(*arguments[0], **arguments[1])
        except BaseException as error:
            self._leave_after(error, is_common)
            raise
        finally:
            for entry in self.entries:
                entry.value.base.on_write = None  # it would keep all of this alive
        write_back(self.entries, self.executor, self.tensors)
        self._with_new_modules()
        return self._leave(outputs)

    @contextlib.contextmanager
    def _with_parameters_adopted(self) -> Iterator[None]:
        """Put `Sharded` tensors in the place of the modules' sharded DTensor parameters, for this context."""
        try:
            with _tracking():
                for table, name in self.split_parameters:
                    table[name] = self._adopted(table[name])
            yield
        finally:
            for table, name in self.split_parameters:
                table[name] = self._original(table[name])

    def _enter(self, op_by_op: bool) -> Any:
        """Convert the arguments, and the tensors that the modules hold. Return the new arguments."""
        call, executor, main = self.call, self.executor, self.main
        call.has_split = call.has_dtensors or any(isinstance(x, Sharded) for x in self.tensors)
        if main is not None and not isinstance(main, Sharded) and (executor.options.shard or not call.has_dtensors):
            self._shard_main(main)
        for x in filter(subclasses.is_plain_subclass, self.tensors):
            self._wrapped(x)
        if op_by_op and main is not None:
            self._shard_peers(self._adopted(main))
        call.may_choose_mesh = executor.options.leaves_mesh_open and not call.has_dtensors
        tables = (modules.tensor_tables(module)[1] for module in self.modules)
        self._buffers = {(id(table), name): x for table in tables for name, x in table.items()}
        self._replace_in_modules(Walk(self._adopted), self._adopted)
        return Walk(self._adopted)(self.arguments)

    def _shard_main(self, main: torch.Tensor) -> None:
        """Give the main input a pending layout, which takes effect at its first op. A graph may choose another."""
        dims = dims_to_shard(main.shape, self.executor.options.shard, self.executor.mesh)
        layout, base = chunk_layout(main.shape, dims, self.executor.mesh), self._wrapped(main).spmd_value.base
        if main.numel() and layout != base.part.layout:
            base.cut, self.call.main = layout, base
        self.call.has_split = True

    def _shard_peers(self, main: torch.Tensor) -> None:
        """Give inputs of the main input's size its layout too, when the call runs op by op.

        A second image may pass many layers before it joins the first. A graph's plan sees that, but a single op does
        not.
        """
        if not isinstance(main, Sharded) or main.ndim < 3:
            return
        layout = main.spmd_value.base.cut or main.ranks.read(main.spmd_value).layout
        main.ranks.remember(tuple(main.shape), layout)  # for a `zeros` that is made before the first op
        dims = split_dims(layout)
        for x in self.tensors:
            is_alike = x.ndim == main.ndim and all(x.shape[dim] == main.shape[dim] for dim in dims)
            is_replicated = type(self._adopted(x)) is torch.Tensor or subclasses.is_plain_subclass(x)
            if dims and is_alike and is_replicated and x.numel():
                self._wrapped(x).spmd_value.base.cut = layout

    def _wrapped(self, x: torch.Tensor) -> Sharded:
        """Return the `Sharded` tensor for any tensor of the user's. A plain one starts out replicated."""
        if not isinstance(ours := self._adopted(x), Sharded):
            ranks = self.executor.on_mesh(self.executor.mesh)
            self._register(x, ours := tensor.from_local_shard(tensor_types.plain(x), ranks, ranks.whole))
            base = ours.spmd_value.base
            base.part.agreed = x.is_leaf
            base.stand_for(base.part.tensor)
            if kind := tensor_types.subclass_of(x):
                kind.apply_to(ours)
        return ours

    def _before_write(self, theirs: torch.Tensor, base: Base) -> None:
        """Warn earlier graphs. If the user's tensor has another name, have writes go straight into its memory."""
        announce(base)
        if base.memory is not None and not (base.writes or base.is_held):
            announce(base.memory)
            if self._has_alias(theirs):
                base.ranks.expose(base)

    def _has_alias(self, x: torch.Tensor) -> bool:
        """Return whether the call can reach the memory of the plain input `x` other than through its stand-in."""
        held = [list(table.values()) for module in self.modules for table in modules.tensor_tables(module)]
        held += [
            [each for name, each in vars(module).items() if name not in modules.MODULE_INTERNALS]
            for module in self.modules
        ]
        held += [list(variables_used_by(each).values()) for each in (self.function, *(x.forward for x in self.modules))]
        others = [*(each for each in self.tensors if each is not x), *tensors_in(held, 0)]
        return any(share_storage(x, each) for each in others)

    def _adopted(self, x: torch.Tensor) -> torch.Tensor:
        """Return the `Sharded` tensor for a DTensor or a wrapped tensor, and any other tensor as it is."""
        if id(x) not in self._entered and (ours := self.executor.adopt(x)) is not x and isinstance(ours, Sharded):
            self._register(x, ours)
        return self._entered[id(x)].ours if id(x) in self._entered else x

    def _register(self, theirs: torch.Tensor, ours: Sharded) -> None:
        """Record that `ours` stands for `theirs`."""
        if torch.autograd.forward_ad.unpack_dual(theirs).tangent is not None:
            raise SpmdError("An input is a dual tensor, whose tangent would be lost. Use torch.func.jvp in the model.")
        base = ours.spmd_value.base
        # A DTensor that holds the shard has the history of `ours` already, unless it is autograd's leaf.
        if not base.is_shared or (theirs.is_leaf and theirs.requires_grad):
            ours.spmd_origin, ours.spmd_writes_at_origin = theirs, base.writes
        base.on_write = functools.partial(self._before_write, theirs, base)
        base.is_weight |= isinstance(theirs, Parameter)
        self.executor.check_scalars(base.scalars)
        versions = subclasses.version_of(theirs), subclasses.version_of(ours)
        self._entered[id(theirs)] = Entry(theirs, ours, ours.spmd_value, base.writes, *versions)
        self._originals[id(ours)] = theirs
        symbols.copy_marks(theirs, ours)
        if not tensor_types.subclass_of(theirs):  # whose attributes `ours` shares anyway
            vars(ours).update(users_attributes(theirs))

    def _original(self, x: torch.Tensor) -> torch.Tensor:
        return self._originals.get(id(x), x)

    def _leave_after(self, error: BaseException, is_common: Callable[[BaseException], bool]) -> None:
        """Keep what the call wrote before it raised. If only some ranks did, no op can run, so restore the buffers."""
        tables = [modules.tensor_tables(module)[1] for module in self._with_new_modules()]
        try:
            writes = [
                each.value.base.writes - each.writes + (each.ours.spmd_value is not each.value) for each in self.entries
            ]
            state = self._sharded_state()[0]
            if not (any(writes) or any(self._original(x) is x for x in state.values())):
                return
            if not dynamo.is_control_flow(error) and is_common(error):
                self.executor.require_same("the writes of a call that has raised", (writes, len(state)))
                write_back(self.entries, self.executor, self.tensors)
                self._leave(None)
        finally:
            self._replace_in_state(self._original, self._original)
            for table in tables:
                for name in [name for name, x in table.items() if isinstance(x, Sharded)]:
                    table[name] = self._buffers.get((id(table), name))

    def _with_new_modules(self) -> list[torch.nn.Module]:
        """Add the submodules that the call has made to `modules`, and return those."""
        known = set(map(id, self.modules))
        if not all(id(child) in known for module in self.modules for child in modules.children_of(module)):
            self.modules = _modules_under(self.roots)
        return self.modules

    def _sharded_state(self) -> tuple[dict[int, Sharded], Walk]:
        """Find the `Sharded` tensors in modules and arguments, by id. Return them with the walk that did."""
        state: dict[int, Sharded] = {}
        note = functools.partial(_note, state)
        return state, self._replace_in_state(note, note)

    def _leave(self, outputs: Any) -> Any:
        """Export the outputs, and the `Sharded` tensors that the call has left in modules and arguments."""
        returned: dict[int, Sharded] = {}
        state, state_walk = self._sharded_state()

        def walk_outputs(change: Callable[[torch.Tensor], Any], outputs: Any) -> Any:
            walk = Walk(change)
            walk.seen = dict(state_walk.seen)  # a returned container that the model also keeps counts as state
            return walk(outputs)

        outputs = walk_outputs(functools.partial(_note, returned), outputs)
        exports = Exports(self.call, self._entered.values(), self._original)
        exports.find_shared_memory([*returned.values()], [x for key, x in state.items() if key not in returned])
        outputs = walk_outputs(exports.output, outputs)
        if state:
            sharers = Counter(x.spmd_value.base for x in (state | returned).values())
            self._replace_in_state(functools.partial(exports.state, sharers), exports.buffer)
        self.gathered = exports.gathered
        for theirs, ours, *_ in self._entered.values():
            self.executor.after_export(theirs, ours)
            vars(theirs).update(users_attributes(ours))
        return outputs

    def _replace_in_state(
        self, change: Callable[[torch.Tensor], Any], change_buffer: Callable[[torch.Tensor], Any]
    ) -> Walk:
        """Replace the tensors in the arguments' containers, and in the attributes and buffers of the modules."""
        walk = Walk(change)
        for argument in (*self.arguments[0], *self.arguments[1].values()):
            if not isinstance(argument, torch.Tensor):
                walk(argument)
        for entry in self._entered.values():
            if attributes := users_attributes(entry.ours):
                vars(entry.ours).update({name: walk(value) for name, value in attributes.items()})
        self._replace_in_modules(walk, change_buffer)
        return walk

    def _replace_in_modules(self, walk: Walk, change_buffer: Callable[[torch.Tensor], Any]) -> None:
        for module in self.modules:
            walk.attributes_of(module)
            parameters, buffers = modules.tensor_tables(module)
            parameters.update({name: self._original(x) for name, x in parameters.items() if type(x) is Sharded})
            for name, buffer in buffers.items():
                if buffer is not None:
                    buffers[name] = change_buffer(buffer)


def _tracking() -> torch.set_grad_enabled:
    """Return a context in which a stand-in requires grad if the user's tensor does. The model may enable gradients."""
    return torch.set_grad_enabled(torch.is_grad_enabled() or not torch.is_inference_mode_enabled())


def _modules_under(roots: Sequence[torch.nn.Module]) -> list[torch.nn.Module]:
    return list({id(module): module for root in roots for module in root.modules()}.values())


def _note(found: dict[int, Sharded], x: torch.Tensor) -> torch.Tensor:
    return found.setdefault(id(x), x) if isinstance(x, Sharded) else x


def dims_to_shard(shape: Sequence[int], shard: Sequence[int] | None, mesh: Sequence[int]) -> list[int]:
    """Choose a dimension for each mesh axis without a graph to search: by `shard`, or the longest but channels last."""
    count = len(mesh)
    check_shard(shape, shard)
    if shard:
        return [dim % len(shape) for dim in shard]
    order = sorted(range(len(shape)), key=lambda dim: (dim == 1 and len(shape) > 3, -shape[dim], -dim))
    dims = [dim for dim in order if shape[dim] > 1][:count]
    return dims + [NO_DIM] * (count - len(dims))


@contextlib.contextmanager
def _op_by_op(executor: Executor) -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), SplitFactories(executor.on_mesh(executor.mesh)):
        yield
