"""Runs drawn programs through Inductor on real ranks, or on mock GPUs under `tests/mock_cuda/run`."""

import functools
import math
import os
import re
import tempfile
import time
import warnings

import torch
import torch.distributed as dist
from ranks import Scenarios, launch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import spmd_compiler
from generator import Case, draw
from generator.oracle import assert_equal
from generator.running import example_arguments, run_step
from generator.shrinking import as_comment, kind_of, shrink
from generator.sizes import at_other_sizes
from generator.verification import keywords_of, refusal_of, stance_of, within_budget
from spmd_compiler.local import storage_types

SECONDS = 400  # for each program
UNTRACEABLE = re.compile(r"prims\.(collapse_view|split_dim|squeeze|real|imag|view_of)\(")  # drawn only op by op
REFUSED = "It is refused"


def compiled_case(seed, max_ranks=4, device="cpu"):
    """Draw a case that can be compiled. It takes eager mode's random numbers, since ours have no eager oracle."""
    case = draw(seed, max_ranks)
    ends_the_gpu = device != "cpu" and "IndexError" in case.source  # with an assertion, in eager mode too
    # Several NaNs in a window are a tie, which shows in the index and the gradient.
    has_tie = "holes" in str(case.tensors) and "max_pool" in case.source and (case.order or "indices" in case.source)
    if math.prod(case.mesh) == 1 or UNTRACEABLE.search(case.source) or ends_the_gpu or has_tie:
        return compiled_case(f"{seed}'", max_ranks, device)
    return case.but(own_random=False, mode="compile" if case.mode == "ops" else case.mode)


def verify_here(case, device="cpu"):
    """Verify a case on this rank, and return None or our refusal. Every rank of the case's mesh must call this."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*cannot be compiled with symbolic sizes")
        try:
            got = within_budget(case, functools.partial(_run, case, device))
            assert_equal(case, got, run_step(case, device=device), device)
        except Exception as error:
            if refusal := refusal_of(case, error):
                return f"{REFUSED}: {refusal}"
            raise


def _report_at_sizes(case, device, seconds, sizes):
    """Report on the case with fixed sizes, and then with symbolic ones, at its own size and at up to `sizes` others."""
    others = [case, *at_other_sizes(case, sizes)] if sizes else []
    reports = (_report(each, device, seconds) for each in (case, *(each.but(dynamic=True) for each in others)))
    return next(filter(None, reports), None)


def _report(case, device, seconds):
    """Return None, a refusal, or the failure as a test, which all ranks shrink together for up to `seconds`."""
    deadline = time.monotonic() + seconds

    def attempt(case):
        try:
            outcome = None, verify_here(case, device)
        except Exception as error:
            outcome = kind_of(error), as_comment(error)
        outcomes = [None] * dist.get_world_size()
        try:
            dist.all_gather_object(outcomes, (*outcome, time.monotonic() > deadline))
        except RuntimeError as error:
            if str(outcome[1]).startswith(REFUSED):  # an error in mid-step closes the connections
                return None, f"{outcome[1]}. The ranks are out of step.", True
            raise RuntimeError(f"The ranks are out of step after:\n{outcome[1]}{case.as_test('last')}") from error
        return next((each for each in outcomes if each[0]), outcomes[0])

    kind, text, is_late = attempt(case)

    def still_fails(smaller):
        nonlocal text, is_late
        if is_late or smaller.mesh != case.mesh:
            return False
        other, said, is_late = attempt(smaller)
        text = said if other == kind else text
        return other == kind

    if kind is None:
        return text
    test = shrink(case, still_fails).as_test("on_real_ranks")
    return text + test


def _run(case, device, budget):
    torch.compiler.reset()
    keywords = keywords_of(case) | {"memory_budget": budget, "timeout": 60}
    mesh = init_device_mesh(torch.device(device).type, case.mesh) if case.dtensors else None

    def wrap(module):
        if case.sharded_weights:
            spmd_compiler.shard_weights(module, *example_arguments(case, device, place), **keywords)
        elif case.mode == "graph":
            return torch.compile(module, backend="spmd", dynamic=case.dynamic or None, options=keywords)
        return spmd_compiler.compile(module, dynamic=case.dynamic or None, **keywords)

    def place(x):
        if not case.dtensors or x.ndim < max(-dim for dim in case.shard or [-len(case.mesh)]):
            return x
        placements = [Shard(x.ndim + dim) for dim in case.shard or range(-len(case.mesh), 0)]
        return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim).redistribute(placements=placements)

    try:
        with stance_of(case):
            return run_step(case, wrap, device, place, _full_tensor)
    except RuntimeError as error:
        raise getattr(error, "inner_exception", error) from error


def _full_tensor(x):
    if not isinstance(x, DTensor):
        return x
    wide = storage_types.WIDER.get(x.dtype, torch.int64 if x.dtype == torch.int16 else x.dtype)  # for the backends
    return x.to(wide).full_tensor().to(x.dtype)


def _worst(ranks, scenario):
    """Return the ranks' report of a scenario. A rank's death comes first, as the others' errors follow from it."""
    for number, rank in enumerate(ranks):
        if scenario not in rank.outcomes:
            return f"Rank {number} died or hung, with the code {rank.exit_code}:\n{rank.log[-2000:]}"
    outcomes = [rank.outcomes[scenario] for rank in ranks]
    return next((each["error"] for each in outcomes if "error" in each), outcomes[0].get("value"))


def failures_on_ranks(cases, device="cpu", shrinking=0, sizes=0):
    """Run the named cases on real ranks. Return for each None if it passed, or else its failure or refusal as text.

    Cases with the same number of ranks share a launch.
    """
    found, pending = {}, dict(cases)
    while pending:
        count = math.prod(next(iter(pending.values())).mesh)
        batch = {name: repr(case) for name, case in pending.items() if math.prod(case.mesh) == count}
        with tempfile.TemporaryDirectory() as folder:
            settings = {"CASES": repr(list(batch.values())), "DEVICE": device, "SHRINKING": str(shrinking)}
            settings["SIZES"] = str(sizes)
            limit = (SECONDS * (1 + sizes) + shrinking) * len(batch)
            ranks = launch(__file__, count, folder, timeout=limit, environment=lambda _: settings)  # noqa: B023
        for number, name in enumerate(batch):
            found[name] = _worst(ranks, str(number))
            del pending[name]
            if found[name] and any(sign in found[name] for sign in ("died or hung", "out of step")):
                break  # the others get a new launch
    return found


if __name__ == "__main__":
    gpus = 0 if os.environ["DEVICE"] == "cpu" else torch.cuda.device_count()
    device = f"cuda:{int(os.environ['RANK']) % gpus}" if gpus else "cpu"
    if gpus:
        torch.cuda.set_device(device)
    cases = [eval(text, {"Case": Case}) for text in eval(os.environ["CASES"])]
    settings = device, float(os.environ["SHRINKING"]), int(os.environ["SIZES"])
    scenarios = {str(number): functools.partial(_report_at_sizes, case, *settings) for number, case in enumerate(cases)}
    Scenarios(scenarios).main("cuda:nccl,cpu:gloo" if gpus else "gloo")
