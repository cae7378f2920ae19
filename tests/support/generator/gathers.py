"""Checks that a plan gathers a sharded tensor only where `docs/ops.md` allows it."""

import dataclasses
import itertools
import math

import torch

from generator.plans import nodes_of
from spmd_compiler import ir
from spmd_compiler.local import storage_types
from spmd_compiler.rules import REGISTRY
from spmd_compiler.rules.factors import is_split
from spmd_compiler.rules.registry import is_random
from spmd_compiler.sharding.placements import REPLICATE, Shard, split_dims
from spmd_compiler.torch_private import schemas

ATTENTION = {"attention", "attention_backward"}
GRID_SAMPLING = {"grid_sampler_2d", "grid_sampler_3d", "grid_sampler_2d_backward", "grid_sampler_3d_backward"}
INDEXING = {"index", "_unsafe_index", "index_put", "_unsafe_index_put", "embedding"}
SCATTERS = {"gather", "scatter", "scatter_add", "scatter_reduce"}
FFTS = {"_fft_c2c", "_fft_r2c", "_fft_c2r"}
SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk"}
SELECTIONS = {"median", "nanmedian", "kthvalue", "mode"}
# The plans of these ops are searched for every gather, and those of other ops only for the fallbacks that they report.
STAY_SHARDED = ATTENTION | GRID_SAMPLING | INDEXING | SCATTERS | FFTS | SCANS


class KnownGather(AssertionError):
    """A gather that the docs rule out, and that is listed in `KNOWN_FAULTS`."""


@dataclasses.dataclass(frozen=True)
class Gather:
    """An operand that is sharded on a mesh axis, and that its op reads replicated on that axis."""

    node: torch.fx.Node
    operand: int
    axis: int

    @property
    def name(self):
        return self.node.target.overloadpacket.__name__

    @property
    def query(self):
        return ir.decision_of(self.node).query

    @property
    def shapes(self):
        """List the global shapes of the operands, and then of the results."""
        return [each.shape for each in self.query.specs]

    @property
    def dtype(self):
        return self.query.specs[0].dtype

    @property
    def layouts(self):
        """List the layouts in which the operands arrive."""
        return self.query.layouts[: self.query.operands]

    @property
    def placement(self):
        return self.layouts[self.operand][self.axis]

    def argument(self, name):
        return schemas.bind(self.node.target, self.node.args, self.node.kwargs)[name]

    def __str__(self):
        layouts = [tuple(map(str, layout)) for layout in self.layouts]
        return (
            f"{self.node.target} gathers an operand that should stay sharded: "
            f"[{self.operand}] on mesh axis {self.axis}, of the shapes {self.shapes} in the layouts {layouts}"
        )


def find_known_faults(programs):
    """Return the known faults that the programs' gathers show, and raise for any other undocumented gather."""
    found = set()
    for node in filter(ir.is_op, nodes_of(programs)):
        for gather in _gathers_of(node):
            if _may_gather(gather):
                continue
            faults = [name for name, applies in KNOWN_FAULTS.items() if applies(gather)]
            if not faults:
                raise AssertionError(str(gather))
            found.add(faults[0])
    return found


def _gathers_of(node):
    query, choice = ir.decision_of(node).query, ir.choice_of(node)
    if not REGISTRY.rule_for(node.target) or is_random(node.target):
        return
    is_searched = node.target.overloadpacket.__name__ in STAY_SHARDED
    for operand in range(query.operands) if is_searched else choice.gathered:
        for axis, (before, after) in enumerate(zip(query.layouts[operand], choice.layouts[operand])):
            if is_split(before) and after == REPLICATE and len(before.sizes) > 1 and all(query.specs[operand].shape):
                yield Gather(node, operand, axis)


def _may_gather(gather):
    """Say whether the docs allow this gather."""
    if _has_merged_dims(gather) or _changes_axis(gather):
        return True
    if gather.name in FFTS | SCANS:
        return _has_one_line(gather)
    if gather.name in GRID_SAMPLING and _has_nowhere_to_move_coordinates(gather):
        return True
    if gather.name in STAY_SHARDED:
        return _is_small(gather) or _is_indexed_by_mask(gather) or _samples_by_channel(gather)
    if gather.node.target is torch.ops.aten.view.dtype:
        return min(shape[-1] for shape in gather.shapes) == 1  # the bytes of one element must be on one rank
    if gather.node.target in REGISTRY.reshapes:
        return _has_too_few_factors(gather)
    needed = _dims_needed_in_full(gather)
    return needed is not None and _has_no_free_dim(gather, needed)


def _has_merged_dims(gather):
    """Say whether, on several mesh axes, a view has merged a sharded dimension with another dimension.

    A window can follow only one axis along a dimension, and the only dimension to move to may be taken by another axis.
    """
    for layout in gather.query.layouts:
        dims = split_dims(layout)
        is_interleaved = any(isinstance(each, Shard) and each.repeats > 1 for each in layout)
        if len(set(dims)) < len(dims) or (len(layout) > 1 and is_interleaved):
            return True
    return False


def _changes_axis(gather):
    """Say whether the operand stays sharded along its dimension, but on the mesh axis on which another operand is."""
    dim, taken = gather.placement.dim, ir.choice_of(gather.node).layouts[gather.operand]
    others = [layout for at, layout in enumerate(gather.layouts) if at != gather.operand]
    axes = [axis for axis, each in enumerate(taken) if is_split(each) and each.dim == dim]
    return any(layout[axis] == taken[axis] for layout in others for axis in axes)


def _has_one_line(gather):
    shape = gather.shapes[0]
    return math.prod(shape) == shape[gather.placement.dim]


def _is_small(gather):
    """Say whether the operand is at most half a shard of the op's largest tensor, or of attention's queries."""
    sizes = [math.prod(shape) for shape in gather.shapes]
    largest = sizes[0] if gather.name in ATTENTION else max(sizes)
    return 2 * sizes[gather.operand] * len(gather.placement.sizes) <= largest


def _is_indexed_by_mask(gather):
    if gather.name not in INDEXING - {"embedding"}:
        return False
    return any(each and ir.type_of(each).dtype in (torch.bool, torch.uint8) for each in gather.argument("indices"))


def _samples_by_channel(gather):
    """Say whether `grid_sample` shards the channels, each of which needs the whole grid, or has too few to do so.

    Only in half precision does it depend on the channels. It then gathers the input instead, if the grid is larger.
    """
    if gather.name not in GRID_SAMPLING:
        return False
    taken = ir.choice_of(gather.node).layouts[0][gather.axis]
    if isinstance(taken, Shard) and taken.dim == 1:
        return gather.operand == gather.query.operands - 1
    x, grid = map(math.prod, gather.shapes[gather.query.operands - 2 : gather.query.operands])
    return gather.dtype.itemsize == 2 and (x < grid or _has_no_free_dim(gather, range(2, len(gather.shapes[0]))))


def _has_nowhere_to_move_coordinates(gather):
    """Say whether one mesh axis shards the coordinates of a grid's points, and the others take its other dimensions."""
    *points, _ = gather.shapes[gather.query.operands - 1]
    dims = split_dims(gather.layouts[-1])
    return len(points) in dims and sum(size > 1 for size in points) < len(dims)


def _has_too_few_factors(gather):
    """Say whether a reshape cuts across two sharded dimensions, as from [405, 62] to [31, 810]."""
    strides = sorted(math.prod(shape[dim:]) for shape in gather.shapes for dim in range(len(shape)))
    has_two_splits = len(split_dims(gather.layouts[0])) > 1
    return has_two_splits and any(larger % smaller for smaller, larger in itertools.pairwise(strides))


def _dims_needed_in_full(gather):
    """List the dimensions that an op cannot shard, if it is one that moves the sharding to another dimension."""
    if gather.name in SELECTIONS:
        return [gather.argument("dim")]
    if gather.name == "diagonal":
        return [gather.argument("dim1"), gather.argument("dim2")]
    return {"max_unpool2d": [-2, -1], "max_unpool3d": [-3, -2, -1], "view_as_complex": [-1]}.get(gather.name)


def _has_no_free_dim(gather, needed):
    """Say whether the first operand has fewer other dimensions to shard than there are mesh axes in use."""
    shape = gather.shapes[0]
    needed = {dim % len(shape) for dim in needed}
    free = [dim for dim, size in enumerate(shape) if size > 1 and dim not in needed]
    axes = [placements for placements in zip(*gather.layouts) if any(map(is_split, placements))]
    return len(free) < len(axes)


def _attends_with_sharded_features(gather):
    if gather.name not in ATTENTION:
        return False
    queries = gather.shapes[0]
    placements = [each for layout in gather.layouts for each in layout]  # another axis may give up its dimension
    shards_features = any(is_split(each) and each.dim == len(queries) - 1 for each in placements)
    return shards_features and _has_no_free_dim(gather, [-2, -1])


def _indexes_a_storage_type(gather):
    return gather.name in INDEXING | SCATTERS and gather.dtype in storage_types.WIDER


def _scans_a_storage_type(gather):
    is_storage_type = gather.dtype in storage_types.WIDER
    return gather.name in SCANS and is_storage_type and _has_no_free_dim(gather, [gather.argument("dim")])


def _reduces_scattered_integers(gather):
    if gather.name != "scatter_reduce" or gather.dtype.is_floating_point:
        return False
    needs_counts = gather.argument("reduce") == "mean" or not gather.argument("include_self")
    return needs_counts and _has_no_free_dim(gather, [gather.argument("dim")])


def _scatters_part_of_the_source(gather):
    if gather.name not in SCATTERS or gather.query.operands < 3:
        return False
    _, index, source, _ = gather.shapes
    return source[gather.argument("dim")] > index[gather.argument("dim")]


def _resizes_bytes(gather):
    return gather.name == "resample_bytes" and _has_no_free_dim(gather, [gather.argument("dim")])


# Each has a strict expected failure in `tests/generated/test_gathers.py`. Delete both once the rule is mended.
KNOWN_FAULTS = {
    "attention with sharded features and no heads to shard": _attends_with_sharded_features,
    "indexing of a type with few kernels, such as uint16": _indexes_a_storage_type,
    "scan or sort of such a type with no other dimension to shard": _scans_a_storage_type,
    "scatter_reduce of integers that takes a mean or leaves out self": _reduces_scattered_integers,
    "scatter whose source is longer than its index": _scatters_part_of_the_source,
    "resizing of uint8 with no other dimension to shard": _resizes_bytes,
}
