"""`spmd-dump-graph`: print the plan for a model, for any number of ranks, without running it."""

from __future__ import annotations

import argparse
import contextlib
import logging
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from . import model_file, torch_private
from .errors import SpmdError
from .explanation import explain
from .report import render_json, render_table

RENDERERS = {"table": render_table, "json": render_json}


def _integers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"-?\d+([x,]-?\d+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of integers, such as 2x4 or -2,-1")
    return tuple(map(int, re.split("[x,]", text)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="spmd-dump-graph", description=__doc__)
    parser.add_argument("file", type=Path, help="a Python file that defines `model` and `example_inputs`")
    parser.add_argument("--model", metavar="EXPR", help="builds the model from the file's names, in place of `model`")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="SHAPE[:DTYPE]",
        help="such as 7x3x512x1024; repeat for each input",
    )
    parser.add_argument("--ranks", type=int, metavar="N", help="the number of ranks (default: 2)")
    parser.add_argument(
        "--mesh", type=_integers, metavar="2x2", help="the mesh's shape (default: all ranks on one axis)"
    )
    parser.add_argument(
        "--shard", type=_integers, metavar="DIMS", help="the dimension for each axis, as in --shard=-2,-1"
    )
    parser.add_argument("--strict", action="store_true", help="exit with status 1 if any op falls back")
    parser.add_argument("--format", choices=RENDERERS, default="table")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _dump(args: argparse.Namespace) -> int:
    mesh = args.mesh or (2 if args.ranks is None else args.ranks,)
    if args.ranks not in (None, math.prod(mesh)):
        raise SpmdError(f"--mesh has {math.prod(mesh)} ranks, but --ranks is {args.ranks}. Give only one of them.")
    with contextlib.redirect_stdout(sys.stderr):  # the user's prints must not end up in the dump
        model, inputs = model_file.load(args.file, args.model, args.input)
        plan = explain(model, *inputs, mesh=mesh, shard=args.shard)
    print(RENDERERS[args.format](plan), flush=True)
    if args.strict and plan.fallbacks:
        raise SpmdError("\n".join(["--strict forbids these fallbacks:", *map(str, plan.fallbacks)]))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        logging.disable(logging.NOTSET if args.traceback else logging.ERROR)  # torch logs a traceback for a wrong shape
        return _dump(args)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if args.traceback:
            raise
        message = (
            error if isinstance(error, SpmdError) else f"The model fails on these inputs: {torch_private.brief(error)}"
        )
        print(f"spmd-dump-graph: error: {message}", file=sys.stderr)
        return 1
    finally:
        logging.disable(logging.NOTSET)
