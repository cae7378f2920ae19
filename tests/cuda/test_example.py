"""The example and the README's form, as users start them."""

import functools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ranks import torchrun
from train_convnext import PRESETS, make_batch

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_convnext.py"
pytestmark = [pytest.mark.ranks, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
STEPS = 3  # a CUDA graph is warmed up in the first, recorded in the second, and replayed in the third


@functools.cache
def eager_losses():
    torch.manual_seed(0)
    model, losses = PRESETS["small"].build(), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(1, STEPS + 1):
        images, labels = make_batch(PRESETS["small"], step, torch.device("cpu"))
        (loss := F.cross_entropy(model(images), labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("ranks", "dtype", "mode"),
    [
        (2, "float32", "default"),
        (4, "bfloat16", "reduce-overhead"),
        pytest.param(2, "bfloat16", "default", marks=pytest.mark.slow),
        pytest.param(2, "bfloat16", "reduce-overhead", marks=pytest.mark.slow),
        pytest.param(4, "bfloat16", "default", marks=pytest.mark.slow),
    ],
)
def test_the_example_trains(ranks, dtype, mode):
    """Mock GPUs also assemble its Triton kernels, for an A100 or an H100. The CPU that it must equal has no TF32."""
    is_half = dtype == "bfloat16"
    flags = ["--steps", STEPS, "--mode", mode, *["--bfloat16"] * is_half]
    done = torchrun(ranks, EXAMPLE, *flags, MOCK_CUBIN="1", MOCK_SM="90" if is_half else "80", NVIDIA_TF32_OVERRIDE="0")
    assert done.returncode == 0, done.stderr[-3000:]
    assert "skipping cudagraphs" not in done.stderr
    losses = list(map(float, re.findall(r"loss (\S+)", done.stdout)))
    assert losses == pytest.approx(eager_losses(), abs=2e-2 if is_half else 1e-4)


README_FORM = """
import os, sys, torch

gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.Conv1d(2, 2, 3)).double().to(gpu)
x = torch.randn(1, 2, 4096, dtype=torch.float64).to(gpu)
wanted = model(x).detach()
model = torch.compile(model, backend="spmd", fullgraph=True, mode=sys.argv[1])
for _ in range(3):
    model.zero_grad()
    torch.testing.assert_close(y := model(x), wanted)
    y.sum().backward()
"""


@pytest.mark.parametrize("mode", [pytest.param("default", marks=pytest.mark.short), "reduce-overhead"])
def test_a_script_that_neither_makes_nor_ends_a_group(tmp_path, mode):
    (script := tmp_path / "script.py").write_text(README_FORM)
    done = torchrun(2, script, mode)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "destroy_process_group() was not called" not in done.stderr
