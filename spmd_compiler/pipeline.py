"""The order of the passes. Up to `verify` they give the same result on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from torch import fx

from . import ir, rules, torch_private
from .inputs import InputRoles, default_dimensions, edge_layout, has_dimensions
from .options import Options
from .passes.bucket_gradients import bucket_gradients
from .passes.canonicalize import canonicalize
from .passes.insert_collectives import insert_collectives
from .passes.propagate import propagate
from .passes.verify import verify
from .registry import is_random
from .strategies import StrategyCache

Observer = Callable[[str, ir.Program], None]
"""Called with the name of each pass, and the program after it."""


def tracing() -> contextlib.AbstractContextManager[None]:
    """The context in which AOTAutograd must trace a graph for `partition`."""
    return torch_private.redefined(rules.REGISTRY.composites)


def decompositions(options: Options) -> torch_private.Decompositions:
    return rules.REGISTRY.decompositions(options.eager_random)


def partition(
    joint: fx.GraphModule,
    roles: InputRoles,
    mesh: tuple[int, ...],
    options: Options,
    *,
    memoize: bool = True,
    observe: Observer = lambda name, program: None,
) -> ir.Program:
    """Turn a joint graph, in place, into one with layouts and explicit collectives."""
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
    observe("canonicalize", program)
    for node in placeholders:
        if roles.main is not None and torch_private.input_index(node) == roles.main:
            _pin_main_input(program, node, options.shard)
    for graph_pass in (propagate, insert_collectives, bucket_gradients):
        graph_pass(program)
        observe(graph_pass.__name__, program)
    verify(program)
    return program


def _pin_main_input(program: ir.Program, node: fx.Node, shard: tuple[int, ...] | None) -> None:
    shape = ir.type_of(node).shape
    if shard is None or has_dimensions(shape, shard):
        program.pins[node] = edge_layout(shape, shard or default_dimensions(shape, program.mesh), program.mesh)


def random_nodes(program: ir.Program) -> set[str]:
    return {node.name for node in program.graph.nodes if is_random(node.target)}
