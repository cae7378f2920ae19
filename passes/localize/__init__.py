"""Translate the program into one rank's graph: local shapes, this rank's offsets, and tensor code for each message.

    before:  h = halo_exchange(x)       Halo(3)          after:  got = all_to_all(pack(x[..., -3:]), ...)
             y = convolution(h, w, padding=[3, 3])               h = cat([zeros, x, unpack(got)], 3)
                                                                 y = convolution(h, w, padding=[3, 0])

The pass decides nothing. `tracer.py` walks the nodes in order, under `make_fx`, and hands each to `ops.py`,
`messages.py`, `windows.py`, `interior.py`, `buckets.py` or `rings.py`. `labels.py` names the collectives for the
profiler.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd_compiler import ir
from spmd_compiler.local.local_op import LocalOp, ShardInfo
from spmd_compiler.local.memory_order import dim_order
from spmd_compiler.passes.localize.tracer import RankTracer
from spmd_compiler.passes.snapshot_inputs import snapshot_inputs
from spmd_compiler.rules.registry import REGISTRY
from spmd_compiler.sharding.placements import local_shape
from spmd_compiler.torch_private import patches, pytree, schemas, tracing
from spmd_compiler.torch_private.schemas import Decompositions, Op
from spmd_compiler.transport.comm_config import CommConfig


def localize(
    program: ir.Program,
    coordinate: tuple[int, ...],
    comm_config: CommConfig,
    decompositions: Decompositions | None = None,
) -> fx.GraphModule:
    """Return the joint graph of the rank at `coordinate` in the mesh."""
    mode = tracing.fake_mode_of(program.graph)
    with mode:
        placeholders = program.graph.find_nodes(op="placeholder")
        inputs = [_with_static_shape(_local_input(program, node, coordinate)) for node in placeholders]
    module = trace_rank(
        lambda *args: RankTracer(program, coordinate, comm_config).run(args), inputs, mode, decompositions
    )
    own = dict(zip(placeholders, module.graph.find_nodes(op="placeholder")))
    for old, new in own.items():
        ir.note(new, ir.info(old).origin)
    module.graph.eliminate_dead_code()
    if program.tangents:
        snapshot_inputs(module.graph, [own[x] for x in program.written_afterwards])
    return module


def trace_rank(
    function: Callable[..., Any], inputs: Sequence[Any], mode: Any, decompositions: Decompositions | None
) -> fx.GraphModule:
    table = {**(decompositions or {}), **{op: _run_unsharded(op) for op in REGISTRY.local if op.namespace == "spmd"}}
    # An op that we did not decompose must not get torch's Python definition, which may pick other pixels than ATen.
    with patches.redefining({op: None for op, definition in REGISTRY.composites.items() if not definition}):
        return tracing.trace(function, inputs, mode, table)


def _local_input(program: ir.Program, placeholder: fx.Node, coordinate: tuple[int, ...]) -> Any:
    value, io_layout = ir.value_of(placeholder), program.input_layouts.get(placeholder)
    if io_layout is None:
        return value
    if io_layout.local_value is not None:
        return io_layout.local_value
    shape = local_shape(ir.type_of(value).shape, io_layout.layout, coordinate)
    return torch.empty_permuted(shape, dim_order(value), dtype=value.dtype, device=value.device)


def _with_static_shape(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides, offset = ir.type_of(value).shape, tuple(map(int, value.stride())), int(value.storage_offset())
    if not offset:
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    storage = torch.empty(int(value.untyped_storage().size()) // value.itemsize, dtype=value.dtype, device=value.device)
    return storage.as_strided(shape, strides, offset)


def _run_unsharded(op: Op) -> Callable[..., Any]:
    """Return a decomposition of one of our own ops, for the branches of control flow. Those are not partitioned."""

    def describe(value: Any) -> ShardInfo | None:
        if not isinstance(value, torch.Tensor):
            return None
        return ShardInfo(tuple(value.shape), value.dtype, value.device, (), ())

    def run(*args: Any, **kwargs: Any) -> Any:
        with tracing.untraced():
            results = pytree.tree_leaves(op(*args, **kwargs))
        bound = schemas.bind(op, args, kwargs)
        return REGISTRY.local[op](
            LocalOp(op, bound, {k: describe(v) for k, v in bound.items()}, list(map(describe, results)))
        )

    return run
