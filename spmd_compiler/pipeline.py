"""The order of the passes. Up to `verify` they give the same result on every rank."""

from __future__ import annotations

import contextlib

from torch import fx

from . import ir, rules, torch_private
from .edges import edge_layout
from .inputs import InputRoles, default_dimensions, has_dimensions
from .options import Options
from .passes.bucket_gradients import bucket_gradients
from .passes.canonicalize import canonicalize
from .passes.insert_collectives import insert_collectives
from .passes.propagate import propagate
from .passes.verify import verify
from .registry import is_random
from .strategies import StrategyCache


def tracing() -> contextlib.AbstractContextManager[None]:
    """The context in which AOTAutograd must trace a graph for `partition`."""
    return torch_private.redefined(rules.REGISTRY.composites)


def decompositions(options: Options) -> torch_private.Decompositions:
    return rules.REGISTRY.decompositions(options.eager_random)


def partition(
    joint: fx.GraphModule, roles: InputRoles, mesh: tuple[int, ...], options: Options, *, memoize: bool = True
) -> ir.Program:
    """Turn a joint graph, in place, into one with layouts and explicit collectives."""
    program = prepare(joint, roles, mesh, options, memoize=memoize)
    for graph_pass in (propagate, insert_collectives, bucket_gradients, verify):
        graph_pass(program)
    return program


def prepare(
    joint: fx.GraphModule, roles: InputRoles, mesh: tuple[int, ...], options: Options, *, memoize: bool = True
) -> ir.Program:
    """The canonical program, with its main input pinned."""
    placeholders = joint.graph.find_nodes(op="placeholder")
    program = ir.Program(
        joint,
        mesh,
        StrategyCache(mesh, enabled=memoize),
        tangents=[node for node in placeholders if torch_private.is_tangent(node)],
        gradients=torch_private.differentiated_inputs(joint.graph),
        weights={node for node in placeholders if torch_private.input_index(node) in roles.weights},
    )
    canonicalize(program, options.eager_random)
    # DTensors bring their own placements, which only an explicit `shard` overrides.
    if roles.main is not None and (options.shard is not None or not program.arrivals):
        for node in placeholders:
            if torch_private.input_index(node) == roles.main:
                _pin_main_input(program, node, options.shard)
    return program


def _pin_main_input(program: ir.Program, node: fx.Node, shard: tuple[int, ...] | None) -> None:
    shape = ir.type_of(node).shape
    if 0 not in shape and (shard is None or has_dimensions(shape, shard)):
        dims = [dim % len(shape) for dim in shard] if shard else default_dimensions(shape, program.mesh)
        program.pins[node] = edge_layout(shape, dims, program.mesh)


def output_values(
    joint: fx.GraphModule, roles: InputRoles, mesh: tuple[int, ...], options: Options
) -> dict[int, fx.Node]:
    """The tensor outputs of a forward graph, by their place among Dynamo's, with the layouts that they are made in."""
    program = prepare(joint, roles, mesh, options)
    propagate(program)
    numbers = torch_private.output_numbers(program.graph)
    values = {
        number: node for number, node in zip(numbers, program.outputs) if number is not None and ir.is_tensor(node)
    }
    return {number: node.meta.get("replays", node) for number, node in values.items()}


def random_nodes(program: ir.Program) -> set[str]:
    """The draws that only `fallback_random` keeps from being sharded."""
    sharded = {op for op in rules.REGISTRY.decompositions() if is_random(op)}
    return {node.name for node in program.graph.nodes if node.target in sharded}
