"""`compile_ahead`, with which one process compiles what all ranks of a job will run."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.parse import parse_mesh, parse_options
from spmd_compiler.runtime.world import is_distributed
from spmd_compiler.torch_private import distributed

EVERY_RANK_UP_TO = 8


def compile_ahead(step: Callable[[], object], mesh: int | Sequence[int]) -> bytes:
    """Compile a job's programs in this process, which needs no launcher and no other ranks.

    `step` is called as each rank in turn, on a process group that drops all messages. So its results mean nothing, and
    it should save none. Of more than 8 ranks, only the first, the second and the last on each axis take a turn. The
    others will plan as they start, and find the second's program.

    Args:
        step: Builds and compiles the model as the job does, and runs it on inputs of the job's sizes and types.
        mesh: The job's number of ranks, or the shape of its mesh.

    Returns:
        What `torch.compiler.save_cache_artifacts` gives. Each rank passes it to `torch.compiler.load_cache_artifacts`.

    Example:
        >>> def step():
        ...     spmd_compiler.compile(torch.nn.Conv2d(3, 8, 3))(torch.randn(1, 3, 64, 256)).mean().backward()
        >>> pathlib.Path("programs.bin").write_bytes(spmd_compiler.compile_ahead(step, mesh=8))
    """
    if not callable(step):
        raise SpmdError(f"compile_ahead takes a function that runs one step, not {type(step).__name__}.")
    shape = parse_options({"mesh": parse_mesh("ranks", mesh)}).mesh_shape(0)
    if is_distributed():
        raise SpmdError("compile_ahead plays each rank itself. Run it with plain python, and with no process group.")
    for rank in _distinct_ranks(shape):
        torch.compiler.reset()  # each rank starts with no knowledge of which sizes vary
        with distributed.fake_world(rank, math.prod(shape)):
            step()
    if (artifacts := torch.compiler.save_cache_artifacts()) is None:
        raise SpmdError("The step has compiled nothing to save. Call a compiled model in it, with torch's caches on.")
    return artifacts[0]


def _distinct_ranks(shape: tuple[int, ...]) -> list[int]:
    if math.prod(shape) <= EVERY_RANK_UP_TO:
        return list(range(math.prod(shape)))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    coordinates = itertools.product(*(sorted({0, min(1, size - 1), size - 1}) for size in shape))
    return [sum(at * stride for at, stride in zip(each, strides)) for each in coordinates]
