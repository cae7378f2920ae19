"""Compiles a general program, through the same call of Inductor as a fixed one.

AOTAutograd traces a function whose inputs and outputs have symbolic sizes. Inside, it is the graph of one size, which
tells autograd what is written and what has a gradient. The rank's graph, traced with the symbols, then replaces that.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.executors import inductor_forms
from spmd_compiler.executors.general.formulas import Arguments, Formula, Formulas
from spmd_compiler.executors.general.samples import FILLS, Sample, map_numbers, tensors_of
from spmd_compiler.local.memory_order import dense_strides, dim_order, in_order
from spmd_compiler.passes.localize import trace_rank
from spmd_compiler.passes.localize.tracer import new_nodes
from spmd_compiler.planner.graph_plan import GraphPlan
from spmd_compiler.torch_private import autograd, dynamo, node_meta, subclasses, symbols, tracing

aten = torch.ops.aten
Tensor = torch.Tensor
# Runs Inductor on a module and its examples. It takes a cache key, and what makes the rank's graph of the joint one.
Compile = Callable[[fx.GraphModule, Sequence[Any], str, Callable[[fx.Graph], fx.GraphModule]], Callable[..., Any]]
_traced: ContextVar[tuple[GraphPlan, Formulas]] = ContextVar("traced")


class NotCached(Exception):
    """Inductor's cache lacks the program, and there is no sample to compile it from."""


class Program:
    """A compiled general program."""

    def __init__(
        self, formulas: Formulas, arguments: Arguments, plan: GraphPlan, sample: Sample | None, compile: Compile
    ) -> None:
        """`plan` and `sample` are of any size that the formulas give with these arguments."""
        fakes, self.formulas = symbols.Symbols(), formulas
        integers = [fakes.new(each.hint, each.is_size) for each in formulas.symbols]
        examples = _examples(formulas, arguments, plan.examples, integers, fakes.mode)

        def rank_graph(joint: fx.Graph) -> fx.GraphModule:
            if sample is None:
                raise NotCached
            return _Retracer(sample, formulas, len(plan.examples)).trace(joint)

        module, token = dynamo.calling(_with_symbolic_edges, plan.module, len(examples)), _traced.set((plan, formulas))
        try:
            with subclasses.tracing_context_of(examples):
                self._compiled = compile(module, examples, formulas.name, rank_graph)
        finally:
            _traced.reset(token)
        self.accepts = fakes.guards(integers)

    def run(self, arguments: Arguments, *inputs: Any) -> Any:
        return self._compiled(*inputs, *arguments.integers, *arguments.tensors)


def _examples(
    formulas: Formulas, arguments: Arguments, given: Sequence[Any], integers: list[torch.SymInt], mode: Any
) -> list[Any]:
    evaluate, examples = formulas.evaluator(integers), list(given)

    def fake(like: Tensor, shape: Sequence[Formula], strides: Sequence[int]) -> Tensor:
        with torch.inference_mode(False):
            x = subclasses.strided_fake(mode, list(map(evaluate, shape)), strides, 0, like.dtype, like.device)
            return x.requires_grad_(like.requires_grad)

    for at, shape, strides in formulas.inputs:
        examples[at] = fake(given[at], shape, list(map(evaluate, strides)))
    floats = len(arguments.tensors) - len(formulas.table_shapes)
    shapes: list[Any] = [*(list(x.shape) for x in arguments.tensors[:floats]), *formulas.table_shapes]
    dense = [dense_strides(list(map(evaluate, shape)), range(len(shape))) for shape in shapes]
    return [*examples, *integers, *map(fake, arguments.tensors, shapes, dense)]


class _Resize(torch.autograd.Function):
    """Gives a tensor another shape and no contents. It is only ever traced."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape = x.shape
        return x.new_empty_strided(shape, strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else grad.new_empty(ctx.shape), None, None


def _with_symbolic_edges(*inputs: Any) -> list[Any]:
    """Call the graph that is being traced. It is no argument, so that AOTAutograd's key is the same for all sizes."""
    plan, formulas = _traced.get()
    given = plan.examples
    args, evaluate = list(inputs[: len(given)]), formulas.evaluator(inputs[len(given) :][: len(formulas.symbols)])
    for at, shape, strides in formulas.inputs:
        if _is_symbolic([*shape, *strides]):
            args[at] = _Resize.apply(args[at], given[at].shape, given[at].stride())
    histories = {at: x.grad_fn for at, x in enumerate(args) if x is not inputs[at]}
    results = list(plan.module(*args))
    for at, history in histories.items():
        if autograd.has_visible_write(args[at]):
            _write_back(inputs[at], args[at], has_new_history=args[at].grad_fn is not history)
    for at, shape, order in formulas.outputs:
        if _is_symbolic(shape):
            sizes = list(map(evaluate, shape))
            results[at] = _Resize.apply(results[at], sizes, dense_strides(sizes, order))
    return results


def _write_back(x: Tensor, resized: Tensor, has_new_history: bool) -> None:
    """Write to `x` in the way that the graph has written to its stand-in."""
    with torch.set_grad_enabled(not autograd.is_written_only_without_grad(resized)):
        target, source = (x, resized) if has_new_history else (x.detach(), resized.detach())
        target.copy_(_Resize.apply(source, x.shape, x.stride()))


def _is_symbolic(formulas: Sequence[Formula]) -> bool:
    return any(isinstance(each, str) for each in formulas)


class _Retracer:
    """Traces a sample's graph again, with each number that varies taken from the program's arguments."""

    def __init__(self, sample: Sample, formulas: Formulas, inputs: int) -> None:
        self.sample, self.formulas, self.inputs = sample, formulas, inputs

    def trace(self, joint: fx.Graph) -> fx.GraphModule:
        placeholders, (inputs, outputs) = joint.find_nodes(op="placeholder"), autograd.descriptions_of(joint)
        assert set(self.sample.inputs) <= set(inputs)
        assert set(self.sample.outputs) | {None} == set(outputs) | {None}
        mode = tracing.fake_mode_of(joint)
        with mode:
            values = [x.detach() if isinstance(x, Tensor) else x for x in map(ir.value_of, placeholders)]

        def run(*given: Any) -> list[Any]:
            results = dict(zip(self.sample.outputs, self._run(dict(zip(inputs, given)))))
            return [None if each is None else results[each] for each in outputs]

        module = trace_rank(run, values, mode, inductor_forms.decompositions())
        module.graph.eliminate_dead_code()
        return module

    def _run(self, given: dict[Any, Any]) -> Sequence[Any]:
        sample, formulas, graph = self.sample, self.formulas, self.sample.module.graph
        further = [x for each, x in given.items() if (autograd.described_input(each) or 0) >= self.inputs]
        self.evaluate, tensors = formulas.evaluator(further[: len(formulas.symbols)]), further[len(formulas.symbols) :]
        self.varying_floats = enumerate(
            [tensors.pop(0)] * formulas.floats.count(None) if None in formulas.floats else []
        )
        self.floats, tables, varying_tables = iter(formulas.floats), iter(formulas.tables), iter(tensors)
        self.values = {node: given[each] for node, each in zip(graph.find_nodes(op="placeholder"), sample.inputs)}
        for node in graph.nodes:
            with new_nodes() as traced:
                if node.op == "call_function":
                    self.values[node] = self._call(node)
                elif node.op == "get_attr":
                    is_given = tensors_of(node) and next(tables) is None
                    self.values[node] = (
                        next(varying_tables) if is_given else operator.attrgetter(node.target)(sample.module)
                    )
                elif tensors_of(node) and dim_order(self.values[node]) != (order := dim_order(ir.value_of(node))):
                    self.values[node] = in_order(self.values[node], order)  # a tangent whose sizes are symbolic
            for new in traced:
                if not isinstance(ir.value_of(new), symbols.SYMBOLIC):  # either phase may compute a size
                    node_meta.copy_provenance(new, node)
                    ir.copy_info(new, node)
        return fx.map_arg(ir.outputs_of(graph), self.values.__getitem__)

    def _call(self, node: fx.Node) -> Any:
        places, scalars = iter(self.sample.places[node].arguments), list[Tensor]()
        op: Any = node.target
        fills = getattr(op, "overloadpacket", None) in FILLS

        def real(number: float) -> Any:
            if next(self.floats) is not None:
                return number
            scalars.append(_scalar_for(node, *next(self.varying_floats)))
            return 0 if fills else scalars[-1]

        def integer(_: int) -> Any:
            return self.evaluate(self.formulas.integers[next(places)])

        args, kwargs = map_numbers(node, integer, real, self.values.__getitem__)
        if op is aten.lift_fresh_copy.default and tracing.any_fake(args):
            op = aten.clone.default
        if not scalars:
            return op(*args, **kwargs)
        result = op(*args, **kwargs) + scalars[0] if fills else op.overloadpacket(*args, **kwargs)
        return result.to(ir.value_of(node).dtype)


def _scalar_for(node: fx.Node, at: int, floats: Tensor) -> Tensor:
    """Return a float as a tensor, in the precision in which the op would compute with it."""
    tensors = [ir.value_of(node), *map(ir.value_of, ir.operands_of(node))]
    dtypes = [x.dtype.to_real() for x in tensors if x.is_floating_point() or x.is_complex()]
    return floats[at].to(tensors[0].device, functools.reduce(torch.promote_types, dtypes, torch.float32))
