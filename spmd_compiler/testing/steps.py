"""Runs one training step without changing the model or its inputs, and names every result."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from spmd_compiler.plans import stand_ins
from spmd_compiler.plans.stand_ins import Holdings
from spmd_compiler.testing.distances import are_equal
from spmd_compiler.testing.input_copies import copy_inputs, widened
from spmd_compiler.testing.results import Results, named, plain
from spmd_compiler.torch_private.modules import MODULE_INTERNALS

Wrap = Callable[[Any], Callable[..., Any]]


@dataclass(frozen=True)
class Outcome:
    """The outputs, gradients and changed state of one step."""

    results: Results
    is_empty: bool  # the model returned no number and changed no tensor
    rng_state: torch.Tensor  # after the forward


@dataclass
class Step:
    """The forwards and one backward of a model, which can be run any number of times from the same state."""

    model: Callable[..., Any]
    inputs: Sequence[Any]
    calls: int = 1
    writes_to_leaves: bool = False  # found out by the first run

    def run(
        self,
        wrap: Wrap = lambda function: function,
        wide: bool = False,
        mode: AbstractContextManager[Any] | None = None,
    ) -> Outcome:
        """Run the step with `wrap(model)`. `wide` makes all tensors float64. `mode` is entered for both passes."""
        run = functools.partial(self._run, wrap, wide, mode or contextlib.nullcontext())
        try:
            return run()
        except RuntimeError as error:
            if self.writes_to_leaves or "leaf Variable that requires grad" not in str(error):
                raise
        self.writes_to_leaves = True
        return run()

    def _run(self, wrap: Wrap, wide: bool, mode: AbstractContextManager[Any]) -> Outcome:
        model = self.model
        if isinstance(getattr(model, "__self__", model), torch.nn.Module):
            model = copy.deepcopy(model)
        inputs, input_leaves = copy_inputs(self.inputs, wide, self.writes_to_leaves)
        holdings = Holdings(model, inputs)
        with _undone(holdings, wide):
            given, state = named("input", inputs, only_tensors=True), _state_of(holdings)
            before = {name: plain(name, x) for name, x in (given | state).items() if not x.is_meta}
            leaves = {name: input_leaves[id(x)] for name, x in given.items() if id(x) in input_leaves}
            leaves |= {name: x for name, x in state.items() if x.requires_grad and x.is_leaf}
            outputs: Results = {}
            call = wrap(model)
            with mode:
                for number in range(1, self.calls + 1):
                    outputs |= named("output" if self.calls == 1 else f"output of call {number}", call(*inputs))
            rng_state = torch.get_rng_state()
            given = named("input", inputs, only_tensors=True)
            after = {name: plain(name, x) for name, x in (given | _state_of(holdings)).items() if not x.is_meta}
            changed = {name for name, x in after.items() if name not in before or not are_equal(x, before[name])}
            buffers = {name for module, path in holdings.paths.items() for name, _ in module.named_buffers(path, False)}
            listed = changed | given.keys() | buffers
            results = {name: plain(name, x) for name, x in outputs.items()}
            results |= {name: x for name, x in after.items() if name in listed}
            # A caller may go on with an input that the model has written to.
            ends = outputs | {name: x for name, x in given.items() if self.writes_to_leaves and name in changed}
            results |= _gradients([ends[name] for name in sorted(ends)], leaves, mode)
        return Outcome(results, not outputs and not changed, rng_state)


def _gradients(outputs: list[torch.Tensor], leaves: Results, mode: AbstractContextManager[Any]) -> Results:
    """Backpropagate fixed random gradients from the outputs, and return those of the leaves."""
    ends = [output for output in outputs if output.requires_grad]
    if not (ends and leaves):
        return {}
    generator = torch.Generator().manual_seed(0)
    tangents = [
        torch.randn(end.shape, dtype=torch.complex128 if end.is_complex() else torch.float64, generator=generator)
        for end in ends
    ]
    with mode:  # which rounds them its own way
        tangents = [tangent.to(end) for tangent, end in zip(tangents, ends)]
        gradients = torch.autograd.grad(ends, list(leaves.values()), tangents, materialize_grads=True)
    return {f"{name}.grad": plain(name, gradient) for name, gradient in zip(leaves, gradients)}


def _state_of(holdings: Holdings) -> Results:
    """Name the tensors that the model holds just now. A parameter or buffer appears under its first name only."""
    found = {name: x for name, x in holdings.roots.items() if isinstance(x, torch.Tensor)}
    for name, root in holdings.roots.items():
        if isinstance(root, torch.nn.Module):
            found |= dict(root.named_parameters(name)) | dict(root.named_buffers(name))
    known = set(map(id, found.values()))
    for module, path in holdings.paths.items():
        for name, value in vars(module).items():
            if name not in MODULE_INTERNALS and isinstance(value, torch.Tensor | list | tuple | dict):
                held = named(f"{path}.{name}".lstrip("."), value, only_tensors=True)
                found |= {key: x for key, x in held.items() if id(x) not in known}
    return found


@contextlib.contextmanager
def _undone(holdings: Holdings, wide: bool) -> Iterator[None]:
    """Restore on exit what the model can reach, since closures cannot be copied. `wide` converts it to float64."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng())
        undo.enter_context(stand_ins.restoring([*holdings.roots.values(), *holdings.modules]))
        undo.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()
        for x in _state_of(holdings).values():
            if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_meta:
                undo.callback(_restore, x.data, x.detach().clone())
                if wide and x.is_leaf:
                    undo.callback(setattr, x, "data", x.data)
                    x.data = widened(x.data)
        yield


def _restore(x: torch.Tensor, old: torch.Tensor) -> None:
    if not are_equal(x, old):
        x.copy_(old)
