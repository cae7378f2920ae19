"""Finds other sizes at which a drawn program runs."""

import random
import re

from generator.drawing import runs_in_eager_mode

ATTEMPTS = 12


def at_other_sizes(case, count=2):
    """Return up to `count` copies of the case, in which some sizes of the main input have grown wherever they occur."""
    draws, found = random.Random(case.source), []
    shape = re.match(r"noise\(([\d, ]*)", case.tensors["x0"])
    sizes = sorted({int(size) for size in re.findall(r"\d+", shape[1] if shape else "")} - {0, 1})
    for _ in range(ATTEMPTS if sizes else 0):
        chosen = draws.sample(sizes, draws.randint(1, len(sizes)))
        grown = {size: size + draws.choice([1, 2, 3, 4, 6, 12, size, 2 * size]) for size in chosen}
        other = case.but(tensors={name: _resized(text, grown) for name, text in case.tensors.items()})
        if other not in found and runs_in_eager_mode(other):
            found.append(other)
        if len(found) == count:
            break
    return found


def _resized(text, grown):
    def resize(shape):
        return re.sub(r"\d+", lambda size: str(grown.get(int(size[0]), size[0])), shape[0])

    return re.sub(r"(?<=noise\()(\d+, )*\d+(?=[,)])", resize, text)
