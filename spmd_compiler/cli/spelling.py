"""Parses the command's arguments in the forms in which people type and paste them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import torch

from spmd_compiler.errors import SpmdError
from spmd_compiler.options.machines import bare

_SIGNS = str.maketrans({"\N{MULTIPLICATION SIGN}": "x", "*": "x", "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-"})
_LIST_FLAGS = ("--input", "--mesh", "--shard")
_SHAPE = re.compile(r"\d+(x\d+)+(:[\w.]+)?")
_SIZE = re.compile(r"[\d._]+ ([kmgtp]i?b?|b|bytes?)")
_PART_OF_GPU = re.compile(r"\d+g?|\d*gi?b|(gh|gb|[abhlv])\d\d+[gs]?|[lt]4|rtx|pcie|nvl|sxm\d?|hbm\de?|ada")
_SHORT_TYPES = {"fp": "float", "f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_TYPE_ALIASES = {"single": "float32", "byte": "uint8", "boolean": "bool"}
_AMBIGUOUS_TYPES = {
    **dict.fromkeys(("fp8", "float8"), "float8_e4m3fn or float8_e5m2"),
    "f8": "float8_e4m3fn or, as in NumPy, float64",
    "i8": "int8 or, as in NumPy, int64",
    "u8": "uint8 or, as in NumPy, uint64",
    "complex": "complex64 or complex128",
}


def _cleaned(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_SIGNS).lower().strip().strip("'\"").strip()


def _continues(flag: str, value: str, word: str) -> bool:
    """Tell whether `word` is a further part of the flag's value, which may be empty so far."""
    if flag in _LIST_FLAGS:
        return bool(re.fullmatch(r"[(\[]?[-+]?\d[-\dx, ]*[)\]]?(:[\w.]*)?|x", word))
    if flag not in ("--fit", "--memory-budget", "--machine") or word.startswith("--"):
        return False
    match = _PART_OF_GPU.fullmatch(word) if flag == "--machine" else _SIZE.fullmatch(f"{value} {word}")
    return bool(match) or not value


def tidy_arguments(arguments: Iterable[str]) -> list[str]:
    """Join values to their flags. The shell splits `2 2` and `40 GiB`, and argparse takes `-2,-1` for a flag."""
    tidy: list[str] = []
    for word in arguments:
        flag, equals, value = (tidy[-1] if tidy else "").partition("=")
        if flag == "--input" and _SHAPE.fullmatch(_cleaned(value)) and _SHAPE.fullmatch(_cleaned(word)):
            tidy.append(f"{flag}={word}")
        elif _continues(flag, _cleaned(value), _cleaned(word)):
            tidy[-1] = f"{flag}={f'{value} ' if equals else ''}{word}"
        elif re.match(r"--[\w-]+(=|$)", word):
            flag, equals, value = word.partition("=")
            tidy.append(flag.lower().replace("_", "-") + equals + value)
        else:
            tidy.append(word)
    return tidy


def integers(text: str) -> tuple[int, ...]:
    """Parse `2x4`, `2 4`, `(2, 4)`, `torch.Size([2, 4])` and the like."""
    inner, is_wrapped = re.sub(r"^(torch\.)?size\s*(?=\()", "", _cleaned(text)), False
    while inner[:1] + inner[-1:] in ("()", "[]"):
        inner, is_wrapped = inner[1:-1].strip(), True
    if is_wrapped and not inner:
        return ()
    inner = inner.removesuffix(",").strip()
    words, separators = re.split(r"\s*[x,]\s*|\s+", inner), re.findall(r"\s*([x,])\s*|\s+", inner)
    if not all(re.fullmatch(r"[-+]?\d{1,12}", word) for word in words):
        raise SpmdError(f"{text!r} is not a list of integers, such as 2x4 or -2,-1.")
    if re.search(r"\d[, ]\d\d\d\b" if len(set(separators)) > 1 else r"\d[, ]0\d\d\b", inner):
        raise SpmdError(
            f"{text!r} is ambiguous: a comma or a space may part two numbers, or the thousands of one. "
            "Use one kind of separator, and none within a number, as in 3x1024."
        )
    return tuple(map(int, words))


def dtype(text: str) -> torch.dtype:
    name = re.sub(r"^(torch|np|numpy)\.", "", _cleaned(text))
    if (key := bare(name)) in _AMBIGUOUS_TYPES:
        raise SpmdError(f"The type {text!r} is ambiguous: it may be {_AMBIGUOUS_TYPES[key]}. Name one of them.")
    if (short := re.fullmatch(r"([a-z]+)(8e\dm\d\w*|8|16|32|64|128)", key)) and short[1] in _SHORT_TYPES:
        key = _SHORT_TYPES[short[1]] + short[2]
    known = {bare(name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    if (found := known.get(_TYPE_ALIASES.get(key, key))) is None:
        raise SpmdError(f"There is no type {text!r}. Use one of torch's, such as float32, bfloat16 or int64.")
    return found


def choice(text: str, choices: Sequence[str]) -> str:
    known = {bare(each): each for each in choices}
    if (found := known.get(bare(text))) is None:
        raise SpmdError(f"{text!r} is none of {', '.join(choices)}.")
    return found


def machine(text: str) -> dict[str, str]:
    """Parse a preset with own figures, such as `nvlink,latency=5e-6`."""
    figures: dict[str, str] = {}
    for part in filter(str.strip, re.split("[,;]", text)):
        name, _, value = (each.strip() for each in part.replace(":", "=").rpartition("="))
        if (name := name or "preset") in figures:
            raise SpmdError(f"{text!r} is ambiguous: its {name} is both {figures[name]!r} and {value!r}. Give one.")
        figures[name] = value
    return figures or {"preset": text}
