"""Each recipe prints and writes on several ranks what it does in one eager process. They need the `recipes` extra."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from ranks import launch

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
LIBRARIES = {
    "monai_segmentation": "monai",
    "weather_rollout": "zarr",
    "wan_decode": "diffusers",
    "neural_operator": "neuralop",
    "with_lightning": "lightning",
    "with_accelerate": "accelerate",
}
PORTS = "monai_segmentation", "weather_rollout", "with_lightning", "with_accelerate"
WITHOUT_DYNAMO = {"TORCH_COMPILE_DISABLE": "1"}
in_both_modes = pytest.mark.parametrize("mode", [WITHOUT_DYNAMO, {}], ids=["op_by_op", "compiled_recipe"])


def script_of(name):
    if not find_spec(LIBRARIES[name]):
        pytest.skip("run scripts/setup test,recipes")
    return RECIPES / f"{name}.py"


def original_of(name):
    """The one-process script that a recipe's comments describe, and the number of lines that it has changed."""
    change = r"^( *)# (?:new|was: (.*))\n.*\n"
    return re.subn(change, lambda found: f"{found[1]}{found[2] or ''}\n", script_of(name).read_text(), flags=re.M)


def figures(log):
    names = "loss|roughness|dice|error|images"
    return [float(number) for number in re.findall(rf"^(?:{names}) (\S+)$", log, re.MULTILINE)]


def with_python(script, *arguments, mode=WITHOUT_DYNAMO):
    environment = os.environ | mode | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(RECIPES)}
    command = [sys.executable, script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return figures(done.stdout)


def in_one_process(name, folder, *arguments):
    (script := folder / "original.py").write_text(original_of(name)[0])
    expected = with_python(script, *arguments)
    assert len(set(expected)) >= 4
    return pytest.approx(expected, rel=1e-4)


def on_ranks(script, count, folder, *arguments, mode=WITHOUT_DYNAMO):
    settings = {"CUDA_VISIBLE_DEVICES": "", "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
    settings |= mode | {"LOCAL_WORLD_SIZE": str(count)}
    return launch(script, count, folder, *map(str, arguments), environment=lambda _: settings)


def printed_by(ranks):
    """What the first rank has printed. Any other prints the same, or nothing."""
    for rank in ranks:
        assert rank.exit_code == 0, rank.log[-3000:]
        assert figures(rank.log) in ([], figures(ranks[0].log))
    return figures(ranks[0].log)


@pytest.mark.parametrize("name", PORTS)
def test_a_port_changes_four_lines_at_most(name):
    original, changed = original_of(name)
    assert changed <= 4 and "spmd_compiler" not in original


@pytest.mark.slow
@pytest.mark.ranks
class TestBesideOneProcess:
    @in_both_modes
    @pytest.mark.parametrize(("name", "count"), [("wan_decode", 2), ("neural_operator", 2), ("with_accelerate", 4)])
    def test_figures(self, name, count, mode, tmp_path):
        assert printed_by(on_ranks(script_of(name), count, tmp_path, mode=mode)) == in_one_process(name, tmp_path)

    @in_both_modes
    def test_monai_from_scans_to_masks(self, mode, tmp_path):
        import nibabel

        script, folders = script_of("monai_segmentation"), [tmp_path / each for each in ("one", "ours")]
        expected = in_one_process("monai_segmentation", tmp_path, "--folder", folders[0], "--epochs", 3)
        got = with_python(script, "--folder", folders[1], "--epochs", 1)
        got += printed_by(on_ranks(script, 2, tmp_path, "--folder", folders[1], "--epochs", 3, mode=mode))
        assert got == expected
        for name in ("image4", "image5"):
            want, mask = (nibabel.load(folder / f"{name}_mask.nii.gz") for folder in folders)
            assert (mask.affine == nibabel.load(folders[1] / f"{name}.nii.gz").affine).all()
            assert (mask.get_fdata() == want.get_fdata()).all() and len(set(mask.get_fdata().flat)) == 3
        torch.testing.assert_close(*(torch.load(folder / "checkpoint.pt")["model"] for folder in folders))

    @in_both_modes
    def test_weather_from_store_to_store(self, mode, tmp_path):
        import zarr

        script, folders = script_of("weather_rollout"), [tmp_path / each for each in ("one", "alone", "ranks")]
        expected = in_one_process("weather_rollout", tmp_path, "--folder", folders[0])
        assert with_python(script, "--folder", folders[1]) == expected
        assert printed_by(on_ranks(script, 4, tmp_path, "--folder", folders[2], mode=mode)) == expected
        want, *forecasts = (zarr.open_array(folder / "forecast.zarr")[...] for folder in folders)
        torch.testing.assert_close(forecasts, [want, want])
        assert want.all()

    @in_both_modes
    def test_lightning_on_two_groups(self, mode, tmp_path):
        script, folders = script_of("with_lightning"), [tmp_path / each for each in ("one", "ours")]
        expected = in_one_process("with_lightning", tmp_path, "--folder", folders[0], "--epochs", 4)
        got = printed_by(on_ranks(script, 4, tmp_path, "--folder", folders[1], "--epochs", 2, mode=mode))
        got += with_python(script, "--folder", folders[1], "--epochs", 4)  # Lightning starts the ranks
        assert got == expected
        torch.testing.assert_close(*(torch.load(folder / "last.ckpt")["state_dict"] for folder in folders))

    def test_other_samples_on_each_rank_are_refused(self, tmp_path):
        text = script_of("with_accelerate").read_text()
        mistaken = re.sub(r"spmd_compiler.distribute_loader.*", "accelerator.prepare(loader):", text)
        (script := tmp_path / "mistaken.py").write_text(mistaken)
        for rank in on_ranks(script, 2, tmp_path):
            assert "Ranks pass different data" in rank.log and "distribute_loader" in rank.log
            assert not figures(rank.log)
