"""Count the arithmetic of each form of attention on the slowest ranks, and time it on 1 and 2 real ranks.

    python benchmarks/attention.py [FORM...] [--ranks 2 4 8] [--tokens 16384]
    python benchmarks/attention.py [FORM...] --time [--tokens 4096]
    tests/mock_cuda/run benchmarks/attention.py --device cuda

The counts are read from the ranks' graphs. Between one collective and the next, the rank with the most counts, since
the others wait for it. A figure of 1.00 means that N ranks take 1/N of what one takes.
"""

import argparse
import itertools
import math
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from spmd_compiler import ir
from spmd_compiler.local.fused_attention import KERNELS
from spmd_compiler.planner.rank_pipeline import rank_program
from spmd_compiler.plans.explanation import planning_options, record
from spmd_compiler.torch_private import schemas
from spmd_compiler.transport.collectives import COLLECTIVES

PRODUCTS = {op: count for pair in KERNELS.values() for op, count in zip(pair, (2, 5))}  # in a forward, and a backward
CHANNELS = 64


@dataclass(frozen=True)
class Form:
    mask: Callable[[Tensor, Tensor], Tensor] | None = None  # of the positions of queries and keys
    is_causal: bool = False
    heads: int = 3  # which no even number of ranks divides
    key_heads: int | None = None
    queries: int | None = None  # if they are learned, and not one for each token
    keys: int | None = None
    dropout: float = 0
    flex: bool = False

    def build(self, tokens: int, device: str) -> tuple[Callable[..., Tensor], list[Tensor]]:
        """Return a function, and its inputs: the tokens, and those that are learned."""
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        learns = not self.flex  # torch has no backward for it on a CPU
        sizes = tokens, self.queries or self.keys or 1
        inputs = [
            torch.randn(1, self.heads, n, CHANNELS, dtype=dtype, device=device, requires_grad=learns) for n in sizes
        ]
        blocks = None
        if self.flex:
            blocks = create_block_mask(lambda b, h, i, j: self.mask(i, j), None, None, tokens, tokens, device=device)

        def attend(x: Tensor, learned: Tensor) -> Tensor:
            query, source = learned if self.queries else x * 2, learned if self.keys else x
            key, value = source[:, : self.key_heads] * 0.5, source[:, : self.key_heads] + 1
            if self.flex:
                return flex_attention(query, key, value, block_mask=blocks)
            i, j = (torch.arange(each.shape[2], device=device) for each in (query, key))
            mask = self.mask and self.mask(i[:, None], j[None])
            mask = mask.to(dtype) if self.mask and mask.is_floating_point() else mask
            return F.scaled_dot_product_attention(
                query, key, value, mask, self.dropout, self.is_causal, enable_gqa=bool(self.key_heads)
            )

        return attend, inputs


FORMS = {
    "plain": Form(),
    "causal": Form(is_causal=True),
    "many heads": Form(heads=8),
    "many heads, causal": Form(is_causal=True, heads=8),
    "one head, causal": Form(is_causal=True, heads=1),
    "grouped": Form(heads=6, key_heads=3),
    "grouped, causal": Form(is_causal=True, heads=6, key_heads=3),
    "one key head, causal": Form(is_causal=True, heads=17, key_heads=1),
    "padding mask": Form(lambda i, j: j % 7 > 0),
    "boolean mask": Form(lambda i, j: (i + j) % 7 > 0),
    "additive mask": Form(lambda i, j: (i - j).abs() / -64),
    "causal mask": Form(lambda i, j: i >= j),
    "additive causal mask": Form(lambda i, j: torch.where(i >= j, 0, -math.inf)),
    "causal mask with a bias": Form(lambda i, j: torch.where(i >= j, (j - i) / 64, -math.inf)),
    "mask causal by frame": Form(lambda i, j: i // 100 >= j // 100),
    "band": Form(lambda i, j: (i - j).abs() <= 128),
    "causal band": Form(lambda i, j: (i >= j) & (i - j <= 128)),
    "77 keys": Form(keys=77),
    "77 queries": Form(queries=77),
    "one query": Form(queries=1),
    "dropout": Form(dropout=0.1),
    "flex, causal": Form(lambda i, j: i >= j, flex=True),
    "flex, band": Form(lambda i, j: (i - j).abs() <= 128, flex=True),
}


def multiplications(node: fx.Node) -> int:
    """Count those of an attention kernel or a matrix product. A causal kernel skips what lies above the diagonal."""
    if node.target in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default):
        return ir.value_of(node).numel() * ir.value_of(node.all_input_nodes[0]).shape[-1]
    if node.target not in PRODUCTS:
        return 0
    given = schemas.bind(node.target, *ir.map_arguments(node, ir.value_of))
    (batch, heads, queries, channels), keys = given["query"].shape, given["key"].shape[2]
    side = min(queries, keys)
    scores = side * (side + 1) // 2 + (queries - side) * keys if given["is_causal"] else queries * keys
    return PRODUCTS[node.target] * batch * heads * scores * channels


def slowest_work(program: ir.Program) -> tuple[int, int]:
    """Return the multiplications in the forward and in the backward, of the rank with the most between collectives."""
    by_rank = []
    for coordinate in itertools.product(*map(range, program.mesh)):
        steps: dict[bool, list[int]] = {False: [0], True: [0]}
        for node in rank_program(program, coordinate, until="localize").graph.nodes:
            if node.target in COLLECTIVES:
                steps[ir.is_backward(node)].append(0)
            steps[ir.is_backward(node)][-1] += multiplications(node)
        by_rank.append(steps)
    forward, backward = (sum(map(max, zip(*(each[phase] for each in by_rank), strict=True))) for phase in (False, True))
    return forward, backward


def program_of(form: Form, tokens: int, ranks: int, device: str = "cpu") -> ir.Program:
    attend, inputs = form.build(tokens, device)
    torch.compiler.reset()
    return record(attend, inputs, planning_options({"mesh": (ranks,), "shard": 2}, dtensors=True)).only_graph.program


def print_counts(args: argparse.Namespace) -> None:
    rows = []
    for name in args.forms:
        alone, *others = (slowest_work(program_of(FORMS[name], args.tokens, n, args.device)) for n in (1, *args.ranks))
        shares = ([n * a / b for a, b in zip(work, alone) if b] for n, work in zip(args.ranks, others))
        rows.append([name, *(" / ".join(f"{share:.2f}" for share in each) for each in shares)])
    print(tabulate(rows, ["forward / backward", *(f"{n} ranks" for n in args.ranks)], disable_numparse=True))


def step_seconds(form: Form, tokens: int, device: str) -> float:
    torch.manual_seed(0)
    attend, inputs = form.build(tokens, device)
    torch.compiler.reset()
    model: Any = torch.compile(lambda *given: attend(*given).square().sum(), backend="spmd", options={"shard": 2})
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        if (loss := model(*inputs)).requires_grad:
            loss.backward()
        loss.item()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def print_times(args: argparse.Namespace) -> None:
    def on_ranks(count: int) -> list[float]:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        command = [*launch, __file__, *args.forms, "--as-rank", f"--tokens={args.tokens}", f"--device={args.device}"]
        return list(map(float, subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()))

    rows = [[name, 1e3 * one, 1e3 * two, one / two] for name, one, two in zip(args.forms, on_ranks(1), on_ranks(2))]
    print(tabulate(rows, ["form", "1 rank, ms", "2 ranks, ms", "speed-up"], floatfmt=("", ".0f", ".0f", ".2f")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("forms", nargs="*", default=list(FORMS), help="; ".join(FORMS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time", action="store_true", help="time a step on real ranks of one thread each")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.tokens = args.tokens or (4096 if args.time else 16384)
    warnings.filterwarnings("ignore", "flex_attention called without")
    if not args.as_rank:
        return print_times(args) if args.time else print_counts(args)
    torch.set_num_threads(1)
    for name in args.forms:
        seconds = step_seconds(FORMS[name], args.tokens, args.device)
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(seconds)


if __name__ == "__main__":
    main()
