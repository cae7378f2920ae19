"""Run drawn programs until the time is up, and print each failure as a test to paste."""

import argparse
import collections
import dataclasses
import faulthandler
import gc
import itertools
import logging
import multiprocessing
import os
import secrets
import statistics
import sys
import textwrap
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from generator import draw, plans, real_ranks, verify
from generator.case import BREAK, RETURN
from generator.shrinking import as_comment, kind_of, shrink
from generator.verification import refusal_of

HANG = 300  # seconds for one program
SHRINKING = 60  # seconds for one failure
SYMBOLIC_EVERY = 4  # of so many programs on simulated ranks, one is traced with symbolic sizes
MAX_REFUSED = 0.03  # the share of programs that we may refuse
REFUSED_BY_CHANCE = 2  # allowed on top of the share, so that a short run does not fail by bad luck


@dataclasses.dataclass
class Outcome:
    """What became of one program: it passed, failed or was refused."""

    seed: int
    lines: int = 0
    findings: object = None
    failure: str | None = None  # as `kind_of` describes it
    refusal: str | None = None  # as `refusal_of` names it
    report: str = ""


def _error_of(case):
    """Verify a case, and return the error or None, and the result of `verify` or None."""
    faulthandler.dump_traceback_later(HANG, exit=True)
    try:
        return None, verify(case, allow_known_gathers=True)
    except Exception as error:
        return error, None
    finally:
        faulthandler.cancel_dump_traceback_later()


def examine(seed, seconds):
    """Draw and verify one program. If it fails, shrink it for up to `seconds`."""
    case = draw(seed)
    if seed % SYMBOLIC_EVERY == 0:
        case = case.but(dynamic=True)
    error, findings = _error_of(case)
    if error is None:
        return Outcome(seed, sum(line not in (BREAK, RETURN) for line in case.lines), findings)
    if refusal := refusal_of(case, error):
        return Outcome(seed, refusal=refusal)
    kind, deadline = kind_of(error), time.monotonic() + seconds

    def still_fails(smaller):
        nonlocal error
        if time.monotonic() > deadline or (other := _error_of(smaller)[0]) is None or kind_of(other) != kind:
            return False
        error = other
        return True

    test = shrink(case, still_fails).as_test(f"seed_{seed}")
    return Outcome(seed, failure=kind, report=as_comment(error) + test)


def _prepare():
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    faulthandler.enable()
    gc.freeze()  # tracing makes many objects, and each collection would walk all of torch
    gc.set_threshold(50_000)


def _work(seeds, deadline, args, outcomes):
    """Examine programs until the deadline. They run in another process, so that a crash or a hang ends only that."""
    while time.monotonic() < deadline:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare) as worker:
            for _ in range(500):  # torch's caches only grow
                has_enough = args.first and any(each.failure for each in outcomes)
                if time.monotonic() > deadline or has_enough or (seed := next(seeds, None)) is None:
                    return
                try:
                    outcomes.append(outcome := worker.submit(examine, seed, args.shrink).result())
                except BrokenProcessPool:
                    outcomes.append(Outcome(seed, failure="crash or hang"))
                    print(f"# Seed {seed} crashed or hung. To see it: scripts/soak --only {seed}\n", flush=True)
                    break
                if outcome.failure:
                    print(outcome.report, flush=True)


def summary(outcomes, seconds):
    passed = [each for each in outcomes if each.findings]
    failures = collections.Counter(each.failure for each in outcomes if each.failure)
    lines = [f"{len(outcomes)} programs in {seconds:.0f} s, of which {failures.total()} failed."]
    lines += [f"  {count} x {kind}" for kind, count in failures.most_common()]
    refusals = collections.Counter(each.refusal for each in outcomes if each.refusal)
    lines += [f"{count} x refused: {words}" for words, count in refusals.most_common()]
    if passed:
        needed, weak = plans.required(), sum(each.findings.is_weak for each in passed)
        missed = needed.difference(*(each.findings.covered for each in passed))
        known_gathers = collections.Counter(name for each in passed for name in each.findings.known_gathers)
        lines += [
            f"The median program has {statistics.median(each.lines for each in passed):g} lines, which become "
            f"{statistics.median(each.findings.ops for each in passed):g} ops with their backward.",
            f"In {weak}, a result differed, but rounding could explain any value there.",
            *(f"{count} x a known gather: {name}" for name, count in known_gathers.most_common()),
            f"{len(needed) - len(missed)} of {len(needed)} rules and exchanges ran sharded.",
        ]
        if missed:
            lines.append(textwrap.shorten(f"Missed: {'; '.join(sorted(missed))}", 1500))
    return "\n".join(lines)


def _has_few_refusals(refused, total):
    """Say whether few enough programs were refused. Such a program tests nothing, so many would hide faults."""
    limit = int(MAX_REFUSED * total) + REFUSED_BY_CHANCE
    if refused > limit:
        print(f"Too many programs were refused: {refused}, where the limit is {limit}.")
    return refused <= limit


def has_passed(outcomes):
    """Say whether a run on simulated ranks compared some program, had no failure, and only a few refusals."""
    if any(each.failure for each in outcomes) or not any(each.findings for each in outcomes):
        return False
    return _has_few_refusals(sum(bool(each.refusal) for each in outcomes), len(outcomes))


def _on_ranks(seeds, args):
    """Run the programs through Inductor on real ranks, print what failed, and return whether the run passed."""
    cases, start = {seed: real_ranks.compiled_case(seed, device=args.device) for seed in seeds}, time.monotonic()
    found = real_ranks.failures_on_ranks(cases, args.device, args.shrink, args.sizes)
    refused = [seed for seed, report in found.items() if report and report.startswith(real_ranks.REFUSED)]
    failures = {seed: report for seed, report in found.items() if report and seed not in refused}
    for seed in [*refused, *failures]:
        print(f"# Seed {seed}. {found[seed]}" if seed in refused else f"# Seed {seed}.\n{found[seed]}")
    print(f"{len(cases)} programs on real ranks in {time.monotonic() - start:.0f} s, of which {len(failures)} failed.")
    return _has_few_refusals(len(refused), len(cases)) and not failures


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=5, help="how long to run (default: 5)")
    add("--seed", type=int, default=secrets.randbelow(10**9), help="of the first program (default: a fresh one)")
    add("--only", type=int, nargs="+", metavar="SEED", help="run just these programs")
    add("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    add("--first", action="store_true", help="stop at the first failure")
    add("--shrink", type=float, default=SHRINKING, metavar="SECONDS", help=f"for each failure (default: {SHRINKING})")
    add("--show", type=int, metavar="SEED", help="print this program as a test, and run nothing")
    add("--compiled", type=int, metavar="N", help="instead, run N programs through Inductor on real ranks")
    add("--sizes", type=int, default=2, metavar="N", help="further sizes for --compiled, in one program (default: 2)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="for --compiled (default: cpu)")
    args = parser.parse_args()
    if args.show is not None:
        return print(draw(args.show).as_test(f"seed_{args.show}"))
    print(f"# Seeds from {min(args.only or [args.seed])}.\n", flush=True)
    if args.compiled is not None:
        sys.exit(not _on_ranks(args.only or range(args.seed, args.seed + args.compiled), args))
    seeds, start, outcomes = iter(args.only or itertools.count(args.seed)), time.monotonic(), []
    with ThreadPoolExecutor(args.jobs) as pool:
        for job in [pool.submit(_work, seeds, start + 60 * args.minutes, args, outcomes) for _ in range(args.jobs)]:
            job.result()
    print(summary(outcomes, time.monotonic() - start))
    sys.exit(not has_passed(outcomes))
