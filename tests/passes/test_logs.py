"""What planning writes to Python's logging, and to torch's structured trace."""

import logging
import os
import subprocess
import sys
import unittest

import pytest
import torch.nn.functional as F
from harness import tensor, traced

from spmd_compiler.options.parse import Options
from spmd_compiler.planner import pass_runner
from spmd_compiler.planner.pipeline import PASSES, Planner
from spmd_compiler.planner.rank_pipeline import RANK_PASSES, rank_program

SCRIPT = """
import torch, spmd_compiler
model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Conv1d(2, 2, 3))
spmd_compiler.explain(model, torch.ones(1, 2, 64), mesh=2, shard=-1, halo_depth=1)
"""


def plan_and_lower():
    joint = traced(lambda x, weight: F.conv1d(x.sin(), weight).sum(), tensor(1, 2, 64), tensor(2, 2, 3))
    rank_program(Planner(*joint, Options()).partition((2,)), (0,))


def test_planning_and_each_pass_of_the_chosen_split_are_timed():
    with unittest.TestCase().assertLogs("spmd_compiler.planner", logging.DEBUG) as logs:
        plan_and_lower()
    first_words = {
        level: [each.getMessage().split()[0] for each in logs.records if each.levelno == level]
        for level in (logging.INFO, logging.DEBUG)
    }
    assert first_words == {logging.INFO: ["Choosing", "Planning"], logging.DEBUG: [*PASSES, *RANK_PASSES]}


def test_no_graph_is_printed_while_the_trace_is_off(monkeypatch):
    monkeypatch.setattr(pass_runner, "format_graph", lambda _: pytest.fail("a graph was printed"))
    plan_and_lower()


def test_torchs_environment_variables_show_the_times_and_the_graphs(tmp_path):
    env = os.environ | {"TORCH_TRACE": str(tmp_path), "TORCH_LOGS": "+spmd_compiler.planner"}
    run = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True, check=True)
    assert "Planning a graph of" in run.stderr and "merge_rounds took" in run.stderr
    trace = "".join(file.read_text() for file in tmp_path.iterdir())
    assert all(f'"spmd_after_{name}"' in trace for name in PASSES)
    before, after = trace.split('"spmd_after_insert_collectives"', 1)
    assert "= halo_exchange(" not in before
    assert "= halo_exchange(tanh)  float32[1, 2, 64] Halo(2)" in after
