"""Runs one call under `spmd_compiler.compile`: picks the ranks, and runs the function compiled or op by op."""

import contextlib
import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from spmd_compiler.eager.builtin_type import redirect_type
from spmd_compiler.eager.calls import Call, current_call
from spmd_compiler.eager.structures import modules_used_by, tensors_in
from spmd_compiler.eager.tensor import Sharded
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.live import LiveExecutor, describe_inputs
from spmd_compiler.frontend import graphs
from spmd_compiler.frontend.boundary import Boundary
from spmd_compiler.frontend.capture import through_dynamo
from spmd_compiler.frontend.plain_stages import compile_unsharded
from spmd_compiler.options.parse import Options
from spmd_compiler.runtime import dtensors, metrics, process_groups
from spmd_compiler.runtime.checks.calls import CallChecker, watch_gradients
from spmd_compiler.runtime.checks.pending import DATA, WEIGHT, checked_tensor, is_buffer
from spmd_compiler.runtime.world import World, is_distributed, join_world
from spmd_compiler.torch_private import dynamo, patches, subclasses
from spmd_compiler.torch_private.modules import hook_tables, tensor_tables


@dataclass
class Settings:
    """The arguments of `spmd_compiler.compile`, and the executors. A module's forward and its methods share them."""

    options: Options
    fullgraph: bool
    methods: tuple[str, ...]
    compile_after: int
    given: dict[str, Any]  # the options as the user wrote them
    executors: dict[DeviceMesh | None, LiveExecutor] = field(default_factory=dict, init=False)

    def executor_on(self, mesh: DeviceMesh | None) -> LiveExecutor:
        """Return the executor for a DeviceMesh, or for all ranks. It is made anew if the process group has changed."""
        if mesh not in self.executors or self.executors[mesh].world is not join_world():
            options = self.options
            if mesh is not None:
                options = dataclasses.replace(options, mesh=mesh, only_counts_ranks=False)
            self.executors[mesh] = LiveExecutor(options, join_world())
        return self.executors[mesh]


class Runner:
    """Stands for one compiled function or method. `module` is the one that it belongs to, if any."""

    def __init__(self, function: Callable[..., Any], settings: Settings, module: torch.nn.Module | None = None) -> None:
        self.function, self.settings = function, settings
        self.roots = [module] if module is not None else modules_used_by(function)
        self.traced = through_dynamo(function, settings.fullgraph, dynamic=settings.options.dynamic)
        self.searched: set[Any] = set()  # the classes and the code in which `type` is redirected
        self.checkers: dict[LiveExecutor, CallChecker] = {}
        self.calls: Counter[str] = Counter()  # by kind: the inputs' sizes, and the grad mode
        self.one_graph: set[str] = set()  # the kinds whose last call was one graph
        self.shapes: tuple[set[Any], ...] = set(), set()  # of the inputs, by grad mode: enough to know if they vary
        self.world: World | None = None  # that of the last call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_call():  # the outer call shards this one too
            return self.function(*args, **kwargs)
        return self._run(args, kwargs)

    @torch.compiler.disable
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call under the thread guard, which refuses calls from two threads at once."""
        world = join_world() if is_distributed() else None
        with world.threads.holding(runs_python=True) if world else contextlib.nullcontext():
            if world is not self.world:  # start as a rank does that has just joined
                self.world, self.calls, self.one_graph = world, Counter(), set()
                self.shapes = set(), set()
                self.checkers.clear()
            return self._run_on_mesh(args, kwargs)

    def _run_on_mesh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Choose the mesh from the options and the DTensors, and make the call on its ranks."""
        boundary, options = Boundary((args, kwargs), self.roots, self.function), self.settings.options
        inputs = describe_inputs([(x, _split_dims(x)) for x in boundary.tensors])
        kind = f"{inputs} {torch.is_grad_enabled()}"
        op_by_op = self._runs_op_by_op(kind)
        if len(shapes := self.shapes[torch.is_grad_enabled()]) < 2:
            integers = (repr(x) for x in (*args, *kwargs.values()) if _may_be_a_size(x))
            shapes.add((*(x.shape for x in boundary.tensors), *integers))
        if not is_distributed():
            process_groups.warn_of_lone_process(options)
            with self._tracing():
                return (self.function if op_by_op else self._on_one_device)(*args, **kwargs)
        hooks = [hook for table in hook_tables(boundary.modules) for hook in table.values()]
        callbacks = filter(callable, (*args, *kwargs.values()))
        redirect_type([self.function, *boundary.modules, *hooks, *callbacks], self.searched)
        state = dtensors.distributed_state(boundary.modules)
        boundary.split_parameters = [(slot.table, slot.name) for slot in state if slot.is_split]
        given = [x.device_mesh for x in boundary.tensors if isinstance(x, DTensor)]
        meshes = [options.mesh, *given, *(slot.tensor.device_mesh for slot in state)]
        meshes += [join_world().default_mesh] if options.mesh is None else []
        mesh = next((each for each in meshes if isinstance(each, DeviceMesh)), None)
        with (
            join_world().checker_of(mesh).sharing_failure("run the model", options.timeout),
            dtensors.unwrapped(state),
        ):
            for each in meshes:
                if isinstance(each, DeviceMesh):
                    join_world().require_current(each)
            dtensors.check_meshes(mesh, options.mesh, given)
            executor = self.settings.executor_on(mesh)
            metrics.note_mesh(executor.checker)
            executor.identity = executor.identity | {"inputs": inputs}
            with self._tracing():
                return self._call(boundary, Call(executor, has_dtensors=bool(given)), executor, kind, op_by_op)

    def _runs_op_by_op(self, kind: str) -> bool:
        """Count the call, and return whether it is among the first `compile_after` of its kind, or Dynamo is off."""
        if self.settings.compile_after and subclasses.backward_number() < 0:  # a checkpoint repeats the last call
            self.calls[kind] += 1
        return subclasses.dynamo_is_off() or 0 < self.calls[kind] <= self.settings.compile_after

    def _call(self, boundary: Boundary, call: Call, executor: LiveExecutor, kind: str, op_by_op: bool) -> Any:
        """Run the function between the consistency checks that open and close a call.

        A graph that is the whole call makes its own check. So if the last call of this kind was one graph, the opening
        check is put off until something else turns out to run.
        """
        if op_by_op and executor.options.memory_budget is not None and torch.is_grad_enabled():
            warnings.warn("memory_budget does not hold op by op. Use torch.utils.checkpoint there.", stacklevel=2)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, executor, "opening", None)
            executor.opening = lambda: stack.enter_context(self._checking(boundary, executor, op_by_op))
            if op_by_op or kind not in self.one_graph:
                executor.before_fragment()
            outputs = boundary.run(call, self.function if op_by_op else self.traced, op_by_op)
        is_one_graph = call.is_one_graph and call.graphs == 1
        (self.one_graph.add if is_one_graph else self.one_graph.discard)(kind)
        # One graph compares the gradients that it gets, but of a gathered output those are only its own shard.
        watched = [] if is_one_graph else [x for x in tensors_in(outputs) if not isinstance(x, Sharded)]
        watched += [] if call.has_dtensors else [x for x in boundary.gathered if not any(x is y for y in watched)]
        watch_gradients(executor.checker, watched, boundary.modules, executor.options.timeout)
        return outputs

    def _checking(
        self, boundary: Boundary, executor: LiveExecutor, op_by_op: bool
    ) -> contextlib.AbstractContextManager[None]:
        if executor not in self.checkers:
            self.checkers[executor] = CallChecker(executor.checker, executor.options, executor.position_on)
        tensors = [checked_tensor(x, f"input {at}", DATA, not x.is_leaf) for at, x in enumerate(boundary.tensors)]
        tensors += [
            checked_tensor(x, f"{type(module).__name__}'s {name!r}", WEIGHT, is_buffer(x))
            for module in boundary.modules
            for table in tensor_tables(module)
            for name, x in table.items()
            if x is not None and not isinstance(x, Sharded)
        ]
        autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        modes = f"{op_by_op} {torch.is_grad_enabled()} {autocast}"  # which all ranks must share
        signature = executor.identity | {"call": "the start of a call", "program": modes}
        return self.checkers[executor].checking(signature, tensors, runs_python=True)

    @functools.cached_property
    def _on_one_device(self) -> Callable[..., Any]:
        """The function under plain Inductor, for a process that has no other ranks."""

        def spmd(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            return compile_unsharded(module, examples, self.settings.options, always=True)

        return through_dynamo(self.function, self.settings.fullgraph, spmd, self.settings.options.dynamic)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Set Dynamo up for a call, and turn its errors into ours."""
        naming = dynamo.naming_graph_breaks if self.settings.fullgraph else dynamo.allowing_graph_breaks
        try:
            with naming(), patches.with_own_dynamo_settings(len(self.shapes[torch.is_grad_enabled()]) > 1):
                yield
        except RuntimeError as error:
            if not isinstance(error, SpmdError) and "mixed torch.Tensor and DTensor" in str(error):
                raise SpmdError(graphs.HIDDEN_DTENSOR) from error
            raise


def _may_be_a_size(x: object) -> bool:
    return type(x) is int or (isinstance(x, tuple | list) and all(type(each) is int for each in x))


def _split_dims(x: torch.Tensor) -> list[int]:
    return [each.dim % x.ndim for each in x.placements if isinstance(each, Shard)] if isinstance(x, DTensor) else []
