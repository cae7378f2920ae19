"""Arguments as people type them, and figures that no machine has."""

import dataclasses
import json
import math

import pytest
import torch

from spmd_compiler import SpmdError, explain
from spmd_compiler.cli import command, spelling
from spmd_compiler.cli.model_file import parse_input
from spmd_compiler.options.byte_sizes import parse_size
from spmd_compiler.options.machines import parse_machine
from spmd_compiler.options.parse import parse_optimizer
from spmd_compiler.plans.page import render_page
from spmd_compiler.plans.report import render_json


@pytest.mark.parametrize(
    "text",
    [
        "1X3X8",
        "(1, 3, 8)",
        "[1,3,8]",
        "1\u00d73\u00d78",
        " 1 3  8 ",
        "1 x 3 x 8",
        "1*3*8",
        "torch.Size([1, 3, 8])",
        "(1,3,8,)",
    ],
)
def test_shapes(text):
    assert parse_input(text).shape == (1, 3, 8)


def test_types():
    spellings = {
        torch.float32: ["FP32", " f32", "float", "np.float32"],
        torch.bfloat16: ["bf16", "BFloat16", "torch.bfloat16"],
        torch.float16: ["Float16", "half", "fp16"],
        torch.int64: ["Long", "i64"],
        torch.uint16: ["U16"],
        torch.float8_e5m2: ["FP8_E5M2"],
    }
    for dtype, names in spellings.items():
        assert {parse_input(f"(2, 3):{name}").dtype for name in names} == {dtype}


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (["--mesh", "2X2", "--shard", "(-2, -1)"], ["--mesh=2x2", "--shard=-2,-1"]),
        (["--mesh", "2", "2", "--shard", "-2,", "-1"], ["--mesh=2x2", "--shard=-2,-1"]),
        (["--fit", "40", "GiB", "--memory-budget=1", "g"], ["--fit=40 GiB", "--memory-budget=1 g"]),
        (["--machine", "NVIDIA", "A100", "80", "GB", "PCIe"], ["--machine=NVIDIA A100 80 GB PCIe"]),
        (["--machine", "RTX", "4090", "--fit", "1G"], ["--machine=RTX 4090", "--fit=1G"]),
        (["--input", "1x3x8", "1x8:long"], ["--input=1x3x8", "--input=1x8:long"]),
        (["--Format", "JSON", "--optimizer", "AdamW"], ["--format=json", "--optimizer=adam"]),
        (["--after", "Insert-Collectives", "--memory_budget=1G"], ["--after=insert_collectives", "--memory-budget=1G"]),
    ],
)
def test_flags(typed, clean):
    parser = command._parser()
    assert parser.parse_args(spelling.tidy_arguments([*typed, "model.py"])) == parser.parse_args([*clean, "model.py"])


def test_an_empty_limit_is_refused(capsys):
    assert command.main(["model.py", "--fit", ""]) == 1
    assert "--fit='' must be" in capsys.readouterr().err


def test_machines_and_sizes():
    clean = parse_machine({"preset": "infiniband", "link_bandwidth": 5e9, "memory": 1 << 29})
    assert parse_machine(spelling.machine("InfiniBand, Link-Bandwidth = 5E9, MEMORY=.5 gib")) == clean
    assert parse_machine(" NVLink") == parse_machine("nvlink")
    assert parse_size("size", "1_000 bytes") == 1000


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_input, "3x1,024", "ambiguous.*thousands"),
        (parse_input, "1,024", "ambiguous.*thousands"),
        (parse_input, "3:fp8", "ambiguous.*e5m2"),
        (parse_input, "(-1, 3)", "negative"),
        (parse_input, "(1, 3]", "not a list"),
        (spelling.machine, "cpu,nvlink", "both 'cpu' and 'nvlink'"),
        (parse_optimizer, "SGD", "ambiguous.*momentum"),
        (lambda text: parse_size("size", text), "1,5GB", "ambiguous"),
        (parse_machine, {"flops": 1, "FLOPS": 2}, "flops is given twice"),
        (parse_machine, {"latency": 1e308}, "latency=.*overflow"),
        (parse_machine, {"link_bandwidth": 5e-324}, "link_bandwidth=.*overflow"),
        (parse_machine, {"flops": 10**400}, "flops=.*positive number"),
    ],
)
def test_refusals_say_why(parse, text, message):
    with pytest.raises(SpmdError, match=message):
        parse(text)


@pytest.mark.parametrize(("rate", "latency"), [(1.1e-30, 1e30), (1.7e308, 0)])
def test_the_most_extreme_machines_give_finite_plans(rate, latency):
    rates = dict.fromkeys(("flops", "memory_bandwidth", "link_bandwidth"), rate)
    machine = rates | {"latency": latency, "memory": "1e99PiB"}
    plan = explain(torch.nn.Conv2d(2, 3, 3), torch.ones(1, 2, 8, 64), mesh=4, machine=machine)
    assert math.isfinite(plan.compute_seconds + plan.communication_seconds + plan.balance)
    broken = dataclasses.replace(plan, compute_seconds=math.inf, balance=math.nan)
    fields = json.loads(render_json(broken, {"check": {"errors": {"output": math.inf}}}))
    assert fields["compute_seconds"] is fields["balance"] is fields["check"]["errors"]["output"] is None
    assert "inf s computing" in str(broken) and "inf s computing" in render_page(broken, broken.nodes, "", {})


@pytest.mark.parametrize(
    ("typed", "name", "gibibytes"),
    [
        ("a100", "a100", 80),
        ("A100-80GB", "a100", 80),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb", 40),
        ("a100_40g_cluster", "a100-40gb-cluster", 40),
        ("A100 80GB PCIe", "a100-pcie", 80),
        ("NVIDIA H100 80GB HBM3", "h100", 80),
        ("H200 SXM 141GB", "h200", 141),
        ("Tesla V100-SXM2-32GB", "v100-32gb", 32),
        ("A10G", "a10g", 22.5),
        ("a10", "a10", 22.5),
        ("L40S", "l40s", 45),
        ("GeForce RTX 4090", "rtx-4090", 24),
        ("a6000", "rtx-a6000", 48),
        ("b200", "b200", 180),
    ],
)
def test_gpus_by_name(typed, name, gibibytes):
    machine = parse_machine(spelling.machine(typed))
    assert (machine.name, machine.memory, machine.has_gpus) == (name, gibibytes * 2**30, True)
    assert bool(machine.ranks_per_node) == name.endswith("cluster") and parse_machine(name) == machine


def test_a_gpu_without_tf32_is_still_fast_in_half_precision():
    v100 = parse_machine("v100")
    assert v100.rate(torch.float16, False) > 5 * v100.rate(torch.float32, True)
    assert parse_machine({"preset": "v100", "flops": 1e12}).rate(torch.float16, False) == 2e12
