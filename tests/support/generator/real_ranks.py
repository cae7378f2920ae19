"""Runs drawn programs through Inductor on real ranks, or on mock GPUs under `tests/mock_cuda/run`."""

import math
import os
import tempfile
import warnings

import torch
from ranks import Scenarios, launch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import spmd_compiler
from generator import Case, draw
from generator.case import run_step
from generator.oracle import assert_equal
from generator.verdicts import is_excused, keywords_of, stance_of
from spmd_compiler.errors import OverBudget

SECONDS = 400  # for each program
EXCUSED = "It raises an error, as it does under plain torch.compile."


def compiled_case(seed, max_ranks=4):
    """Our own random numbers have no eager oracle, and op by op nothing is compiled."""
    case = draw(seed, max_ranks)
    return case.but(own_draws=False, mode="compile" if case.mode == "ops" else case.mode)


def verify_here(case, device="cpu"):
    """Every rank calls this. The world must have as many as the case's mesh."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            got = _within_budget(case, device)
        except RuntimeError as error:
            if is_excused(case, error, "inductor", device):
                return EXCUSED
            raise
        assert_equal(case, got, run_step(case, device=device), device)


def _within_budget(case, device):
    try:
        return _run(case, device, case.budget and 1)
    except OverBudget as error:
        return _run(case, device, int(error.least * case.budget))


def _run(case, device, budget):
    torch.compiler.reset()
    keywords = keywords_of(case) | {"memory_budget": budget, "timeout": 60}
    mesh = init_device_mesh(torch.device(device).type, case.mesh) if case.dtensors else None

    def wrap(module):
        if case.mode == "graph":
            return torch.compile(module, backend="spmd", options=keywords)
        return spmd_compiler.compile(module, **keywords)

    def place(x):
        if not case.dtensors or x.ndim < max(-dim for dim in case.shard or [-len(case.mesh)]):
            return x
        placements = [Shard(x.ndim + dim) for dim in case.shard or range(-len(case.mesh), 0)]
        return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim).redistribute(placements=placements)

    try:
        with stance_of(case):
            return run_step(case, wrap, device, place, lambda x: x.full_tensor() if isinstance(x, DTensor) else x)
    except RuntimeError as error:
        raise getattr(error, "inner_exception", error) from error


def failures_on_ranks(cases, device="cpu"):
    """For each of `cases`, by name, its error, `EXCUSED` or None. Those with as many ranks share a launch."""
    found, pending = {}, dict(cases)
    while pending:
        count = math.prod(next(iter(pending.values())).mesh)
        batch = {name: repr(case) for name, case in pending.items() if math.prod(case.mesh) == count}
        with tempfile.TemporaryDirectory() as folder:
            settings = {"CASES": repr(list(batch.values())), "DEVICE": device}
            ranks = launch(__file__, count, folder, timeout=SECONDS * len(batch), environment=lambda _: settings)  # noqa: B023
        for number, name in enumerate(batch):
            outcomes = [
                rank.outcomes.get(str(number), {"error": f"It died or hung:\n{rank.log[-2000:]}"}) for rank in ranks
            ]
            found[name] = next((each["error"] for each in outcomes if "error" in each), outcomes[0].get("value"))
            del pending[name]
            if found[name] and any(sign in found[name] for sign in ("died or hung", "out of step")):
                break  # the others get a new launch
    return found


if __name__ == "__main__":
    device = "cpu" if os.environ["DEVICE"] == "cpu" else f"cuda:{os.environ['RANK']}"
    if device != "cpu":
        torch.cuda.set_device(device)
    cases = [eval(text, {"Case": Case}) for text in eval(os.environ["CASES"])]
    scenarios = {str(number): lambda case=case: verify_here(case, device) for number, case in enumerate(cases)}
    Scenarios(scenarios).main("gloo" if device == "cpu" else "cuda:nccl,cpu:gloo")
