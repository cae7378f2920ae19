"""The text of `report.md`, from the jobs as far as they have got."""

import re

from gpu_jobs import Job

MODELS, GOAL = ("convnext", "resnet", "unet3d"), 0.9
PROGRAMS = (0, "default"), (8, "default"), (0, "reduce-overhead"), (8, "reduce-overhead"), (4, "default")
"""The ranks, of which 0 means plain Inductor, and the mode."""
STEP_COLUMNS = ["ms", "from an idle GPU", "of the host", "in kernels", "peak GiB", "reserved GiB"]


def job_name(model: str, ranks: int, mode: str = "default") -> str:
    return f"{model}_{ranks}_{mode}"


def table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def step_cells(figures: dict, state: str) -> list[str]:
    times = [f"{figures[name]:.1f}" if name in figures else "" for name in ("ms", "idle_ms", "host_ms", "kernel_ms")]
    sizes = [f"{figures[name] / 2**30:.2f}" if name in figures else "" for name in ("peak", "reserved")]
    return [times[0] or state, *times[1:], *sizes]


def tests_table(tests: dict[str, Job]) -> str:
    rows = []
    for name, job in tests.items():
        outcomes = [found.groups() for line in job.lines if (found := re.match(r"\S+::(\S+) ([A-Z]+)\b", line))]
        counts = [str(sum(outcome == wanted for _, outcome in outcomes)) for wanted in ("PASSED", "SKIPPED")]
        failed = ", ".join(test for test, outcome in outcomes if outcome in ("FAILED", "ERROR"))
        rows.append([name, *counts, failed or "none", job.state])
    return table(["tests", "passed", "skipped", "failed", "state"], rows)


def slabs_table(jobs: dict[str, Job]) -> str:
    rows = []
    for model in MODELS:
        for ranks, mode in sorted(PROGRAMS, key=lambda each: each[::-1]):
            job, plain = jobs[job_name(model, ranks, mode)], jobs[job_name(model, 0, mode)].figures
            share = f"{plain['ms'] / job.figures['ms']:.2f}" if ranks and plain and job.figures else ""
            program = f"one rank of {ranks}" if ranks else "plain Inductor"
            rows.append(
                [model, job.figures.get("shape", ""), mode, program, *step_cells(job.figures, job.state), share]
            )
    return table(["model", "slab", "mode", "program", *STEP_COLUMNS, "speed beside plain Inductor"], rows)


def messages_table(job: Job) -> str:
    rows = [[name, *(f"{each:.0f}" for each in times)] for name, times in job.figures.items()]
    return table(["message", "real us", "on the fake group"], rows) if rows else job.state


def full_table(full: Job, predicted: Job) -> str:
    rows = [
        ["forward and backward", "this machine", *step_cells(full.figures, full.state)],
        ["the same, predicted by the plan", "this machine's preset", *step_cells(predicted.figures, predicted.state)],
        ["with Adam", "this machine", *step_cells(full.figures.get("with_adam", {}), full.state)],
        ["DTensor as published, 7x3x512x1024, with Adam and its messages", "4 A100s", "585", "", "", "", "14.75", ""],
    ]
    return table(["step", "hardware", *STEP_COLUMNS], rows)


def render(heading: str, tests: dict[str, Job], jobs: dict[str, Job]) -> str:
    full, predicted = jobs[job_name("full", 4)], jobs[job_name("prediction", 4)]
    sections = [
        f"# GPU report\n\n{heading} The logs are in logs.tar.gz.",
        "## Tests\n\n" + tests_table(tests),
        f"## The cost of partitioning\n\nForward and backward in bfloat16, with messages dropped. Goal: {GOAL}.",
        slabs_table(jobs),
        "## The host's time for a message\n\nTo start and await one, on 4 ranks. The steps here use the fake group.",
        messages_table(jobs["messages"]),
        f"## ConvNeXt, one rank of 4\n\nFloat32, with messages dropped. Slab: {full.figures.get('shape', 'unknown')}.",
        full_table(full, predicted),
    ]
    return "\n\n".join(sections) + "\n"
