"""`spmd-dump-graph`: print the plan for a model, for any number of ranks, without running it."""

import argparse
import contextlib
import dataclasses
import functools
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from spmd_compiler.cli import fitting, importing, model_file, spelling
from spmd_compiler.cli.subject import Subject
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.byte_sizes import parse_size
from spmd_compiler.options.machines import FIGURES, PRESETS
from spmd_compiler.options.parse import OPTIMIZER_STATES, WEIGHTS, Options, parse_optimizer
from spmd_compiler.planner.pipeline import PASSES
from spmd_compiler.planner.rank_pipeline import RANK_PASSES
from spmd_compiler.plans import report
from spmd_compiler.plans.explanation import planning_options
from spmd_compiler.plans.page import render_page
from spmd_compiler.plans.report import Plan
from spmd_compiler.torch_private import dynamo

FORMATS = ("table", "json", "html")


def _reading(parse: Callable[..., Any], *choices: Sequence[str]) -> Callable[[str], Any]:
    """Adapt a parser for argparse, which shows the message of its own type of error only."""

    def read(text: str) -> Any:
        try:
            return parse(text, *choices)
        except SpmdError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="spmd-dump-graph", description=__doc__)
    integers, machine = _reading(spelling.integers), _reading(spelling.machine)
    add = parser.add_argument_group("the model").add_argument
    add(
        "file", metavar="FILE[:EXPR]", help="a Python file or module with `model` and `example_inputs`; EXPR as --model"
    )
    add("--model", metavar="EXPR", help="builds the model from the file's names, in place of `model`")
    add("--input", action="append", default=[], metavar="SHAPE[:DTYPE]", help="such as 7x3x512x1024; one for each")
    add = parser.add_argument_group("the plan").add_argument
    add("--ranks", type=int, metavar="N", help="the number of ranks, in a mesh that is chosen by cost (default: 2)")
    add("--mesh", type=integers, metavar="2x2", help="the mesh's shape")
    add("--shard", type=integers, metavar="DIMS", help="the dimension for each axis, as in --shard=-2,-1")
    add(
        "--machine",
        type=machine,
        help=f"{', '.join(PRESETS)} or a GPU, and own figures: nvlink,{'=N,'.join(FIGURES)}=N",
    )
    add("--memory-budget", metavar="SIZE", help="recompute in the backward until a rank needs no more")
    add("--gradient-dtype", metavar="TYPE", help="bfloat16, to sum the weights' gradients in half the bytes")
    add("--halo-depth", type=int, metavar="N", help="let one exchange serve up to N layers (default: as many as pay)")
    add("--dtensors", action="store_true", help="keep inputs and outputs sharded, as spmd_compiler.compile does")
    add("--weights", default="replicated", metavar="|".join(WEIGHTS), help="sharded: as after shard_weights")
    add("--fit", metavar="SIZE", help="find the fewest ranks that need at most this each, such as 40GiB")
    add(
        "--optimizer",
        type=_reading(parse_optimizer),
        choices=OPTIMIZER_STATES,
        help="whose state and update the peaks count (default: none, but adam for --fit)",
    )
    add("--no-grad", action="store_true", help="plan inference, with no backward")
    add = parser.add_argument_group("the output").add_argument
    add("--format", type=_reading(spelling.choice, FORMATS), choices=FORMATS, default="table")
    add("--summary", action="store_true", help="leave out the nodes")
    add("--filter", metavar="TEXT", help="only nodes with this in their name, op, module, source or placements")
    add(
        "--after",
        type=_reading(spelling.choice, PASSES + RANK_PASSES),
        metavar="PASS",
        help=f"the nodes after {', '.join(PASSES + RANK_PASSES)}",
    )
    add("--rank", type=int, metavar="R", help="the nodes of this rank's local graph")
    add("--halos", action="store_true", help="halo sizes in closed form, in place of the nodes")
    add("--strict", action="store_true", help="exit with status 1 if any op falls back")
    add("--check", action="store_true", help="compare simulated ranks with one eager process; uses real tensors")
    add("--traceback", action="store_true", help="show where an error came from")
    return parser


def _options(args: argparse.Namespace) -> Options:
    if args.mesh and args.ranks not in (None, math.prod(args.mesh)):
        raise SpmdError(f"--mesh has {math.prod(args.mesh)} ranks, but --ranks is {args.ranks}. Give only one of them.")
    if args.fit and (args.mesh or args.ranks is not None):
        raise SpmdError("--fit chooses the mesh. Leave out --ranks and --mesh.")
    if args.no_grad and args.optimizer not in (None, "none"):
        raise SpmdError(f"--no-grad leaves nothing for --optimizer {args.optimizer} to train. Give only one of them.")
    if args.rank is not None and args.after in PASSES:
        raise SpmdError(f"After {args.after}, the graph is the same on every rank. Leave out --rank or --after.")
    given = {"mesh": args.ranks if args.mesh is None else args.mesh, "shard": args.shard, "machine": args.machine}
    if args.fit and args.machine is None:
        given["machine"] = fitting.MACHINE
    given |= {"gradient_dtype": args.gradient_dtype, "halo_depth": args.halo_depth}
    options = planning_options(given | {"memory_budget": args.memory_budget}, args.dtensors, args.weights)
    if not args.fit:
        options.mesh_shape(2)  # refuses an absurd mesh before any tracing
    return options


def _dump(args: argparse.Namespace) -> None:
    limit, options = None if args.fit is None else parse_size("--fit", args.fit), _options(args)
    source, expression = importing.split_source(args.file, args.model)
    notes: dict[str, str] = {}
    extra: dict[str, Any] = {}
    with _printing_to_stderr(), torch.set_grad_enabled(not args.no_grad):
        subject = Subject(functools.partial(model_file.load, source, expression, args.input), options, bool(limit))
        if limit:
            plan, extra["fit"], notes = fitting.fit(subject, limit, args.optimizer, args.machine is not None)
        else:
            plan = subject.plan(args.optimizer or "none")
        if args.check:
            errors = subject.check(plan)
            extra["check"] = {"errors": errors}
            notes["check"] = f"{len(errors)} results equal one process; the largest error is {max(errors.values()):.0e}"
        shown = plan
        if args.after or args.rank is not None:
            shown = dataclasses.replace(plan, nodes=subject.nodes_after(args.after or "localize", args.rank or 0))
    shown = report.filtered(shown, args.filter) if args.filter else shown
    if args.format == "html":
        print(
            render_page(plan, shown.nodes, " ".join(filter(None, [Path(source).name, expression])), notes), flush=True
        )
    else:
        print(_render(shown, args, notes, extra), flush=True)
    if args.strict and plan.fallbacks:
        raise SpmdError("\n".join(["--strict forbids these fallbacks:", *dict.fromkeys(map(str, plan.fallbacks))]))


def _render(plan: Plan, args: argparse.Namespace, notes: dict[str, str], extra: dict[str, Any]) -> str:
    if args.format == "json":
        return report.render_json(dataclasses.replace(plan, nodes=()) if args.summary else plan, extra)
    summary = report.render_summary(plan, notes)
    if args.halos:
        return f"{summary}\n\n{report.render_halos(plan)}"
    return summary if args.summary else f"{summary}\n\n{report.render_nodes(plan, only_listed=bool(args.filter))}"


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Send all that the user's code prints to stderr, also from C or a child process, to keep it out of the dump."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(spelling.tidy_arguments(sys.argv[1:] if argv is None else argv))
    try:
        logging.disable(logging.NOTSET if args.traceback else logging.ERROR)  # torch logs a traceback for a wrong shape
        _dump(args)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if args.traceback:
            raise
        message = error if isinstance(error, SpmdError) else f"The model fails on these inputs: {dynamo.brief(error)}"
        print(f"spmd-dump-graph: error: {message}", file=sys.stderr)
        return 1
    finally:
        logging.disable(logging.NOTSET)
    return 0
