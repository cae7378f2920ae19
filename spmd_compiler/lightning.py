"""A strategy for Lightning's Trainer. It needs the `lightning` extra, so `import spmd_compiler` leaves it out."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from spmd_compiler import comm
from spmd_compiler.data import generators
from spmd_compiler.data.loaders import DistributedLoader, share_of
from spmd_compiler.data.loading import length_of
from spmd_compiler.data.splits import Split, failing_together, find_split
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import parse_dims, parse_mesh
from spmd_compiler.runtime import metrics, nccl
from spmd_compiler.runtime.world import join_world

__all__ = ["SpmdStrategy"]


class SpmdStrategy(DDPStrategy):
    """Data parallelism over groups of ranks, each of which splits its own samples.

    One rank of a group loads its batches, and the steps get them as `distribute_loader` yields them. Gradients, logged
    values and torchmetrics are reduced over the groups, so each sample counts once.

    Args:
        spatial: The ranks in a group, or the shape of a group's mesh. By default, all ranks form one group.
        shard: For each axis of that mesh, the dimension of the batch's largest tensor that it splits. By default, the
            last ones.
        prefetch: As for `distribute_loader`.
        **options: Those of `DDPStrategy`.

    Example:
        >>> self.net = spmd_compiler.compile(net)  # in the LightningModule
        >>> Trainer(devices=8, strategy=SpmdStrategy(spatial=2)).fit(module, loader)  # 4 groups
    """

    def __init__(
        self,
        spatial: int | Sequence[int] | None = None,
        shard: int | Sequence[int] | None = None,
        *,
        prefetch: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._spatial = None if spatial is None else parse_mesh("spatial", spatial)
        axes = len(self._spatial or [1])
        self._shard = tuple(range(-axes, 0)) if shard is None else parse_dims("shard", shard)
        if len(self._shard) != axes:
            raise SpmdError(f"shard={shard} does not suit spatial={spatial}. Give one dimension for each of its axes.")
        self._meshes: tuple[Any, DeviceMesh, DeviceMesh] | None = None  # the world, and this rank's two meshes in it
        self._prefetch, self._has_extra_batch = prefetch, False  # whether its latest is one that not every group has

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
        metrics.note_mesh(join_world().checker_of(self.mesh))
        super().setup(trainer)

    @property
    def _is_first(self) -> bool:
        return not any(self.mesh.get_coordinate() or ())

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        self._ddp_kwargs["process_group"] = self._own_meshes()[1].get_group()
        return super()._setup_model(model)

    def teardown(self) -> None:
        if self._meshes:
            self._meshes[0].default_mesh = None
        super().teardown()

    # Data

    def process_dataloader(self, dataloader: Any) -> Any:
        if isinstance(dataloader, DistributedLoader):
            raise SpmdError("SpmdStrategy distributes the loaders itself. Leave out distribute_loader.")
        deals_out = self._trainer._accelerator_connector.use_distributed_sampler
        if deals_out and self.mesh.size() < self.world_size and not share_of(dataloader):
            raise SpmdError(
                "This loader has no sampler, so Lightning cannot give each group its own samples. Choose them by the "
                "`rank` and `num_replicas` in trainer.distributed_sampler_kwargs, which count groups, and pass "
                "use_distributed_sampler=False to the Trainer."
            )
        split = find_split("SpmdStrategy", self._shard, self.mesh, self.root_device, None)
        return _GroupLoader(dataloader, split, self._prefetch, self)

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    # Reductions

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if str(reduce_op).lower() in ("mean", "avg") and torch.is_tensor(tensor) and not tensor.is_floating_point():
            tensor = tensor * 1.0  # Lightning would round the groups' mean number of samples down
        return super().reduce(metrics.whole(tensor), self._across(group), reduce_op)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        tensor, across = metrics.whole(tensor), self._across(group)
        if across is not group:
            checker = join_world().checker_of(self._own_meshes()[1])
            if not checker.check({"call": "all_gather"}, choice=str(tensor.shape)).is_unanimous:
                raise SpmdError(
                    f"all_gather gets the shape {tuple(tensor.shape)} here, but another in another group, as when the "
                    "samples do not divide among the groups. Collect them with torchmetrics.CatMetric."
                )
        return super().all_gather(tensor, across, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size if all else votes)

    def _across(self, group: Any) -> Any:
        """Return the process group with one rank of each group, in place of that of all ranks."""
        if group not in (None, dist.group.WORLD) or self._meshes is None:
            return group
        if self._has_extra_batch and self._is_evaluating_a_batch():
            raise SpmdError(
                "This step reduces over the groups, but the samples do not divide among them, and some groups have no "
                "batch left. Log with on_step=False."
            )
        return self._own_meshes()[1].get_group()

    def _is_evaluating_a_batch(self) -> bool:
        loops = self._trainer.fit_loop.epoch_loop.val_loop, self._trainer.validate_loop, self._trainer.test_loop
        return any(loop.batch_progress.current.ready > loop.batch_progress.current.completed for loop in loops)


_SAME_STEPS = "Each step averages gradients over all groups, so give every group the same number of batches."


class _GroupLoader(DistributedLoader):
    """A group's loader. It keeps the group from waiting in a collective for another that has no more batches."""

    __slots__ = ("_fewest", "_is_predicting", "_is_training", "_strategy")

    def __init__(self, loader: Any, split: Split, prefetch: bool, strategy: SpmdStrategy) -> None:
        self._strategy, trainer = strategy, strategy._trainer
        self._is_training, self._is_predicting = trainer.training, trainer.predicting
        super().__init__(loader, split, prefetch)
        lengths = comm.broadcast(comm.gather(torch.tensor([length_of(self) or 0]), dim=0)).tolist()
        self._fewest = min(lengths)
        if self._is_training and max(lengths) > self._fewest:
            raise SpmdError(f"The groups' loaders have {self._fewest} to {max(lengths)} batches. {_SAME_STEPS}")

    def __len__(self) -> int:
        _set_padding(getattr(self._loader, "sampler", None), self._is_training)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        _set_padding(getattr(self._loader, "sampler", None), self._is_training)
        batches, has_others = super().__iter__(), self._strategy.mesh.size() < self._strategy.world_size
        return map(self._noted, enumerate(_in_step(batches) if self._is_training and has_others else batches))

    def _noted(self, numbered: tuple[int, Any]) -> Any:
        strategy, sampler = self._strategy, getattr(self._loader, "batch_sampler", None)
        strategy._has_extra_batch = 0 < self._fewest <= numbered[0]
        if self._is_predicting and hasattr(sampler, "__dict__"):  # a prediction writer asks it for the batch's indices
            own = getattr(sampler, "seen_batch_indices", [])
            found = comm.broadcast(own[numbered[0] : numbered[0] + 1], mesh=strategy.mesh)
            if not strategy._is_first:
                vars(sampler)["seen_batch_indices"] = own
                own[numbered[0] :] = found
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


def _set_padding(sampler: Any, pads: bool) -> None:
    """Say whether a DistributedSampler repeats samples to fill its last round. Metrics would count those twice."""
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return
    count, groups = len(sampler.dataset), sampler.num_replicas  # type: ignore[arg-type]
    if not pads and 0 < count < groups:
        raise SpmdError(
            f"An evaluation has {count} sample(s) for {groups} groups, so some would count twice. Give it one for "
            "each group at least, or raise `spatial`."
        )
    sampler.total_size = math.ceil(count / groups) * groups if pads else count
    sampler.num_samples = len(range(sampler.rank, sampler.total_size, groups))
