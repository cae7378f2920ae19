"""Parsing and formatting of byte counts, such as "40GiB"."""

import math
import re

from spmd_compiler.errors import SpmdError

PREFIXES = "KMGTP"


def parse_size(name: str, value: object) -> int:
    """Parse a number of bytes, or text such as "40GiB" or "512 MB". `name` is the option's, for errors."""
    text = re.sub(r"(?<=\d)_(?=\d)", "", str(value).upper())
    if re.search(r"\d,\d", text):
        raise SpmdError(
            f"{name}={value!r} is ambiguous: a comma may mark thousands or decimals. Write 1500MB or 1.5GB."
        )
    number = r"(?:\d+\.?\d*|\.\d+)(?:E[-+]?\d\d?)?"
    match = re.fullmatch(rf"\s*({number})\s*(?:([{PREFIXES}])(I?))?(?:B|BYTES?)?\s*", text)
    if match:
        power = PREFIXES.index(match[2]) + 1 if match[2] else 0
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
        if 1 <= size < math.inf:
            return int(size)
    raise SpmdError(f"{name}={value!r} must be a positive number of bytes, or a size such as '40GiB' or '512MB'.")


def format_size(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, len(PREFIXES))
    return f"{size / 1024**power:.4g} {PREFIXES[power - 1]}iB" if power else f"{size:.0f} B"
