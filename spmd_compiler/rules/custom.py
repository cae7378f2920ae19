"""`register_rule`: sharding rules for users' own ops."""

import inspect
import numbers
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.local.local_op import LocalOp, ShardInfo
from spmd_compiler.rules.factors import Factor, Roles, RowWindow, ShardingOption, TensorSpec
from spmd_compiler.rules.registry import REGISTRY, Rule
from spmd_compiler.sharding.placements import SUM, Rows
from spmd_compiler.torch_private import pytree, schemas

Radius = int | tuple[int, int]


def register_rule(
    op: Any,
    signature: str,
    *,
    halo: Mapping[str, Radius | Callable[..., Radius]] | None = None,
    periodic: str = "",
    summed: str = "",
    whole: str = "",
) -> None:
    """Tell the compiler along which dimensions a custom op can be sharded.

    Call it on every rank, before the model's first call.

    Args:
        op: A `torch.library.custom_op` function, or an overload from `torch.ops`, that mutates no argument.
        signature: A letter for each dimension of each tensor argument and result, as in "nchw,c->nchw". Dimensions
            with the same letter are sharded together.
        halo: For a letter, how far a result reads to either side: a number, a (before, after) pair, or a function of
            the op's other arguments, by name.
        periodic: The letters whose halo wraps around.
        summed: The letters that a result sums over, if it lacks them.
        whole: The letters that must never be sharded.

    Raises:
        SpmdError: If the op cannot have a rule, or the other arguments contradict each other.

    Example:
        >>> spmd_compiler.register_rule(laplacian, "nchw->nchw", halo={"h": 1, "w": 1}, periodic="w")
    """
    overload = schemas.as_overload(op)
    radii = {letter: radius for letters, radius in (halo or {}).items() for letter in letters}
    if overload is None or schemas.is_composite(overload) or schemas.is_mutable(overload):
        raise SpmdError(
            f"{op!r} cannot have a rule. Pass one overload of an op that has a kernel of its own and changes no "
            "argument, such as a function under torch.library.custom_op(..., mutates_args=())."
        )
    inputs, outputs = _parse(signature, halo="".join(radii), periodic=periodic, summed=summed, whole=whole)
    if misused := set(periodic) - set(radii) or set(radii) & set(summed):
        raise SpmdError(f"{sorted(misused)}: a letter in periodic needs a halo, and one in summed cannot have one.")
    for letter, radius in radii.items():
        if not callable(radius):
            _sides(radius, letter, overload)
    named = [name for radius in radii.values() if callable(radius) for name in inspect.signature(radius).parameters]
    if unknown := set(named) - set(schemas.argument_names(overload)):
        raise SpmdError(f"A halo function asks for {sorted(unknown)}, but {overload} has no such argument.")

    def halo_of(letter: str, arguments: Mapping[str, Any]) -> tuple[int, int]:
        radius = radii[letter]
        if callable(radius):
            radius = radius(**{name: arguments[name] for name in inspect.signature(radius).parameters})
        return _sides(radius, letter, overload)

    checks: dict[Hashable, Callable[[], bool]] = {}

    def recorded_halo(letter: str, arguments: Mapping[str, Any]) -> tuple[int, int]:
        answer = halo_of(letter, arguments)
        checks[letter, tuple(arguments.items())] = lambda: halo_of(letter, arguments) == answer
        return answer

    def factors(
        operands: tuple[TensorSpec, ...], out: TensorSpec | tuple[TensorSpec, ...], **arguments: Any
    ) -> Iterator[ShardingOption]:
        results = [out] if isinstance(out, TensorSpec) else [spec for spec in out if spec]
        sizes = _letter_sizes(overload, signature, [*inputs, *outputs], [*operands, *results])
        for letter in sizes:
            lacking = [spec for spec, word in zip(results, outputs) if letter not in word]
            if letter in whole or (lacking and letter not in summed):
                continue
            roles: Roles = dict.fromkeys(lacking, SUM)
            for spec, word in zip([*operands, *results], [*inputs, *outputs]):
                if letter not in word:
                    continue
                roles[spec] = dim = word.index(letter)
                if letter in radii and spec in operands:
                    roles[spec] = _window(dim, sizes[letter], *recorded_halo(letter, arguments), letter in periodic)
            yield Factor(roles, may_gather=False)

    def run_and_crop(call: LocalOp) -> Any:
        # The op treats the ends of its window as the domain's boundary. That spoils only halo rows, which are cropped.
        result = call.run()
        infos = [info for info in call.results if info]
        values = [value for value in pytree.tree_leaves(result) if isinstance(value, torch.Tensor)]
        # A halo function must see the global shapes, as it did when the halo was planned.
        global_args = {
            name: TensorSpec(-1, x.global_shape, x.dtype) for name, x in call.infos.items() if isinstance(x, ShardInfo)
        }
        for letter in radii:
            before, _ = halo_of(letter, call.args | global_args)
            values = [_crop(*each, letter, before, letter in periodic) for each in zip(values, infos, outputs)]
        return values[0] if isinstance(result, torch.Tensor) else values

    REGISTRY.rules[overload] = Rule(factors, ("operands", "out", *dict.fromkeys(named)))
    REGISTRY.halo_checks.pop(overload, None)
    if any(map(callable, radii.values())):
        REGISTRY.halo_checks[overload] = checks
    REGISTRY.local[overload] = run_and_crop
    halos = {letter: "a function" if callable(radius) else radius for letter, radius in radii.items()}
    REGISTRY.user_rules[str(overload)] = repr((signature, halos, periodic, summed, whole))


def _sides(radius: Any, letter: str, op: object) -> tuple[int, int]:
    sides = tuple(radius) if isinstance(radius, tuple | list) else (radius, radius)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and int(side) >= 0 for side in sides):
        raise SpmdError(
            f"The halo of {letter!r} in the rule of {op} is {radius!r}. It must be a whole number that is not "
            "negative, or a (before, after) pair of such."
        )
    return int(sides[0]), int(sides[1])


def _parse(signature: str, **options: str) -> tuple[list[str], list[str]]:
    text = signature.replace(" ", "")
    words = re.split(",|->", text)
    if not re.fullmatch("[a-zA-Z,]*->[a-zA-Z,]*", text) or any(len(set(word)) < len(word) for word in words):
        raise SpmdError(
            f"Cannot read {signature!r}. Give each dimension of a tensor its own letter, as in 'nchw,c->nchw'."
        )
    for name, letters in options.items():
        if unknown := set(letters) - set("".join(words)):
            raise SpmdError(f"{name} names {sorted(unknown)}, which {signature!r} does not contain.")
    inputs, outputs = text.split("->")
    return inputs.split(","), outputs.split(",")


def _letter_sizes(op: object, signature: str, words: list[str], specs: list[TensorSpec]) -> dict[str, int]:
    sizes = {letter: size for word, spec in zip(words, specs) for letter, size in zip(word, spec.shape)}
    if [tuple(sizes.get(letter) for letter in word) for word in words] != [spec.shape for spec in specs]:
        raise SpmdError(
            f"The rule {signature!r} does not fit {op}, whose tensors have shapes {[spec.shape for spec in specs]}. "
            "Give each tensor argument and result its letters, and use one letter only for dimensions of one size."
        )
    return sizes


def _window(dim: int, size: int, before: int, after: int, wraps: bool) -> RowWindow:
    def rows(start: int, stop: int) -> Rows:
        start, stop = start - before, stop + after
        laps = range(start // size, -(-stop // size)) if wraps else [0]
        return tuple(range(max(start - lap * size, 0), min(stop - lap * size, size)) for lap in laps)

    return RowWindow(dim, rows)


def _crop(value: torch.Tensor, info: ShardInfo, word: str, letter: str, before: int, wraps: bool) -> torch.Tensor:
    if letter not in word or not info.is_sharded(dim := word.index(letter)):
        return value
    return value.narrow(dim, before if wraps else min(before, info.start(dim)), info.shape[dim])
