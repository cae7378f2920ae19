"""Finds the general program for a sample: in this process, in the plan cache, or by compiling one."""

import contextlib
import socket
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import filelock
import torch

from spmd_compiler.executors.general.formulas import Arguments, Formulas
from spmd_compiler.executors.general.program import Program
from spmd_compiler.executors.general.samples import Numbers, Sample
from spmd_compiler.planner import cache
from spmd_compiler.runtime import progress
from spmd_compiler.torch_private import inductor

Found = tuple[Program, Arguments]
Load = Callable[[Formulas, Arguments], Program]
MAX_SAMPLES = 16  # that are kept of one structure
MAX_WAIT = 1800  # seconds, for a rank that may have been stopped while it compiled


class Store:
    """The programs that this process has loaded, for as long as any graph runs them."""

    def __init__(self) -> None:
        self._programs: dict[str, list[weakref.ref[Program]]] = defaultdict(list)  # by structure
        self._samples: dict[str, list[Numbers]] = defaultdict(list)  # that the structure's next program must serve too

    def _loaded(self, structure: str) -> list[Program]:
        return [program for each in reversed(self._programs[structure]) if (program := each())]

    def load(self, formulas: Formulas, arguments: Arguments, load: Load) -> Program | None:
        """Return the program of these formulas, unless its guards refuse the arguments."""
        program = next((each for each in self._loaded(formulas.structure) if each.formulas.name == formulas.name), None)
        if program is None:
            self._programs[formulas.structure].append(weakref.ref(program := load(formulas, arguments)))
        return program if program.accepts(arguments.integers) else None

    def find(
        self, sample: Sample, device: torch.device, others: Callable[[], Sequence[Numbers]], load: Load
    ) -> Found | None:
        """Return a program that serves the sample, or None if there is no other sample to compare it with."""
        tried: set[str] = set()
        candidates = [program.formulas for program in self._loaded(sample.structure)]
        while True:
            for formulas in candidates:
                tried.add(formulas.name)
                arguments = formulas.arguments(sample.numbers, device)
                if arguments and (program := self.load(formulas, arguments, load)):
                    cache.load(formulas.name)  # which adds it to the cache artifacts
                    return program, arguments
            with _one_rank_at_a_time(sample.structure):
                if not (candidates := [each for each in _stored(sample.structure) if each.name not in tried]):
                    return self._compile(sample, device, others(), load)

    def _compile(self, sample: Sample, device: torch.device, others: Sequence[Numbers], load: Load) -> Found | None:
        others = [*others, *self._samples[sample.structure]]
        self._samples[sample.structure] = [sample.numbers, *others][:MAX_SAMPLES]
        if not others:
            return None
        formulas = Formulas.of(sample, others)
        arguments = formulas.arguments(sample.numbers, device)
        assert arguments, "the formulas do not give the numbers that they were made from"
        program = self.load(formulas, arguments, load)
        assert program, "Inductor's guards refuse the sizes that it has compiled for"
        cache.store(formulas.name, formulas.to_json())
        return program, arguments


def _stored(structure: str) -> list[Formulas]:
    """List the formulas in the plan cache, the most general first."""
    stored = map(Formulas.from_json, cache.entries_in(f"programs/{structure}"))
    return sorted(stored, key=lambda each: -len(each.symbols))


@contextlib.contextmanager
def _one_rank_at_a_time(name: str) -> Iterator[None]:
    """Wait while another rank of this node compiles what may serve this one too. It sends nothing meanwhile."""
    lock = filelock.FileLock(inductor.inductor_cache_dir() / "locks" / f"spmd-{socket.gethostname()}-{name}.lock")
    with contextlib.ExitStack() as stack:
        with progress.stage("waiting for another rank's program"), contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(lock.acquire(MAX_WAIT))  # without it, each rank compiles for itself
        yield
