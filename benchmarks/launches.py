"""Count what one inner rank launches and writes in a step, beside plain Inductor on the same slab.

tests/mock_cuda/run benchmarks/launches.py [MODEL...] [--ranks 8]
"""

import argparse
from collections import Counter
from typing import Any

import mock_cuda
import torch
from slabs import SLABS, SMALL_SLABS, Slab, make_step
from tabulate import tabulate

from spmd_compiler.cost.memory import MAX_SHARED_READS
from spmd_compiler.torch_private import combo_kernels


def trace_step(slab: Slab, ranks: int | None, **settings: Any) -> mock_cuda.Trace:
    """Trace the third step. With check="first" it takes no checksums, so only the model's own work shows."""
    settings |= {"check": "first"} if ranks else {}
    torch.compiler.reset()
    with mock_cuda.playing(1, ranks) if ranks else mock_cuda.dry():
        step, _ = make_step(slab, torch.device("cuda", 0), ranks, **settings)
        for _ in range(3):
            with mock_cuda.tracing() as trace:
                step()
    return trace


def trace_with_our_options(slab: Slab) -> mock_cuda.Trace:
    """Plain Inductor, joining small kernels as a rank does."""
    options = {"realize_reads_threshold": MAX_SHARED_READS, **combo_kernels.small_kernel_settings()}
    with combo_kernels.combining_small_kernels():
        return trace_step(slab, None, options=options)


def convolutions(trace: mock_cuda.Trace) -> Counter[tuple[str, ...]]:
    """How often each weight shape's forward and gradients ran in ATen, with their backend and memory format."""
    calls = [event.details[1:5] for event in trace.of("aten") if event.name.startswith("convolution")]
    return Counter((part, *rest) for parts, *rest in calls for part in parts.split("+"))


def layout_copies(trace: mock_cuda.Trace) -> int:
    """Activations that ATen must copy into a convolution's memory format."""
    return sum(int(event.details[5]) for event in trace.of("aten") if event.name.startswith("convolution"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(SLABS), help=", ".join(SLABS))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    rows = []
    for name in args.models:
        slab = (SMALL_SLABS if args.small else SLABS)[name]
        traces = [trace_step(slab, None), trace_with_our_options(slab), trace_step(slab, args.ranks)]
        for program, trace in zip(("plain Inductor", "with our options", f"one rank of {args.ranks}"), traces):
            counts = [len(trace.of(kind)) for kind in ("triton", "aten", "launch")]
            others = (convolutions(trace) - convolutions(traces[0])).total()
            written = round(trace.written_bytes / 2**20)
            rows.append([name, program, *counts, len(trace.calls("send")), written, others, layout_copies(trace)])
    columns = "model", "program", "Triton kernels", "library calls", "NCCL launches", "sends", "MiB written"
    print(tabulate(rows, (*columns, "convolutions run otherwise", "copies in ATen"), tablefmt="github"))


if __name__ == "__main__":
    main()
