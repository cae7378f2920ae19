"""`compile`: DTensors in and DTensors out, so that no rank ever holds a whole input or output."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from spmd_compiler import torch_private
from spmd_compiler.backend import entry
from spmd_compiler.errors import SpmdError
from spmd_compiler.local import edge_markers
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.options.parse import Options, parse_options
from spmd_compiler.planner import capture
from spmd_compiler.planner.capture import with_own_code
from spmd_compiler.runtime import dtensors
from spmd_compiler.torch_private import pytree


def compile(model: Callable[..., Any], **options: Any) -> Any:
    """Compile a module or function whose inputs may be DTensors. It takes the backend's options as keywords.

    If any input is a DTensor, so are the outputs. A module comes back as a module with the same parameters and
    the same `state_dict`.
    """
    if not callable(model):
        raise SpmdError(f"spmd_compiler.compile takes a module or a function, not {type(model).__name__}.")
    parsed = parse_options(options)
    if isinstance(model, torch.nn.Module):
        return CompiledModule(model, parsed)
    runner = _Runner(model, parsed)
    return functools.wraps(model)(lambda *args, **kwargs: runner(*args, **kwargs))


class CompiledModule(torch.nn.Module):
    """Shares the model's parameters, buffers and children, under their own names."""

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        super().__init__()
        root = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        shared = torch_private.module_contents(model)
        vars(self).update(
            shared, _model=model, _root=root, _options=options, _runner=_Runner(root.forward, options, root)
        )
        vars(self)["_methods"] = {}
        del vars(self)["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The outermost hooks run eagerly: those of FSDP and `distribute_module` cannot be traced.
        attributes = vars(self._root)
        own = {name: attributes[name] for name in ["forward"] if name in attributes}

        def restore() -> None:
            attributes.pop("forward", None)
            attributes.update(own)

        def run_compiled(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._runner(*args, **kwargs)

        attributes["forward"] = run_compiled
        try:
            return self._model(*args, **kwargs)
        finally:
            restore()

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self):
            return super().__getattr__(name)
        value = getattr(self._model, name)
        return self._compiling_for_dtensors(value) if inspect.ismethod(value) else value

    def _compiling_for_dtensors(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Left eager, a method such as `encode` would convolve by DTensor's own rules, which can be wrong."""

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not any(isinstance(leaf, DTensor) for leaf in pytree.tree_leaves((args, kwargs))):
                return method(*args, **kwargs)
            if method not in self._methods:
                self._methods[method] = _Runner(method, self._options, self._root)
            return self._methods[method](*args, **kwargs)

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = "_model" not in vars(self) or name in vars(self) or name == "__class__"
        super().__setattr__(name, value) if is_ours else setattr(self._model, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        return CompiledModule(copy.deepcopy(self._model, memo), self._options)

    def train(self, mode: bool = True) -> CompiledModule:
        self._model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)


class _Runner:
    """Unwraps DTensors before Dynamo sees them, since it would run DTensor's own rules."""

    def __init__(self, function: Callable[..., Any], options: Options, module: torch.nn.Module | None = None) -> None:
        self.function, self.options = function, options
        self.modules = [module] if module is not None else capture.modules_used_by(function)
        self.compiled: dict[tuple[DeviceMesh | None, bool], Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        given = {id(leaf): leaf for leaf in leaves if isinstance(leaf, DTensor)}
        modules = [*self.modules, *(leaf for leaf in leaves if isinstance(leaf, torch.nn.Module))]
        state = dtensors.distributed_state(modules)
        meshes = [tensor.device_mesh for tensor in (*given.values(), *(slot.tensor for slot in state))]
        mesh = self.options.mesh if isinstance(self.options.mesh, DeviceMesh) else next(iter(meshes), None)
        with (
            entry.sharing_compile_failure(mesh, self.options.timeout),
            dtensors.unwrapped(state),
            dtensors.explaining_errors(),
            torch_private.without_recompile_limits(),
        ):
            dtensors.check_meshes(mesh, self.options.mesh, [tensor.device_mesh for tensor in given.values()])
            parts = [dtensors.take_apart(tensor) for tensor in given.values()]
            markers = tuple((tuple(x.shape), dim_order(x), dims) for x, (_, dims) in zip(given.values(), parts))
            slots = tuple(list(given).index(id(leaf)) if isinstance(leaf, DTensor) else None for leaf in leaves)
            plain = [None if isinstance(leaf, DTensor) else leaf for leaf in leaves]
            outputs = self._compiled(mesh, bool(given))([local for local, _ in parts], markers, slots, plain, structure)
        if not given:
            return outputs
        assert mesh is not None
        return pytree.tree_map_only(torch.Tensor, functools.partial(_as_dtensor, mesh), outputs)

    def _compiled(self, mesh: DeviceMesh | None, sharded_edges: bool) -> Callable[..., Any]:
        if (mesh, sharded_edges) not in self.compiled:
            function, options = self.function, self.options
            if mesh is not None:
                options = dataclasses.replace(options, mesh=mesh, only_counts_ranks=False)

            def call(parts: list[torch.Tensor], markers: Any, slots: Any, plain: list[Any], structure: Any) -> Any:
                whole = [edge_markers.to_global(part, *marker) for part, marker in zip(parts, markers)]
                leaves = [leaf if slot is None else whole[slot] for slot, leaf in zip(slots, plain)]
                args, kwargs = pytree.tree_unflatten(leaves, structure)
                return function(*args, **kwargs)

            def spmd(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
                torch_private.allow_specializing(examples)
                return entry.compile_graph(module, examples, options, sharded_edges=sharded_edges)

            self.compiled[mesh, sharded_edges] = torch.compile(
                with_own_code(call), backend=spmd, fullgraph=True, dynamic=False
            )
        return self.compiled[mesh, sharded_edges]


def _as_dtensor(mesh: DeviceMesh, tensor: torch.Tensor) -> DTensor:
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
