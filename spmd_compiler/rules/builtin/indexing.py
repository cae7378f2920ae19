"""Ops whose indices are data. An index may point anywhere, so its dimension has no window."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from spmd_compiler.local import rows
from spmd_compiler.local.site import Site
from spmd_compiler.rules.builtin.reductions import widen
from spmd_compiler.rules.factors import Factor, Hint, Port, Role, broadcast_roles, untouched
from spmd_compiler.rules.registry import Cost, Family, local
from spmd_compiler.sharding.placements import SUM

aten = torch.ops.aten
INDEXING = Family("indexing", Cost.REDUCTION)
Tensor = torch.Tensor
Roles = dict[Port | None, Role]
SCATTERS = (aten.scatter.src, aten.scatter.value, aten.scatter_add, aten.scatter_reduce.two)


def _unless_gathering(roles: Roles) -> Factor:
    return Factor(roles, may_gather=False)


def _shared_dims(ports: Sequence[Port | float | None], dim: int) -> list[Hint]:
    """Dimensions other than `dim` in which all tensors have one size."""
    tensors = [port for port in ports if isinstance(port, Port)]
    if len({port.ndim for port in tensors}) > 1:
        return []
    unequal = [each for each in range(tensors[0].ndim) if len({port.shape[each] for port in tensors}) > 1]
    return untouched(tensors, tensors[0].ndim, [dim, *unequal])


@INDEXING.rule(aten.gather)
def gather(x: Port, index: Port, out: Port, dim: int) -> Iterator[Hint]:
    yield from _shared_dims([x, index, out], dim)
    if x.ndim and index.ndim:
        yield _unless_gathering({index: dim, out: dim})
        yield _unless_gathering({x: dim, out: SUM})


@local(aten.gather)
def gather_from_shard(site: Site) -> Tensor:
    dim = site.args["dim"] % site.x.ndim
    if not site.x_tile.is_cut(dim):
        return site.run()
    index, held = site.x_tile.locate(dim, site.args["index"])
    return torch.where(held, site.run(index=index * held), 0)


@INDEXING.rule(*SCATTERS)
def scatter(x: Port, index: Port, out: Port, dim: int, src: Port | None = None) -> Iterator[Hint]:
    yield from _shared_dims([x, index, src, out], dim)
    if x.ndim and index.ndim:
        yield _unless_gathering({x: dim, out: dim})


@INDEXING.rule(aten.scatter_add)
def scatter_add(x: Port, index: Port, src: Port, out: Port, dim: int) -> Iterator[Hint]:
    yield from scatter(x, index, out, dim, src)
    if index.ndim and index.shape == src.shape and x.shape[dim] < index.shape[dim]:
        yield _unless_gathering({index: dim, src: dim, x: SUM, out: SUM})


@local(*SCATTERS)
def scatter_into_shard(site: Site) -> Tensor:
    x, dim = site.x, site.args["dim"] % site.x.ndim
    if not site.out.is_cut(dim):
        return site.run()
    # What belongs to other ranks lands in a spare row.
    index, held = site.out.locate(dim, site.args["index"])
    return site.run(self=rows.pad(x, dim, 0, 1), index=index.masked_fill(~held, x.shape[dim])).narrow(
        dim, 0, x.shape[dim]
    )


def _index_dims(x: Port, indices: Sequence[Port | None]) -> tuple[Port, list[tuple[int | None, Roles]]] | None:
    """A stand-in for `x[indices]`, and for each of its dimensions that of `x`, or else those of the indices."""
    used = {dim: port for dim, port in enumerate(indices) if port}
    if not used or any(port.dtype in (torch.bool, torch.uint8) for port in used.values()):
        return None
    block = Port(-1, tuple(torch.broadcast_shapes(*(port.shape for port in used.values()))), x.dtype)
    dims: list[tuple[int | None, Roles]] = [(dim, {}) for dim in range(x.ndim) if dim not in used]
    shape = [x.shape[dim] for dim in range(x.ndim) if dim not in used]
    # The indices' dimensions stand where the indexed ones stood if those are adjacent, and otherwise first.
    at = min(used) if max(used) - min(used) + 1 == len(used) else 0
    dims[at:at] = [(None, broadcast_roles(block, dim, list(used.values()))) for dim in range(block.ndim)]
    shape[at:at] = block.shape
    return Port(-1, tuple(shape), x.dtype), dims


@INDEXING.rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Port, indices: Sequence[Port | None], out: Port) -> Iterator[Hint]:
    _, dims = _index_dims(x, indices) or (None, [])
    for dim, (source, of_indices) in enumerate(dims):
        yield _unless_gathering({out: dim, **(of_indices if source is None else {x: source})})


@INDEXING.rule(aten.index_put.default, aten._unsafe_index_put)
def index_put(x: Port, indices: Sequence[Port | None], values: Port, out: Port, accumulate: bool) -> Iterator[Hint]:
    selected, dims = _index_dims(x, indices) or (x, [])
    for dim, (source, of_indices) in enumerate(dims):
        of_values = broadcast_roles(selected, dim, [values])
        if source is not None:
            yield _unless_gathering({x: source, out: source, **of_values})
        elif accumulate:
            yield _unless_gathering({**of_indices, **of_values, x: SUM, out: SUM})


@INDEXING.rewrite(aten.index_put.default)
def put_by_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`x[mask] = scalar` is pointwise."""
    *skipped, mask = indices
    if any(each is not None for each in skipped) or mask is None or mask.dtype != torch.bool or values.numel() != 1:
        return NotImplemented
    value = values.reshape([]).to(x.device)
    return torch.where(
        mask.view(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)), x + value if accumulate else value, x
    )


@INDEXING.rewrite(aten.index_select)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.index(x, [None] * (dim % x.ndim) + [index.reshape(-1)]) if x.ndim else NotImplemented


@INDEXING.rule(aten.embedding)
def embedding(weight: Port, indices: Port, out: Port) -> Iterator[Hint]:
    return index(weight, [indices], out)


@INDEXING.rewrite(aten.embedding_dense_backward)
def embedding_backward(grad: Tensor, indices: Tensor, count: int, padding: int, scale_by_frequency: bool) -> Tensor:
    if scale_by_frequency:
        return NotImplemented
    terms = widen(grad).masked_fill((indices == padding).unsqueeze(-1), 0)
    return terms.new_zeros(count, grad.shape[-1]).index_put([indices], terms, accumulate=True).to(grad.dtype)


@INDEXING.rule(aten.bucketize.Tensor)
def bucketize(x: Port, out: Port) -> list[Hint]:
    return untouched([x, out], x.ndim)


@INDEXING.rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Port, grid: Port, out: Port) -> Iterator[Hint]:
    yield Factor({x: 0, grid: 0, out: 0})
    yield Factor({x: 1, out: 1})
    yield from (_unless_gathering({grid: dim - 1, out: dim}) for dim in range(2, x.ndim))


@INDEXING.rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(x: Port, input: Port, grid: Port, out: tuple[Port | None, ...]) -> Iterator[Hint]:
    yield Factor(dict.fromkeys([x, input, grid, *out], 0))
    yield Factor({x: 1, input: 1, out[0]: 1, out[1]: SUM})
    yield from (_unless_gathering({x: dim, grid: dim - 1, out[0]: SUM, out[1]: dim - 1}) for dim in range(2, x.ndim))
