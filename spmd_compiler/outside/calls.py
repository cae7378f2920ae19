"""Torch functions on our DTensors: each runs on the `Sharded` tensors that they wrap, and returns DTensors."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd_compiler import ir
from spmd_compiler.eager import memory, tensor, tensor_types, torch_function
from spmd_compiler.eager.calls import current_call
from spmd_compiler.eager.executor import Executor, MeshExecutor
from spmd_compiler.eager.tensor import Sharded, untraced
from spmd_compiler.eager.values import Base, Value
from spmd_compiler.errors import SpmdError
from spmd_compiler.outside import dtensor
from spmd_compiler.outside.dtensor import ShardedDTensor, is_split
from spmd_compiler.outside.scalars import scalars_in
from spmd_compiler.sharding.placements import split_dims
from spmd_compiler.torch_private import pytree, subclasses
from spmd_compiler.torch_private.dtensor import local_of, root_of
from spmd_compiler.torch_private.subclasses import without_subclass_functions

# Functions that may be random. Only their names can tell without the cost of a dispatch mode at each call.
RANDOM_NAMES = re.compile(
    "rand|normal(?!ize)|uniform|bernoulli|dropout|nomial|poisson|exponential|cauchy|geometric|gumbel|rrelu|attention"
    "|standard_gamma|dirichlet|fractional"
)
# Handlers by torch function. Each takes the function and its arguments, and may return NotImplemented to use `run`.
SPECIAL_FUNCTIONS: dict[Any, Callable[..., Any]] = {}


@untraced
def call_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if special := SPECIAL_FUNCTIONS.get(function):
        with without_subclass_functions():
            if (result := special(function, *args, **kwargs)) is not NotImplemented:
                return result
    return run(function, args, kwargs)


def run(function: Any, args: Sequence[Any], kwargs: dict[str, Any], executor: Executor | None = None) -> Any:
    """Run a torch function by our rules. `executor` is required if no argument is a `ShardedDTensor`."""
    with without_subclass_functions():
        call = _Call(function, args, kwargs, executor)
        if call.is_local() and (result := call.run_locally()) is not NotImplemented:
            return result
    return call.run_planned()


class _Call:
    """One call of a torch function. `theirs` maps ids to the user's tensors, and `ours` to the DTensors' `Sharded`."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], executor: Executor | None) -> None:
        self.function, (self.leaves, self.structure) = function, pytree.tree_flatten((args, kwargs))
        self.written = torch_function.written_by(function, args, kwargs)
        if torch.is_grad_enabled() and any(map(_is_trained, self.written)):
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        self.theirs: dict[int, Any] = {id(x): x for x in self.leaves if isinstance(x, torch.Tensor)}
        first: Any = next(x for x in self.theirs.values() if isinstance(x, DTensor if executor else ShardedDTensor))
        self.first, outer = first, current_call()
        names_device = "device" in kwargs or function in (torch.Tensor.to, torch.Tensor.cuda)  # each rank has its own
        self.scalars = scalars_in(self.theirs.values() if names_device else self.leaves)
        self.has_subclass = function is not tensor.whole and any(map(tensor_types.subclass_of, self.theirs.values()))
        self.is_inside = outer is not None or any(isinstance(x, Sharded) for x in self.theirs.values())
        self.executor = outer.executor if outer else (executor or dtensor.ranks_of(first).executor).outside

    @functools.cached_property
    def ours(self) -> dict[int, Any]:
        with without_subclass_functions():
            return {key: self.executor.adopt(x) for key, x in self.theirs.items() if isinstance(x, DTensor)}

    @functools.cached_property
    def ranks(self) -> MeshExecutor:
        return self.executor.on_mesh(tuple(self.first.device_mesh.shape))

    def is_local(self) -> bool:
        """Return whether all operands are replicated, so each rank can call the function on its local tensors."""
        operands, name = self.theirs.values(), getattr(self.function, "__name__", "")
        if self.is_inside or self.written or (torch.is_grad_enabled() and any(map(dtensor.is_tracked, operands))):
            return False
        is_special = self.function in torch_function.SPECIAL_FUNCTIONS or self.function is tensor.whole
        if is_special or name == "__get__" or RANDOM_NAMES.search(name):
            return False
        ours = (x for x in operands if isinstance(x, ShardedDTensor))
        return not any(map(is_split, operands)) and all(type(x._link.value) is Base for x in ours)

    def run_locally(self) -> Any:
        """Call the function with no plan. Return NotImplemented for a view, which must keep track of its base.

        A planned op would need a new plan for each new Python number among its arguments.
        """
        held = self.theirs | {key: _typed_local(x) for key, x in self.theirs.items() if isinstance(x, DTensor)}
        args, kwargs = self._arguments(held)
        if self.has_subclass:
            with subclasses.with_subclass_functions():
                result = tensor_types.own_method(self.function, args)(*args, **kwargs)
        else:
            result = self.function(*args, **kwargs)
        if result is held.get(id(self.leaves[0]), held):  # as from `contiguous`
            return self.leaves[0]
        made = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        if any(subclasses.share_memory(x, each) for x in made for each in held.values()):
            return NotImplemented

        def leave(x: torch.Tensor) -> torch.Tensor:
            if x.layout != torch.strided or x.requires_grad:
                return x
            made = dtensor.from_replicated(tensor_types.plain(x), self.ranks, self.first.device_mesh, self.scalars)
            return dtensor.with_subclass(made, tensor_types.subclass_of(x))

        return pytree.tree_map_only(torch.Tensor, leave, result)

    def run_planned(self) -> Any:
        before = {key: (x.spmd_value, x.spmd_value.base.writes) for key, x in self.ours.items()}
        self.sends = self.ranks.sends
        needs_all = self.is_inside or any(isinstance(x, torch.nn.Parameter) for x in self.written)
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in self.ours.values())
        self.bases = {x.spmd_value.base for x in self.ours.values()}
        with self.executor.on_any_ranks(not needs_all, self.scalars and self.scalars._replace(is_tracked=is_tracked)):
            cls = tensor_types.ShardedSubclass if self.has_subclass else Sharded
            result = cls.__torch_function__(self.function, (), *self._arguments(self.ours))
            if needs_all or self.ranks.sends != self.sends:
                self.scalars = None  # they have been compared
            for key, x in self.ours.items():
                if x.spmd_value.base.writes != before[key][1]:
                    x.spmd_value.base.scalars = self.scalars
                _write_back(self.theirs[key], x, *before[key])
            result = pytree.tree_map_only(torch.Tensor, self._leave, result)
        for key, x in self.ours.items():
            dtensor.join_history(self.theirs[key], x)
        return result

    def _arguments(self, swaps: dict[int, Any]) -> Any:
        return pytree.tree_unflatten([swaps.get(id(x), x) for x in self.leaves], self.structure)

    def _leave(self, x: torch.Tensor) -> torch.Tensor:
        if (key := next((key for key, each in self.ours.items() if each is x), None)) is not None:
            return self.theirs[key]
        if self.is_inside or not isinstance(x, Sharded):
            return x
        layout, base, source = (
            x.ranks.read(x.spmd_value).layout,
            x.spmd_value.base,
            self.ours[id(self.first)].spmd_value.base,
        )
        if base not in self.bases:
            base.scalars = self.scalars
        base.is_weight |= source.is_weight and self.function.__name__.startswith("new_")
        # An op that sent nothing gives equal bits on all ranks, so it needs no broadcast and one rank may run it alone.
        has_sent = self.ranks.sends != self.sends
        result = dtensor.to_dtensor(x, self.first.device_mesh, agree=has_sent and not split_dims(layout))
        with without_subclass_functions():
            if base is source and isinstance(self.first, ShardedDTensor) and root_of(x) is not x:
                result._link.root = self.first if self.first._link.root is None else self.first._link.root
        return result


def _typed_local(x: DTensor) -> torch.Tensor:
    return kind.apply_to(local_of(x)) if (kind := tensor_types.subclass_of(x)) else local_of(x)


def _is_trained(x: torch.Tensor) -> bool:
    return isinstance(x, DTensor) and x.is_leaf and x.requires_grad


def _write_back(theirs: DTensor, ours: Sharded, value: Value, writes: int) -> None:
    if isinstance(theirs, ShardedDTensor):
        dtensor.after_use(theirs, ours, writes)
    elif ours.spmd_value is not value:
        raise SpmdError(f"{ir.current_line()} changes the shape of a DTensor in place. Assign a new tensor instead.")
    elif value.base.writes != writes:
        theirs.copy_(ours.ranks.executor.export_like(ours, theirs))


def install() -> None:
    ShardedDTensor.call_function = staticmethod(call_function)
    memory.TABLES.append(SPECIAL_FUNCTIONS)
