"""Runs one training step of a case, and collects all that its script can observe."""

import collections
import contextlib
import warnings
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

from generator.case import noise
from spmd_compiler.errors import SpmdError
from spmd_compiler.passes import bucket_weights, shard_weights

SHARING = "shared memory"  # the result that says which of the others have one storage


@torch.enable_grad()
def _prepare_arguments(case, tensors, place):
    """Return the model's arguments by name. Eager mode and the ranks both get theirs here, so their strides agree."""
    arguments = {}
    for name, x in tensors.items():
        if case.dtensors and (case.looks_outside or 0 in x.stride()):
            x = x.clone()  # a DTensor that `place` makes is dense and no leaf, which the program can observe
        x = place(x)
        if x.requires_grad and not case.leaves:
            x = x.clone()  # autograd forbids writes to a leaf
        arguments[name] = x
    return arguments


def example_arguments(case, device="cpu", place=lambda x: x):
    """Make a second set of arguments for `shard_weights`, whose own call may write to them."""
    _, tensors = case.build(device)
    return list(_prepare_arguments(case, tensors, place).values())


def run_step(case, wrap=lambda module: module, device="cpu", place=lambda x: x, full_tensor=lambda x: x, within=None):
    """Run the calls and a backward. Return the outputs, arguments, state, gradients and what hooks saw, by name.

    By default this is eager mode. `wrap` compiles the module, `place` shards an argument, and `full_tensor` gathers a
    result. The step runs inside the context manager `within`. A gradient that is None has no entry.
    """
    module, tensors = case.build(device)
    # A DTensor is another tensor than the one that it was made of, which gets no history by a write.
    leaves = {name: x for name, x in tensors.items() if x.requires_grad or not case.dtensors}
    any_size = mock.patch.object(shard_weights, "MIN_ELEMENTS", 2), mock.patch.object(bucket_weights, "MAX_SHARE", 1)
    with within or contextlib.nullcontext(), any_size[0], any_size[1]:
        with torch.set_grad_enabled(case.order > 0), _autocast(case, device):  # `shard_weights` makes a call
            model = wrap(module)
        arguments = _prepare_arguments(case, tensors, place)
        with torch.set_grad_enabled(case.order > 0):
            outputs, errors = _call(case, module, model, arguments, device, full_tensor)
            made = outputs | dict(sorted(module.kept.items()))
            results = {name: full_tensor(x) for name, x in (made | arguments | _state(case, module)).items()}
        storages = [x.untyped_storage() for x in results.values()]
        results[SHARING] = torch.tensor([[one is other and one.size() > 0 for one in storages] for other in storages])
        ends = [results[name] for name in outputs if name not in case.unused and results[name].requires_grad]
        later = {}
        if ends and case.order:
            inner = {name: x for name, x in made.items() if name in case.wrt or name not in outputs}
            later |= _gradients(case, ends, leaves | dict(module.named_parameters()), inner)
        if "retain_grad" in case.source:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about those that retain none
                later |= {f"{name}.retained": x.grad for name, x in made.items()}
        results |= errors | {name: full_tensor(x) for name, x in (later | _seen(module)).items() if x is not None}
        return {name: x.detach().resolve_conj().resolve_neg().cpu() for name, x in results.items()}


def _autocast(case, device):
    return torch.autocast(torch.device(device).type, getattr(torch, case.autocast or "bfloat16"), bool(case.autocast))


def _call(case, module, model, arguments, device, full_tensor):
    """Make the calls. Return the last one's outputs, and the arguments and state as each error has left them."""
    inputs, errors = arguments.values(), {}
    torch.manual_seed(0)
    with _autocast(case, device):
        for call in range(case.calls):
            torch.clear_autocast_cache()  # as each step of a script does; eager mode would miss a write to a leaf
            module.prepare(call, *inputs)
            try:
                outputs = module.go_on(*inputs, *model(*inputs)) if module.go_on else model(*inputs)
            except Exception as error:
                # `fails` is the type that eager mode raises. Our own errors are `RuntimeError`s too.
                if not isinstance(error, module.fails or ()) or isinstance(
                    getattr(error, "inner_exception", error), SpmdError
                ):
                    raise
                torch.manual_seed(call)  # how far the call has moved the random stream is left open
                for name, x in (arguments | _state(case, module)).items():
                    errors[f"{name} after call {call} raised"] = full_tensor(x.detach()).clone()
    return dict(zip(case.outputs, outputs, strict=True)), errors


def _state(case, module):
    """Return the `state_dict`, and raise if it holds a type that the script has not asked for."""
    state, parameters = (
        dict(sorted(module.state_dict(keep_vars=True).items())),
        dict(module.named_parameters(remove_duplicate=False)),
    )
    for name, x in state.items() if case.looks_outside else ():
        is_sharded = isinstance(x, DTensor) and (case.dtensors or case.sharded_weights)
        assert is_sharded or type(x) in (torch.Tensor, torch.nn.Parameter), f"{name} is a {type(x).__name__}"
        assert isinstance(x, torch.nn.Parameter) == (name in parameters), f"{name} has become, or is no, Parameter"
    return state


def _seen(module):
    """Name what the hooks have recorded, each by its own count. Torch leaves open which branch's hook runs first."""
    counts, named = collections.Counter(), {}
    for name, x in module.seen:
        named[f"{name} in turn {counts[name]}"] = x
        counts[name] += 1
    return named


def _gradients(case, ends, leaves, inner):
    """Return the gradients of `leaves` and of the `inner` tensors for random output gradients, by name.

    For order 2, return those of the gradients' squared norm.
    """
    targets = {name: x for name, x in (leaves | inner).items() if x.requires_grad}
    tensors = list(targets.values())
    torch.manual_seed(1)
    tangents = [noise(*end.shape, dtype=end.dtype).to(end.device) for end in ends]
    if case.order > 1:
        gradients = torch.autograd.grad(ends, tensors, tangents, create_graph=True, allow_unused=True)
        total = sum(x.abs().square().sum() for x in gradients if x is not None and x.requires_grad)
        if torch.is_tensor(total):
            gradients = _differentiate(case.by, [total], None, tensors)
    else:
        gradients = _differentiate(case.by, ends, tangents, tensors)
    return {f"{name}.grad": x for name, x in zip(targets, gradients)}


def _differentiate(by, ends, tangents, tensors):
    if by == "grad":
        return torch.autograd.grad(ends, tensors, tangents, allow_unused=True)
    for x in tensors if by == "backward" else ():
        x.retain_grad()
    torch.autograd.backward(ends, tangents, inputs=tensors if by == "inputs" else None)
    return [x.grad for x in tensors]
