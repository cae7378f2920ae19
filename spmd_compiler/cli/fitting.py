"""`--fit`: what it assumes, and what it says of its answer."""

from typing import Any

from spmd_compiler.cli.subject import Subject
from spmd_compiler.errors import SpmdError
from spmd_compiler.options.byte_sizes import format_size
from spmd_compiler.options.parse import MAX_RANKS
from spmd_compiler.planner.fit_ranks import Need
from spmd_compiler.plans.report import Plan, shape_text

MACHINE = "a100"  # unless another is named
WORTH_SHARDING = 0.05  # of the limit
FLAGS = {"sharded_weights": "--weights sharded", "sharded_io": "--dtensors"}
MARGIN = "The peak counts only tensors. Leave room for the allocator's slack, the CUDA context and NCCL's buffers."


def fit(
    subject: Subject, limit: int, optimizer: str | None, has_machine: bool
) -> tuple[Plan, dict[str, Any], dict[str, str]]:
    """Return the plan on the fewest ranks that fit `limit`, with the answer as data and as rows of the summary."""
    assumed = [] if has_machine else ["The ranks are A100 GPUs; --machine names others, such as h100 or cpu."]
    if optimizer is None:
        optimizer, reason = _likely_optimizer(subject)
        assumed += [reason] * bool(reason)
    need = subject.fit(limit, optimizer)
    if not need.fits(limit):
        raise SpmdError(" ".join([*_why_none_fits(subject, need, limit, optimizer), *assumed]))
    subject.adopt(need)
    plan, advice = subject.plan(optimizer), []
    if not need.is_fastest:
        shard = f" and shard={plan.shard}" * (None not in plan.shard)
        advice.append(f"Pass mesh={plan.mesh}{shard}: left to itself, the planner picks one that needs more memory.")
    if need.ranks > 2 and (fewer := _with_more_sharded(subject, need, limit, optimizer, need.ranks - 1)):
        advice.append(fewer)
    if plan.machine.has_gpus:
        advice.append(MARGIN)
    if has_machine and limit > (plan.machine.memory or limit):
        advice.append(f"This machine's ranks have only {format_size(plan.machine.memory or 0)} each.")
    notes = {
        "fit": f"{need.ranks} rank(s) in a {shape_text(plan.mesh)} mesh fit {format_size(limit)} each, "
        f"with --optimizer {optimizer}",
        "assumed": " ".join(assumed),
        "advice": " ".join(advice),
    }
    data = {"limit_bytes": limit, "ranks": need.ranks, "optimizer": optimizer, "assumed": assumed, "advice": advice}
    return plan, data, {label: text for label, text in notes.items() if text}


def _likely_optimizer(subject: Subject) -> tuple[str, str]:
    """Return the optimizer to count if none is named, and a sentence that says so."""
    if not subject.is_trained:
        return "none", ""
    if subject.is_in_eval_mode:
        return "none", (
            "The model is in eval mode, so a backward counts but no optimizer; for training pass --optimizer adam, "
            "and for inference --no-grad."
        )
    return "adam", "The model is trained with Adam; pass --optimizer momentum or none, or for inference --no-grad."


def _with_more_sharded(subject: Subject, need: Need, limit: int, optimizer: str, most: int) -> str:
    """Say how many ranks would fit if what each holds in full were sharded, unless that takes more than `most`."""
    sizes = {"sharded_weights": need.weights, "sharded_io": need.edges}
    changes = {name: True for name, size in sizes.items() if size >= WORTH_SHARDING * limit}
    if changes and (found := subject.fit_with(changes, limit, optimizer, most)):
        return f"With {' '.join(FLAGS[name] for name in changes)}, {found.ranks:,} ranks fit."
    return ""


def _why_none_fits(subject: Subject, need: Need, limit: int, optimizer: str) -> list[str]:
    options = subject.options
    sentences = [
        f"No mesh fits {format_size(min(limit, options.memory_budget or limit))}. At best, on {need.ranks:,} rank(s), "
        f"each needs {format_size(need.peak)}."
    ]
    if found := _with_more_sharded(subject, need, limit, optimizer, MAX_RANKS):
        return [*sentences, found]
    if not options.sharded_weights:
        sentences.append("Every rank holds the weights and their gradients. Try --weights sharded.")
    if not options.sharded_io:
        sentences.append("Every rank holds the inputs and outputs. Try --dtensors.")
    return sentences + ["--memory-budget recomputes."] * (not options.memory_budget)
