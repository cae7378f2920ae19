"""Interprets every rank's graph in one process. Each rank is a generator that yields at its collectives."""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Generator, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.errors import SpmdError
from spmd_compiler.executors.network import KINDS, CollectiveCall, Coordinate, Network
from spmd_compiler.local import fused_attention
from spmd_compiler.local.memory_order import dim_order, in_order
from spmd_compiler.planner.rank_pipeline import rank_program
from spmd_compiler.rules.registry import is_random
from spmd_compiler.sharding.placements import Layout, Shard, split_dims
from spmd_compiler.torch_private import autograd, dtensor, subclasses, tracing
from spmd_compiler.torch_private.distributed import FUNCTIONAL

UNINITIALIZED = ("aten.empty", "aten.new_empty")  # the ranks' copies of these would differ
ROUNDING = 8  # units in the last place of a tensor's largest element
CHANGED_INPUT = (
    "A graph's backward reads an input that has been modified by an inplace operation since. Real ranks would raise "
    "too. Change a clone of the input instead."
)


class Simulator:
    """Runs one program on all ranks. It takes and returns global tensors, and cuts up those that arrive sharded."""

    def __init__(self, program: ir.Program) -> None:
        input_layouts = {node: ir.IOLayout(edge.layout) for node, edge in program.input_layouts.items()}
        output_layouts = {position: ir.IOLayout(edge.layout) for position, edge in program.output_layouts.items()}
        self.program = program = dataclasses.replace(
            program, input_layouts=input_layouts, output_layouts=output_layouts
        )
        self.graphs = {at: rank_program(program, at) for at in product(*map(range, program.mesh))}
        self.values: dict[Coordinate, dict[fx.Node, Any]] = {}  # of the forward that the next backward belongs to
        self.versions: list[tuple[torch.Tensor, int]] = []  # the same, of the inputs that the backward reads
        self.kept = {at for module in self.graphs.values() for at in _inputs_of_backward(module.graph)}

    def forward(self, *primals: Any) -> list[Any]:
        """Run the forward. The first rank works on `primals` themselves, and the others on copies."""
        self.values = {at: {} for at in self.graphs}
        inputs = {at: [_copy(primal) for primal in primals] if any(at) else primals for at in self.graphs}
        outputs = self._run(inputs, backward=False)
        _assert_ranks_agree("input or buffer", inputs)
        self.versions = [(primals[at], subclasses.version_of(primals[at])) for at in self.kept]
        # Autograd would refuse writes to a view. Inductor's results are none.
        return [x.detach() if torch.is_tensor(x) and dtensor.root_of(x) is not x else x for x in outputs]

    def backward(self, *tangents: Any) -> list[Any]:
        if any(subclasses.version_of(x) != version for x, version in self.versions):
            raise SpmdError(CHANGED_INPUT)
        return self._run(dict.fromkeys(self.graphs, tangents), backward=True)

    def _run(self, inputs: dict[Coordinate, Any], backward: bool) -> list[Any]:
        program = self.program
        sources = [node for node in program.graph.find_nodes(op="placeholder") if ir.is_backward(node) == backward]
        ranks = {
            at: self._interpret(
                at, [_cut(x, program.input_layout(node), at) for node, x in zip(sources, given)], backward
            )
            for at, given in inputs.items()
        }
        outputs, first = Network(program.mesh).run(ranks), program.forward_outputs * backward
        for position, edge in program.output_layouts.items():
            if 0 <= (number := position - first) < len(next(iter(outputs.values()))):
                parts = {at: results[number] for at, results in outputs.items()}
                joined = _joined(parts, edge.layout, ir.value_of(program.outputs[position]))
                for results in outputs.values():
                    results[number] = joined
        _assert_ranks_agree("gradient" if backward else "output", outputs, exactly=backward)
        return next(iter(outputs.values()))

    def _interpret(
        self, at: Coordinate, inputs: Sequence[Any], backward: bool
    ) -> Generator[CollectiveCall, Any, list[Any]]:
        """Run one rank's forward or backward, yielding each collective and receiving its result."""
        module, values = self.graphs[at], self.values[at]
        nodes = [node for node in module.graph.nodes if node.op != "output" and ir.is_backward(node) == backward]
        values.update(zip((node for node in nodes if node.op == "placeholder"), inputs, strict=True))
        nodes = _recomputed(module.graph) + nodes if backward else nodes

        def value_of(node: fx.Node) -> Any:
            return operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else values[node]

        for node in nodes:
            if node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
                if node.target in KINDS:
                    axes, *grid = (tuple(map(int, part.split(","))) for part in args[-1].split(" of "))
                    values[node] = yield CollectiveCall(KINDS[node.target], axes, args[0], args[1:-1], *grid)
                elif node.target is FUNCTIONAL.wait_tensor.default:
                    values[node] = args[0]
                else:
                    with torch.no_grad(), tracing.without_autocast(), _own_generator(node.target, at):
                        values[node] = _call(node.target, args, kwargs)
        outputs, count = ir.outputs_of(module.graph), self.program.forward_outputs
        return list(fx.map_arg(outputs[count:] if backward else outputs[:count], value_of))


def _recomputed(graph: fx.Graph) -> list[fx.Node]:
    """List the nodes that a real rank computes again in the backward, from inputs that may have changed."""
    forward = (node for node in graph.nodes if not ir.is_backward(node) and not is_random(node.target))
    return [node for node in forward if autograd.checkpoint_of(node) is not None]


def _inputs_of_backward(graph: fx.Graph) -> list[int]:
    repeated = set(_recomputed(graph))
    return [
        at
        for at, node in enumerate(graph.find_nodes(op="placeholder"))
        if not ir.is_backward(node) and any(_is_read_later(user, repeated) for user in node.users)
    ]


def _is_read_later(node: fx.Node, repeated: set[fx.Node]) -> bool:
    return ir.is_backward(node) or (node in repeated and any(_is_read_later(user, repeated) for user in node.users))


@contextlib.contextmanager
def _own_generator(op: object, at: Coordinate) -> Iterator[None]:
    """Let the first rank draw from the caller's generator, and the others as if they were seeded differently."""
    is_other = is_random(op) and any(at)
    with torch.random.fork_rng(enabled=is_other):
        if is_other:
            torch.manual_seed(hash(at))
        yield


def _call(target: Any, args: Any, kwargs: Any) -> Any:
    # Inductor also reads `view` as `reshape`, since a kernel's true strides may differ from the traced ones.
    is_view = target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
    if target in fused_attention.KERNELS["cpu"]:  # it assumes a last stride of 1, which Inductor also sees to
        args = [x.contiguous() if torch.is_tensor(x) and x.ndim == 4 and x.stride(3) != 1 else x for x in args]
    result = torch.reshape(*args) if is_view else target(*args, **kwargs)
    return result.zero_() if str(target).startswith(UNINITIALIZED) else result


def _held_rows(shape: Sequence[int], layout: Layout, at: Coordinate) -> dict[int, torch.Tensor]:
    """Return the global indices that the rank at `at` holds, for each sharded dimension."""
    held: dict[int, torch.Tensor] = {}
    for shard, rank in zip(layout, at):
        if isinstance(shard, Shard):
            rows, span = held.get(shard.dim, torch.arange(shape[shard.dim])), shard.span(rank)
            places = rows % max(shard.period, 1)
            held[shard.dim] = rows[(span.start <= places) & (places < span.stop)]
    return held


def _cut(full: Any, layout: Layout, at: Coordinate) -> Any:
    """Return the shard of a global tensor that the rank at `at` holds."""
    if not split_dims(layout):
        return full
    part = full
    for dim, rows in _held_rows(full.shape, layout, at).items():
        part = part.index_select(dim, rows.to(full.device))
    return in_order(part, dim_order(full))


def _joined(parts: dict[Coordinate, torch.Tensor], layout: Layout, like: torch.Tensor) -> torch.Tensor:
    """Assemble the global tensor from all ranks' shards, and assert that replicas agree."""
    shape, first = ir.type_of(like).shape, next(iter(parts.values()))
    places = torch.arange(math.prod(shape), device=first.device).view(shape)
    held = torch.cat([_cut(places, layout, at).flatten() for at in parts])
    sources = torch.empty_like(places).view(-1).index_put_((held,), torch.arange(len(held), device=first.device))
    # By reading, since not every type can be written by index.
    full = in_order(torch.cat([part.flatten() for part in parts.values()])[sources].view(shape), dim_order(like))
    for at, part in parts.items():
        _assert_ranks_agree("copy of a result", {(): [_cut(full, layout, at)], at: [part]})
    return full


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if subclasses.is_lazy(value):
        return value.clone()
    return value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())


def _agree(one: torch.Tensor, other: torch.Tensor, exactly: bool) -> bool:
    """Compare two replicas. Unless `exactly`, allow for a kernel that rounds differently for other strides."""
    same = (one == other) | ((one != one) & (other != other))
    if same.all() or exactly or not (one.is_floating_point() or one.is_complex()):
        return bool(same.all())
    eps, one, other = torch.finfo(one.dtype).eps, one.to(torch.complex128), other.to(torch.complex128)
    return bool((same | ((one - other).abs() <= ROUNDING * eps * other.abs().nan_to_num(0, 0).max())).all())


def _assert_ranks_agree(what: str, values: dict[Coordinate, Any], exactly: bool = False) -> None:
    (first, expected), *others = values.items()
    for at, got in others:
        for number, (one, other) in enumerate(zip(got, expected)):
            if isinstance(one, torch.Tensor) and not one.is_meta and not _agree(one, other, exactly):
                raise AssertionError(f"The graph's {what} {number} differs between the ranks at {first} and {at}.")
