import pytest
import torch

from spmd_compiler.executors.simulated import SimulatedExecutor
from spmd_compiler.options.parse import parse_options


@pytest.fixture
def executor():
    torch.compiler.reset()
    return SimulatedExecutor(parse_options({"mesh": 3, "shard": -1, "strict": True}))
