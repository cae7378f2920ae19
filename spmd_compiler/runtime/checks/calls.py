"""When a call is checked, and what it compares.

A forward or backward starts with a check of its signature, and with checksums of its tensors. On a CPU, that check
compares them too. On a GPU, the call is launched first, and a second check at its end compares them. By then the
GPU has the whole call queued, so it stays busy while the host waits for the checksums from the call's start.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from spmd_compiler import package
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import Options
from spmd_compiler.runtime import profiling
from spmd_compiler.runtime.checks import thread_guard
from spmd_compiler.runtime.checks.checker import RankChecker
from spmd_compiler.runtime.checks.pending import (
    DATA,
    OPERAND,
    WEIGHT,
    CheckedTensor,
    Grouping,
    SeenTensors,
    Sharding,
    checked_tensor,
)
from spmd_compiler.runtime.checks.signatures import Signature
from spmd_compiler.runtime.mesh_position import MeshPosition
from spmd_compiler.torch_private import (
    call_sites,
    cuda_graphs,
    data_attribute,
    patches,
    profiler,
    subclasses,
    tensor_data,
    tracing,
)

MAX_INSTANCES = 1024


@dataclass
class CallChecker:
    """Checks the calls of one function, or the forwards or the backwards of one graph."""

    checker: RankChecker
    options: Options
    position_on: Callable[[torch.device], MeshPosition]
    calls: int = 0
    known_weights: set[int] = field(default_factory=set)
    has_fixed_inputs: bool = False  # whether Dynamo's guards hold the tensors' types and shapes as they are
    _grouping: Grouping | None = None

    @contextlib.contextmanager
    def checking(
        self, signature: Signature, tensors: Sequence[CheckedTensor], runs_python: bool = False
    ) -> Iterator[None]:
        """Check the call that runs in this context.

        With `runs_python`, it is the user's code and no graph. Ranks then draw the first rank's random numbers, and
        the call ends with a comparison of the ops that it has run.
        """
        checker = self.checker
        if not checker.open_calls:
            checker.seen = SeenTensors()
        states = subclasses.generator_states() if runs_python else []
        first_states = self._start(signature, tensors, states)
        checker.open_calls += 1
        outer = data_attribute.WriteCounter.current
        data_attribute.WriteCounter.current = outer or (data_attribute.WriteCounter() if runs_python else None)
        try:
            with subclasses.using_generator_states(first_states) if first_states else contextlib.nullcontext():
                yield
        finally:
            checker.open_calls -= 1
            data_attribute.WriteCounter.current = outer
        if runs_python or (not checker.open_calls and checker.has_pending):
            _finish(checker, "a call", self.options.timeout)

    def _start(
        self, signature: Signature, tensors: Sequence[CheckedTensor], states: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Run the checks before the call. Return the first rank's generator states if they differ from `states`."""
        checker, options = self.checker, self.options
        weights = [each for each in tensors if each.kind == WEIGHT]
        instance = _instance_of(weights)  # Dynamo uses one graph for every instance of a class
        is_new, has_new_thread = instance not in self.known_weights, self._note_caller()
        at_once = options.check == "always" or has_new_thread or (is_new and bool(weights))
        compares = at_once or options.check != "first" or (self.calls + 1).bit_count() == 1  # calls 1, 2, 4, 8...
        if has_watched := compares and not options.broadcast_weights:  # a broadcast would change the weights
            self._watch(tensors)
        own_states = b"".join(state.numpy().tobytes() for state in states)
        flags = is_new, has_new_thread, at_once, compares
        result = checker.check(signature, options.timeout, flags=flags, shared=own_states)
        is_new, has_new_thread, at_once, compares = result.flags  # what any rank asks for holds for all
        if is_new and options.broadcast_weights:
            self._broadcast([each.tensor for each in weights if not each.sharding.axes])
        if compares and not has_watched:
            self._watch(tensors)
        checker.compare_pending(options.timeout, waits=at_once)
        if has_new_thread and any(each.sharding.axes for each in tensors):  # shards could not show a mix-up
            threads = {"call": "a comparison of threads", "threads": thread_guard.busy_threads()}
            checker.exchange(threads, thread_guard.require_same_thread, options.timeout)
        checker.sequence.restart(signature)
        if len(self.known_weights) >= MAX_INSTANCES:  # offloading gives the parameters new memory in each call
            self.known_weights.clear()
        self.known_weights.add(instance)
        self.calls += 1
        if not checker.open_calls:  # these hold for its backward too, and for the loss between the two
            checker.compares, checker.compares_at_once = compares, at_once
        return [] if result.shared == own_states else _as_states(result.shared, states)

    def _watch(self, tensors: Sequence[CheckedTensor]) -> None:
        """Start the checksums. A GPU has nothing to do meanwhile, so a graph that is a whole call groups them once."""
        if not self.has_fixed_inputs or self.checker.open_calls:
            return self.checker.watch(tensors)
        shared = [each for each in tensors if not each.sharding.axes or each.sharding.has_replicas]
        if self._grouping is None:
            if not all(tensor_data.is_dense(each.tensor) for each in shared):
                return self.checker.watch(tensors)
            self._grouping = Grouping(shared)
        self.checker.watch_grouped(self._grouping, [each.tensor for each in shared])

    def _note_caller(self) -> bool:
        """Tell whether another thread made the last call. Ranks may then be in the calls of different threads."""
        if subclasses.backward_number() >= 0 or self.checker.caller is threading.current_thread():
            return False
        self.checker.caller = threading.current_thread()
        return True

    def _broadcast(self, weights: Sequence[torch.Tensor]) -> None:
        for device in dict.fromkeys(x.device for x in weights):
            position = self.position_on(device)
            with self.checker.peers.communicating(position.every_group, self.options.timeout):
                for weight in weights:
                    if weight.device == device:
                        _broadcast_weight(weight, position)


def watch_gradients(
    checker: RankChecker, outputs: Sequence[torch.Tensor], modules: Sequence[torch.nn.Module], timeout: float | None
) -> None:
    """Compare the gradients that reach these outputs of the call that has just ended, and that no graph will see."""
    forward = checker.checks
    at_once = checker.compares_at_once or (any(x.is_cuda for x in outputs) and tensor_data.has_optimizer_hooks(modules))

    @torch.compiler.disable
    def hook(number: int, place: int, gradients: Sequence[torch.Tensor | None]) -> None:
        _enter_backward(checker, forward)
        check_gradient(checker, gradients[place], f"the gradient of output {number}", timeout)
        if at_once:
            checker.compare_pending(timeout, waits=True)

    for number, output in enumerate(outputs):
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(functools.partial(hook, number, output.output_nr))


def check_gradient(checker: RankChecker, gradient: torch.Tensor | None, name: str, timeout: float | None) -> None:
    """Start a gradient's checksum, and have the running backward pass end with a check if none compares it sooner."""
    if checker.watched_backward != subclasses.backward_number():
        checker.watched_backward = subclasses.backward_number()
        subclasses.after_backward(lambda: _finish_backward(checker, timeout))
    if checker.compares and gradient is not None:
        checker.watch([checked_tensor(gradient, name, DATA, may_round=True)])


def check_operands(
    checker: RankChecker, tensors: Sequence[torch.Tensor], with_shards: bool, may_be_alone: bool, timeout: float | None
) -> None:
    """Compare the plain operands of a single op, at the end of the running call, or else now.

    Outside a call, one rank alone may run an op that has no sharded operand, or that only scales one. The
    scale is compared later, by `check_scalars`.
    """
    is_in_call = checker.open_calls or checker.watched_backward == subclasses.backward_number() >= 0
    if not is_in_call:
        if not (tensors := [x for x in tensors if with_shards and (x.numel() > 1 or not may_be_alone)]):
            return
        checker.seen = SeenTensors()  # a loader may have refilled one through NumPy, which no version counts
    if not (checker.compares and (new := [x for x in tensors if x not in checker.seen])):
        return
    line, kind = package.current_line(), OPERAND if is_in_call else DATA
    checker.watch([checked_tensor(x, f"the plain tensor of shape {tuple(x.shape)} at {line}", kind, True) for x in new])
    if not is_in_call:  # if a backward follows, its end is soon enough to wait for a GPU
        checker.compare_pending(timeout, waits=checker.compares_at_once or not torch.is_grad_enabled())


def check_scalars(checker: RankChecker, digest: int, tensors: Sequence[torch.Tensor]) -> None:
    """Have the next check compare a hash of Python numbers, and plain tensors of one element."""
    checker.sequence.add(digest)
    if tensors and checker.compares:
        checker.seen = checker.seen if checker.open_calls else SeenTensors()
        name = f"a plain tensor of one element that was used at or before {package.current_line()}"
        checker.watch([checked_tensor(x, name, DATA, may_round=True) for x in tensors])


class CheckedInput(NamedTuple):
    """Describes the tensor at one position among a graph's inputs. The other fields are a `CheckedTensor`'s."""

    position: int
    name: str
    kind: str
    may_round: bool
    sharding: Sharding = Sharding()


class CheckedGraph:
    """A compiled graph whose every forward and backward is checked."""

    def __init__(
        self,
        compiled: Callable[..., Any],
        signature: Signature,
        inputs: Sequence[CheckedInput],
        outputs: Sequence[Sharding],
        options: Options,
        position: MeshPosition,
        checker: RankChecker,
        collectives: Sequence[Sequence[profiling.Members]],
    ) -> None:
        self._sent_forward, self._sent_backward = collectives
        self.compiled, self.signature, self.inputs, self.outputs = compiled, signature, inputs, outputs
        self.options, self.position, self.checker = options, position, checker
        self._forwards = CallChecker(checker, options, lambda _: position, has_fixed_inputs=True)
        self._backwards = CallChecker(checker, options, lambda _: position)

    def __call__(self, *args: Any) -> Any:
        if tracing.any_fake(args):  # DDP's graph splitter runs graphs on fake tensors
            return self.compiled(*args)
        threads = self.checker.peers.threads
        threads.hold_for_backward()
        tensors = [
            CheckedTensor(args[at], name, kind, may_round, sharding)
            for at, name, kind, may_round, sharding in self.inputs
        ]
        with threads.holding(), self._forwards.checking(self.signature | {"call": "the model's forward"}, tensors):
            forward = self.checker.checks
            site = call_sites.current_site() if profiler.is_on() else None
            with self._running(), profiling.naming_graph(self._sent_forward, site):
                outputs = self.compiled(*args)
        if node := patches.around_backward(outputs, args, self._backward):
            node.forward_check = forward
            if site:
                call_sites.note_site(node, site)
        return outputs

    @contextlib.contextmanager
    def _backward(self, node: Any, gradients: Sequence[Any], offset: int) -> Iterator[None]:
        if torch.is_grad_enabled():  # torch would raise only at the second derivative, and not always
            raise SpmdError(
                f"The backward at {package.current_line(self.checker.caller)} has create_graph=True, which "
                'torch.compile(backend="spmd") cannot differentiate. Use spmd_compiler.compile(model).'
            )
        _enter_backward(self.checker, getattr(node, "forward_check", 0))
        tensors = [
            CheckedTensor(gradient, f"the gradient of output {number}", DATA, True, sharding)
            for number, sharding in enumerate(self.outputs)
            if isinstance(gradient := gradients[offset + number], torch.Tensor)
        ]
        signature = self.signature | {"call": "the model's backward"}
        with self.checker.peers.threads.holding(), self._backwards.checking(signature, tensors):
            tensors.clear()  # the backward frees the gradients as it goes
            gradients, gradient = (), None
            site = call_sites.site_of(node) if profiler.is_on() else None
            with self._running(), profiling.naming_graph(self._sent_backward, site):
                yield

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.checker.peers.communicating(self.position.every_group, self.options.timeout))
            if self.position.comm_config.captured:
                stack.enter_context(cuda_graphs.asking_before_captures(self._agree_on_capture))
            yield

    def _agree_on_capture(self, intent: str) -> int | None:
        """Return a number for the occasion if all ranks have this intent.

        NCCL needs all ranks to record a CUDA graph, all to replay that very recording, or all to run without one.
        """
        result = self.checker.check({"call": "a CUDA graph"}, self.options.timeout, choice=intent)
        return self.checker.checks if result.is_unanimous else None


def _enter_backward(checker: RankChecker, forward: int) -> None:
    """Note that the running backward pass has reached the call that made the check with this number."""
    checker.peers.threads.hold_for_backward()
    checker.sequence.forwards.add((subclasses.backward_number(), forward))


def _finish(checker: RankChecker, what: str, timeout: float | None) -> None:
    """Make the closing check. If NumPy could have written a tensor between its checksum and its use, compare again."""
    reused, checker.seen.reused = list(checker.seen.reused.values()), {}
    signature = {"call": f"the end of {what}", "has_run": True}
    if checker.check(signature, timeout, flags=[any(map(tensor_data.is_shared_with_numpy, reused))], waits=True).flags[
        0
    ]:
        checker.seen = SeenTensors()
        names = (f"a plain tensor of shape {tuple(x.shape)} that the call has changed" for x in reused)
        checker.watch([checked_tensor(x, name, OPERAND, True) for x, name in zip(reused, names)])
        checker.check(signature, timeout)


def _finish_backward(checker: RankChecker, timeout: float | None) -> None:
    if checker.has_pending or checker.sequence.ops:
        _finish(checker, "a backward", timeout)


def _instance_of(weights: Sequence[CheckedTensor]) -> int:
    """Identify a model by the memory of its parameters."""
    return hash(tensor_data.memory_ids(each.tensor for each in weights if not (each.may_round or each.sharding.axes)))


def _as_states(data: bytes, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Split the bytes into the CPU generator's state, and a GPU's if there is one."""
    size = like[0].numel()
    return [torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in (data[:size], data[size:]) if part]


def _broadcast_weight(weight: torch.Tensor, position: MeshPosition) -> None:
    dense = weight.data.to(position.comm_config.staging or weight.device).contiguous()
    for axis, size in enumerate(position.shape):
        if size > 1 and dense.numel():
            dist.broadcast(dense.view(-1).view(torch.uint8), group=position.groups[axis,], group_src=0)
    if dense.data_ptr() != weight.data_ptr():
        unique = tuple(slice(None) if stride else slice(1) for stride in weight.stride())
        weight.data[unique].copy_(dense[unique])
