"""What each rank says of its call, and the errors raised when ranks say different things."""

from collections.abc import Callable, Sequence
from typing import Any

from spmd_compiler.errors import SpmdError

Signature = dict[str, Any]
"""One rank's description of what it is about to do, in JSON's types. The field "call" names that in words."""

Validator = Callable[[dict[int, Signature]], Any]
"""Runs on one rank, with every rank's signature. Returns what all ranks get, or raises the SpmdError that all raise."""

SAME_SEEDS = (
    "If a loader shuffles or augments, or a pipeline draws noise, give it the same seed on every rank: "
    "torch.manual_seed does not seed NumPy, Python's random, or a torch.Generator of your own."
)
SAME_DATA = (
    "Unlike with DDP, the ranks of a mesh work on one batch. Wrap the loader in spmd_compiler.distribute_loader, which "
    "loads on one rank, without a DistributedSampler. To give groups of ranks their own samples, use "
    "spmd_compiler.lightning.SpmdStrategy, or a mesh with an axis for the batch. With Accelerate, do not prepare the "
    f"loader. {SAME_SEEDS} See docs/libraries.md."
)
SAME_CALLS = "Every rank must make the same calls in the same order, with the same hooks."
SAME_OPS = (
    "No code that works on the model's tensors may depend on the rank, or on a value that differs between ranks. "
    "To log a value on one rank, compute it on all."
)
SAME_PROGRAM = (
    "Every rank must hold the same model, in the same train, eval, autocast and grad mode, with the same "
    "parameters frozen, and run the same versions of torch and spmd-compiler. No code may depend on the rank."
)


def name_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def describe(signature: Signature, field: str = "call") -> str:
    """Return a field as text. For a single op, the user's line follows."""
    return str(signature.get(field)) + (f" at {signature['line']}" if "line" in signature else "")


def require_same(signatures: dict[int, Signature], field: str, problem: str, remedy: str, show: bool = True) -> None:
    """Raise unless a field is equal on all ranks. With `show`, the error quotes each side's value."""
    by_value: dict[str, list[int]] = {}
    for rank, signature in signatures.items():
        by_value.setdefault(str(signature.get(field)), []).append(rank)
    if len(by_value) == 1:
        return
    sides = list(by_value.values())[:4]
    if show:
        text = ", but ".join(f"{describe(signatures[ranks[0]], field)} on {name_ranks(ranks)}" for ranks in sides)
    else:
        text = " against ".join(map(name_ranks, sides))
    raise SpmdError(f"{problem}: {text}. {remedy}")


def require_same_call(signatures: dict[int, Signature]) -> None:
    """Raise unless all ranks are at the same point of the same program. The likeliest cause is reported first."""
    for rank, signature in signatures.items():
        if "failed" in signature:
            raise SpmdError(f"Rank {rank} {signature['failed']}")
    if all("inputs" in signature for signature in signatures.values()):
        require_same(signatures, "options", "Ranks pass different options", "Give every rank the same ones.")
        require_same(signatures, "inputs", "Ranks pass inputs of different shapes, types or layouts", SAME_DATA)
    require_same(signatures, "call", "Ranks are making different calls", SAME_CALLS)
    place = describe(next(iter(signatures.values())))
    for field, problem, remedy in (
        ("program", "Ranks are about to run different programs", SAME_PROGRAM),
        ("op", f"Ranks give different operands to {place}", SAME_OPS),
        ("forwards", "Ranks run the backwards of different calls", SAME_CALLS),
        ("ops", f"Ranks have run different ops before {place}, or with different numbers", SAME_OPS),
        ("sends", f"Ranks have run different ops before {place}", SAME_OPS),
        ("tensors", f"Ranks have used different plain tensors before {place}", SAME_OPS),
    ):
        require_same(signatures, field, problem, remedy, show=False)
