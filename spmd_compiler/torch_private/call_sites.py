"""Finds the user's module and line that is running, for a profile. In a backward, that is the site of its forward."""

import collections
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.utils import orig_code_map
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from spmd_compiler import package
from spmd_compiler.torch_private.modules import ORIGINAL

Method = TypeVar("Method", bound=Callable[..., Any])

_KEY = "spmd_site"
_module_calls = {id(torch.nn.Module._call_impl.__code__)}  # ids, since a code object is slow to hash
_paths = WeakIdKeyDictionary()  # of modules, for when a checkpoint calls one again without its parents


class Site(NamedTuple):
    module: str = ""  # its path from the outermost module that is being called
    line: str = ""


def calls_module(method: Method) -> Method:
    """Mark a module's `__call__` that goes round torch's, so that the module is found on the stack."""
    _module_calls.add(id(method.__code__))
    return method


def current_site() -> Site:
    node: Any = torch._C._current_autograd_node()
    callees, line = [], ""
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        if code.co_name == "_engine_run_backward":
            break
        if id(code) in _module_calls:  # reading another frame's variables would keep its tensors alive
            callees.append(frame.f_locals.get("self"))
        elif not line and package.is_users_file(code.co_filename) and not _is_in_first_graph(code, number):
            line = f"{code.co_filename}:{number}"
    modules = [each for each in reversed(callees) if isinstance(each, torch.nn.Module)]
    forward = site_of(node) if node else Site()
    module = _path_of(modules, is_called_again=bool(node)) if modules else forward.module
    return Site(module, line or forward.line or package.current_line())


def _is_in_first_graph(code: types.CodeType, line: int) -> bool:
    """Dynamo calls a function's first graph from the line of its `def`. The line that called the function says more."""
    is_resumed = code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
    return line == code.co_firstlineno and code in orig_code_map and not is_resumed


def _path_of(modules: Sequence[torch.nn.Module], is_called_again: bool) -> str:
    """Return the path of the last of these nested calls. A module that its caller does not hold starts a new path."""
    path: tuple[str, ...] = _paths.get(modules[0], ()) if is_called_again else ()
    for caller, module in itertools.pairwise(modules):
        steps = _steps_to(module, caller)
        _paths[module] = path = () if steps is None else (*path, *steps)
    return ".".join(name for name in path if name != ORIGINAL)


def _steps_to(module: torch.nn.Module, root: torch.nn.Module) -> tuple[str, ...] | None:
    """Search breadth first, as a module mostly calls its own children."""
    pending: collections.deque[tuple[tuple[str, ...], Any]] = collections.deque([((), root)])
    seen = set()
    while pending:
        steps, each = pending.popleft()
        if vars(each) is vars(module):  # a compiled module shares that of its model
            return steps
        if id(each) not in seen:
            seen.add(id(each))
            pending += [((*steps, name), child) for name, child in each._modules.items() if child is not None]
    return None


def site_of(node: Any) -> Site:
    """Return where an autograd node was made, if the profiler was on then."""
    return node.metadata.get(_KEY, Site())


def note_site(node: Any, site: Site) -> None:
    node.metadata[_KEY] = site


def noting_sites(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, and note the current site on the autograd nodes that it makes."""
    first = torch.autograd._get_sequence_nr()
    result = function(*args)
    if made := range(first, torch.autograd._get_sequence_nr()):
        site = current_site()
        with torch._C.DisableTorchFunction():
            tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            pending: list[Any] = [x.grad_fn for x in tensors]
        while pending:
            if (node := pending.pop()) and node._sequence_nr() in made and _KEY not in node.metadata:
                note_site(node, site)
                pending += [source for source, _ in node.next_functions]
    return result
