"""A strategy for Lightning's Trainer. It needs the `lightning` extra, so `import spmd_compiler` leaves it out."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics.metric
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from torchmetrics.utilities.distributed import gather_all_tensors

from spmd_compiler import comm
from spmd_compiler.data import generators
from spmd_compiler.data.loaders import DistributedLoader, length_of
from spmd_compiler.data.splits import failing_together, find_split
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import parse_dims, parse_mesh
from spmd_compiler.runtime import nccl
from spmd_compiler.runtime.world import join_world

__all__ = ["SpmdStrategy"]

_latest: "SpmdStrategy | None" = None  # a metric must stay picklable, so it cannot hold a process group


class SpmdStrategy(DDPStrategy):
    """Data parallelism over groups of ranks, each of which splits its own samples.

    One rank of a group loads its batches, and the steps get them as `distribute_loader` yields them. Gradients, logged
    values and torchmetrics are reduced over the groups, so each sample counts once.

    Args:
        spatial: The ranks in a group, or the shape of a group's mesh. By default, all ranks form one group.
        shard: For each axis of that mesh, the dimension of the batch's largest tensor that it splits. By default, the
            last ones.
        **options: Those of `DDPStrategy`.

    Example:
        >>> self.net = spmd_compiler.compile(net)  # in the LightningModule
        >>> Trainer(devices=8, strategy=SpmdStrategy(spatial=2)).fit(module, loader)  # 4 groups
    """

    def __init__(
        self, spatial: int | Sequence[int] | None = None, shard: int | Sequence[int] | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._spatial = None if spatial is None else parse_mesh("spatial", spatial)
        axes = len(self._spatial or [1])
        self._shard = tuple(range(-axes, 0)) if shard is None else parse_dims("shard", shard)
        if len(self._shard) != axes:
            raise SpmdError(f"shard={shard} does not suit spatial={spatial}. Give one dimension for each of its axes.")
        self._meshes: tuple[Any, DeviceMesh, DeviceMesh] | None = None  # the world, and this rank's two meshes in it
        self._is_in_extra_step = False  # of an evaluation, on a batch that not every group has

    @property
    def mesh(self) -> DeviceMesh:
        """The ranks that share this rank's samples."""
        return self._own_meshes()[0]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        across = self._own_meshes()[1]
        return {"num_replicas": across.size(), "rank": across.get_local_rank()}

    def _own_meshes(self) -> tuple[DeviceMesh, DeviceMesh]:
        """Return the meshes within this rank's group and across the groups."""
        if self._meshes is None:
            raise SpmdError("SpmdStrategy has no mesh until the Trainer has started. Ask in `setup` or later.")
        return self._meshes[1:]

    # Setting up

    def setup_distributed(self) -> None:
        if self.root_device.type == "cuda":
            nccl.request_launch_order()  # DDP's all-reduce overlaps with the backward's halos
        super().setup_distributed()
        if self._meshes is None or self._meshes[0] is not join_world():
            shape = self._group_shape()
            names = tuple(f"space {axis}" for axis in range(len(shape)))
            sizes = self.world_size // math.prod(shape), *shape
            with join_world().making_groups():
                mesh = init_device_mesh(self.root_device.type, sizes, mesh_dim_names=("data", *names))
            self._meshes = join_world(), mesh[names], mesh["data"]
        join_world().default_mesh = self.mesh

    def _group_shape(self) -> tuple[int, ...]:
        shape = self._spatial or (self.world_size,)
        if self.world_size == 1 < math.prod(shape):
            warnings.warn(
                f"SpmdStrategy asks for groups of {math.prod(shape)} ranks, but the Trainer has one device, so the "
                "model runs whole. Pass `devices` to the Trainer.",
                stacklevel=2,
            )
            return (1,) * len(shape)
        if self.world_size % math.prod(shape):
            raise SpmdError(
                f"The Trainer's {self.world_size} ranks do not divide into groups of {math.prod(shape)}. Change "
                "`devices` or `spatial`."
            )
        return shape

    def setup(self, trainer: Trainer) -> None:
        global _latest
        assert self.model is not None
        if self._layer_sync:
            raise SpmdError("SpmdStrategy cannot run sync_batchnorm=True. A group's statistics cover its whole batch.")
        if any(isinstance(x, DTensor) for x in self.model.parameters()):
            raise SpmdError("SpmdStrategy keeps the weights replicated. Leave out shard_weights.")
        # A group acts as one process, so it starts from one rank's weights and random numbers.
        self.model_to_device()
        for x in (*self.model.parameters(), *self.model.buffers()):
            if not isinstance(x, DTensor):
                comm.broadcast(x if self._is_first else None, mesh=self.mesh, out=x)
        generators.restore(comm.broadcast(generators.states() if self._is_first else None, mesh=self.mesh))
        _latest, torchmetrics.metric.gather_all_tensors = self, _gather_over_groups
        for module in self.model.modules():  # these may be asked after the run too
            if isinstance(module, torchmetrics.Metric):
                module.dist_sync_fn = module.dist_sync_fn or _gather_over_groups
        super().setup(trainer)

    @property
    def _is_first(self) -> bool:
        return not any(self.mesh.get_coordinate() or ())

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        self._ddp_kwargs["process_group"] = self._own_meshes()[1].get_group()
        return super()._setup_model(model)

    def teardown(self) -> None:
        torchmetrics.metric.gather_all_tensors = gather_all_tensors
        if self._meshes:
            self._meshes[0].default_mesh = None
        super().teardown()

    # Data

    def process_dataloader(self, dataloader: Any) -> Any:
        assert self.lightning_module is not None
        if isinstance(dataloader, DistributedLoader):
            raise SpmdError("SpmdStrategy distributes the loaders itself. Leave out distribute_loader.")
        trainer = self.lightning_module.trainer
        if trainer.evaluating or trainer.sanity_checking:
            _stop_padding(getattr(dataloader, "sampler", None))
        loader = _GroupLoader(
            dataloader, find_split("SpmdStrategy", self._shard, self.mesh, self.root_device, None), True
        )
        lengths = comm.broadcast(comm.gather(torch.tensor([length_of(loader) or 0]), dim=0)).tolist()
        if trainer.training and len(set(lengths)) > 1:
            raise SpmdError(f"The groups' loaders have {min(lengths)} to {max(lengths)} batches. {_SAME_STEPS}")
        loader._strategy, loader._fewest, loader._is_training = self, min(lengths), trainer.training
        return loader

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().test_step(*args, **kwargs)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._is_in_extra_step = False

    # Reductions

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if str(reduce_op).lower() in ("mean", "avg") and torch.is_tensor(tensor) and not tensor.is_floating_point():
            tensor = tensor * 1.0  # Lightning would round the groups' mean number of samples down
        return super().reduce(_whole(tensor), self._across(group), reduce_op)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return super().all_gather(_whole(tensor), self._across(group), sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size if all else votes)

    def _across(self, group: Any) -> Any:
        """Return the process group with one rank of each group, in place of that of all ranks."""
        if group not in (None, dist.group.WORLD) or self._meshes is None:
            return group
        if self._is_in_extra_step:
            raise SpmdError(
                "This step reduces over the groups, but the samples do not divide among them, and some groups have no "
                "batch left. Log with on_step=False, and reduce at the end of the epoch."
            )
        return self._own_meshes()[1].get_group()


_SAME_STEPS = "Each step averages gradients over all groups, so give every group the same number of batches."


class _GroupLoader(DistributedLoader):
    """Keeps a group from waiting in a collective for another that has no more batches."""

    __slots__ = ("_fewest", "_is_training", "_strategy")
    _fewest: int
    _is_training: bool
    _strategy: SpmdStrategy

    def __iter__(self) -> Iterator[Any]:
        batches, has_others = super().__iter__(), self._strategy.mesh.size() < self._strategy.world_size
        return _in_step(batches) if self._is_training and has_others else map(self._noted, enumerate(batches))

    def _noted(self, numbered: tuple[int, Any]) -> Any:
        trainer = self._strategy.lightning_module.trainer  # type: ignore[union-attr]
        self._strategy._is_in_extra_step = 0 < self._fewest <= numbered[0] and not trainer.predicting
        return numbered[1]


def _in_step(batches: Iterator[Any]) -> Iterator[Any]:
    checker, end = join_world().checker_of(None), object()
    while True:
        with failing_together(checker, "load a batch", None):
            batch = [next(batches, end)]
        if not checker.check({"call": "the next training batch"}, choice=str(batch[0] is end)).is_unanimous:
            raise SpmdError(f"One group's loader has ended before the others'. {_SAME_STEPS}")
        if batch[0] is end:
            return
        yield batch.pop()


def _stop_padding(sampler: Any) -> None:
    """Keep a DistributedSampler from repeating samples to fill its last round, which metrics would count twice."""
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return
    count = len(sampler.dataset)  # type: ignore[arg-type]
    if 0 < count < sampler.num_replicas:
        raise SpmdError(
            f"An evaluation has {count} sample(s) for {sampler.num_replicas} groups, so some would count twice. Give "
            "it one for each group at least, or raise `spatial`."
        )
    sampler.total_size, sampler.num_samples = count, len(range(sampler.rank, count, sampler.num_replicas))


def _whole(x: Any) -> Any:
    """Return a DTensor as a plain copy, which a collective may overwrite."""
    return x.full_tensor().as_subclass(torch.Tensor).clone() if isinstance(x, DTensor) else x


def _gather_over_groups(result: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    return gather_all_tensors(_whole(result), _latest._across(group) if _latest else group)
