"""`register_rule`: sharding for users' own ops."""

from __future__ import annotations

import inspect
import numbers
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.local.site import Site, Tile
from spmd_compiler.rules.factors import Factor, Hint, Port, Role, RowWindow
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
    """Tell the compiler along which dimensions a custom op can be split.

    `signature` gives a letter to each dimension of each tensor argument and result, as in "nchw,c->nchw". Dimensions
    with one letter are split together. `halo` maps a letter to how far a result reads to either side: a number, a
    (before, after) pair, or a function of the op's other arguments, by name. Letters in `periodic` wrap around.
    Results that lack a letter in `summed` are sums over it. Letters in `whole` are never split.
    """
    overload, radii = schemas.as_overload(op), {letter: r for key, r in (halo or {}).items() for letter in key}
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

    def reach(letter: str, arguments: Mapping[str, Any]) -> tuple[int, int]:
        radius = radii[letter]
        if callable(radius):
            radius = radius(**{name: arguments[name] for name in inspect.signature(radius).parameters})
        return _sides(radius, letter, overload)

    checks: dict[Hashable, Callable[[], bool]] = {}

    def watched(letter: str, arguments: Mapping[str, Any]) -> tuple[int, int]:
        answer = reach(letter, arguments)
        checks[letter, tuple(arguments.items())] = lambda: reach(letter, arguments) == answer
        return answer

    def factors(operands: tuple[Port, ...], out: Port | tuple[Port, ...], **arguments: Any) -> Iterator[Hint]:
        results = [out] if isinstance(out, Port) else [port for port in out if port]
        sizes = _letter_sizes(overload, signature, [*inputs, *outputs], [*operands, *results])
        for letter in sizes:
            lacking = [port for port, word in zip(results, outputs) if letter not in word]
            if letter in whole or (lacking and letter not in summed):
                continue
            roles: dict[Port | None, Role] = dict.fromkeys(lacking, SUM)
            for port, word in zip([*operands, *results], [*inputs, *outputs]):
                if letter in word:
                    roles[port] = dim = word.index(letter)
                    if letter in radii and port in operands:
                        roles[port] = _window(dim, sizes[letter], *watched(letter, arguments), letter in periodic)
            yield Factor(roles, may_gather=False)

    def run_and_crop(site: Site) -> Any:
        # The op takes the ends of a window for the ends of the domain, and spoils the rows there: the halo's.
        result = site.run()
        tiles = [tile for tile in site.results if tile]
        values = [value for value in pytree.tree_leaves(result) if isinstance(value, torch.Tensor)]
        # A halo function must see the whole tensors' shapes, as it did when the halo was planned.
        whole_args = {name: Port(-1, x.whole, x.dtype) for name, x in site.tiles.items() if isinstance(x, Tile)}
        for letter in radii:
            before, _ = reach(letter, site.args | whole_args)
            values = [_crop(*each, letter, before, letter in periodic) for each in zip(values, tiles, outputs)]
        return values[0] if isinstance(result, torch.Tensor) else values

    REGISTRY.rules[overload] = Rule(factors, ("operands", "out", *dict.fromkeys(named)))
    REGISTRY.halo_checks.pop(overload, None)
    if any(map(callable, radii.values())):
        REGISTRY.halo_checks[overload] = checks
    REGISTRY.local[overload] = run_and_crop
    REGISTRY.user_rules[str(overload)] = repr(
        (signature, {k: "a function" if callable(v) else v for k, v in radii.items()}, periodic, summed, whole)
    )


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


def _letter_sizes(op: object, signature: str, words: list[str], ports: list[Port]) -> dict[str, int]:
    sizes = {letter: size for word, port in zip(words, ports) for letter, size in zip(word, port.shape)}
    if [tuple(sizes.get(letter) for letter in word) for word in words] != [port.shape for port in ports]:
        raise SpmdError(
            f"The rule {signature!r} does not fit {op}, whose tensors have shapes {[port.shape for port in ports]}. "
            "Give each tensor argument and result its letters, and use one letter only for dimensions of one size."
        )
    return sizes


def _window(dim: int, size: int, before: int, after: int, wraps: bool) -> RowWindow:
    def rows(start: int, stop: int) -> Rows:
        start, stop = start - before, stop + after
        laps = range(start // size, -(-stop // size)) if wraps else [0]
        return tuple(range(max(start - lap * size, 0), min(stop - lap * size, size)) for lap in laps)

    return RowWindow(dim, rows)


def _crop(value: torch.Tensor, tile: Tile, word: str, letter: str, before: int, wraps: bool) -> torch.Tensor:
    if letter not in word or not tile.is_cut(dim := word.index(letter)):
        return value
    return value.narrow(dim, before if wraps else min(before, tile.start(dim)), tile.shape[dim])
