"""Each recipe prints on two ranks what it prints in one eager process. They need the `recipes` extra."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from ranks import launch

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
LIBRARIES = {
    "monai_segmentation": "monai",
    "wan_decode": "diffusers",
    "neural_operator": "neuralop",
    "with_lightning": "lightning",
    "with_accelerate": "accelerate",
}
ON_CPUS = {"CUDA_VISIBLE_DEVICES": "", "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
WITHOUT_DYNAMO = {"TORCH_COMPILE_DISABLE": "1"}

pytestmark = [pytest.mark.slow, pytest.mark.ranks]


def script_of(name):
    if not find_spec(LIBRARIES[name]):
        pytest.skip("run scripts/setup test,recipes")
    return RECIPES / f"{name}.py"


def figures(log):
    return [float(number) for number in re.findall(r"^(?:loss|roughness) (\S+)$", log, re.MULTILINE)]


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("mode", [WITHOUT_DYNAMO, {}], ids=["op_by_op", "compiled_recipe"])
def test_two_ranks_equal_one_process(name, mode, tmp_path):
    script, environment = script_of(name), os.environ | WITHOUT_DYNAMO | {"CUDA_VISIBLE_DEVICES": ""}
    alone = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    expected = figures(alone.stdout)
    assert len(set(expected)) >= 4, alone.stderr[-3000:]
    for rank in launch(script, 2, tmp_path, environment=lambda _: ON_CPUS | mode):
        assert rank.exit_code == 0, rank.log[-3000:]
        assert figures(rank.log) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "remedy"),
    [
        ("with_lightning", "use_distributed_sampler=False,", "", "use_distributed_sampler=False"),
        ("with_accelerate", "in loader:", "in accelerator.prepare(loader):", "do not prepare the loader"),
    ],
)
def test_the_default_of_other_samples_on_each_rank_is_refused(name, right, wrong, remedy, tmp_path):
    (script := tmp_path / "mistaken.py").write_text(script_of(name).read_text().replace(right, wrong))
    for rank in launch(script, 2, tmp_path, environment=lambda _: ON_CPUS | WITHOUT_DYNAMO):
        assert "Ranks pass different data" in rank.log and remedy in rank.log and not figures(rank.log)
