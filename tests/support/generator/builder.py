"""Gives a step what it needs to draw a line of a program: the values so far, random choices, and new tensors."""

import itertools
import math
import random

import torch

from generator.case import NAMES
from spmd_compiler.testing.distances import is_inexact

STEPS = []


def step(weight=1.0):
    """Register a function that takes a `Builder` and a `Value`, and returns a line or a list of lines.

    A line is an expression, a `Statement` or a `Before`. It need not be valid: what eager mode refuses is drawn again.
    `weight` sets how often the step is chosen.
    """

    def register(function):
        STEPS.append((function, weight))
        return function

    return register


class Statement(str):
    """A line that assigns no new variable, such as a write."""


class Before(str):
    """A line that the script runs before each call."""


class Value(str):
    """The source text of an expression, with the tensor that it gives in eager mode."""

    def __new__(cls, text, tensor):
        value = super().__new__(cls, text)
        value.tensor, value.shape, value.ndim, value.dtype = tensor, tuple(tensor.shape), tensor.ndim, tensor.dtype
        return value

    def then(self, suffix):
        """Append `suffix`, such as `.real`, to the expression, and evaluate it."""
        return Value(f"{self}{suffix}", eval(f"x{suffix}", NAMES | {"x": self.tensor}))

    def with_dims(self, count):
        """Reshape to `count` dimensions. They are added or merged at the front, as the back is mostly sharded."""
        if self.ndim < count:
            return self.then(f"[{', '.join(['None'] * (count - self.ndim))}]")
        return self.then(f".flatten(0, {self.ndim - count})") if self.ndim > count else self

    def floating(self):
        """Convert to a real floating-point type that most ops accept."""
        if self.dtype.is_complex:
            return self.then(".real")
        return self if self.dtype.is_floating_point and self.dtype.itemsize > 1 else self.then(".double()")


class Builder(random.Random):
    """Makes the random choices for one program, and collects its arguments and weights in `tensors`."""

    def start(self, shard, mode):
        self.shard, self.mode, self.tensors, self.values = shard, mode, {}, []
        self.case, self.trained = None, []  # the program so far, and the names in it that get a gradient
        self.labels = itertools.count()

    def label(self, letter):
        """Make a new name for an attribute, a hook or a kept tensor."""
        return f"{letter}{next(self.labels)}"

    def chance(self, share):
        return self.random() < share

    def one(self, *options):
        return self.choice(options)

    def word(self, words):
        """Pick one of the words in a string."""
        return self.choice(words.split())

    def flag(self):
        return self.chance(0.5)

    def several(self, count, low, high):
        """Pick `count` integers from `low` to `high`."""
        return tuple(self.randint(low, high) for _ in range(count))

    def value(self):
        """Pick an operand: the main input, or mostly a recent value, which makes the program deep.

        The main input is picked often, since only it is sure to have the drawn dtype and magnitude.
        """
        if self.chance(0.45):
            return self.values[0]
        values = [x for x in self.values if x.tensor.numel() > 1 or x is self.values[0] or self.chance(0.3)]
        return values[-1 - min(int(self.expovariate(0.6)), len(values) - 1)]

    def dim(self, x):
        """Pick a negative dimension of `x`, often one that the main input is sharded along."""
        split = [dim for dim in self.shard if dim >= -x.ndim]
        return self.choice(split) if split and self.chance(0.55) else -self.randint(1, max(x.ndim, 1))

    def dims(self, x):
        return tuple({self.dim(x) for _ in range(self.randint(1, 3))})

    def span(self, size):
        """Write a random slice of a dimension of `size`."""
        start = self.one("", self.randrange(size), self.randint(0, 2))
        return f"{start}:{self.one('', '', -1, -2, self.randint(1, size))}:{self.one('', '', '', 2, 3)}"

    def at(self, dim, index):
        """Write the subscript that applies `index` to the negative dimension `dim`."""
        return f"[..., {index}{', :' * (-dim - 1)}]"

    def constant(self, expression):
        """Add a buffer to the module, or a parameter if it requires grad, and return the text that reads it."""
        self.tensors[name := f"w{len(self.tensors)}"] = expression
        return f"self.{name}"

    def module(self, expression):
        self.tensors[name := f"m{len(self.tensors)}"] = expression
        return f"self.{name}"

    def weight(self, shape, dtype, scale=None, **more):
        return self.constant(self.noise(shape, dtype, scale, **more) + ".requires_grad_()" * self.is_trained(dtype))

    def holes(self, share):
        """Pick, with this probability, a value that is not finite, for `noise` to put in."""
        return self.word("nan nan inf -inf") if self.chance(share) else None

    def named(self, letters, names=None):
        """Pick a tensor whose name starts with one of `letters`, by default among those that get a gradient."""
        name = self.choice([name for name in names or self.trained if name[0] in letters])
        return f"self.{name}" if name[0] == "w" else name

    def is_trained(self, dtype):
        return is_inexact(dtype) and dtype.itemsize > 1 and self.chance(0.75)

    def indices(self, size, shape):
        return self.constant(f"torch.randint({size}, {tuple(shape)})")

    def noise(self, shape, dtype, scale=None, mean=0, holes=None, slope=None):
        """Write a call of `case.noise`."""
        scale = scale or (1 if is_inexact(dtype) else 9)
        arguments = [*map(str, shape), f"dtype={dtype}"]
        if scale != 1:
            arguments.append(f"scale={scale:g}")
        if mean:
            arguments.append(f"mean={mean:g}")
        if holes:
            arguments.append(f"holes={holes}")
        if slope:
            arguments.append(f"slope={slope}")
        return f"noise({', '.join(arguments)})"

    def partner(self, x, broadcasts=True):
        """Pick a second operand for `x`: an earlier value, a rearrangement of `x`, or a new tensor."""
        fitting = [each for each in self.values if each.shape == x.shape and each is not x]
        if fitting and self.chance(0.6):
            return self.choice(fitting)
        if x.ndim and self.chance(0.3):
            return self.one(f"{x}.flip({self.dim(x)})", f"{x}.roll(1, {self.dim(x)})")
        shape, holes = x.shape, self.holes(0.04 * (x.dtype in FLOATS))
        if broadcasts and self.flag():
            shape = [self.one(size, 1) for size in shape[self.randint(0, x.ndim) :]]
        if self.flag() or math.prod(shape) > self.values[0].tensor.numel():  # the first argument stays the main one
            return self.weight(shape, x.dtype, holes=holes)
        self.tensors[name := f"x{len(self.tensors)}"] = self.laid_out(shape, x.dtype, 1 if holes else None, 0, holes)
        return name

    def laid_out(self, shape, dtype, *magnitude):
        """Write the expression for an argument, which may be permuted in memory, have gaps, or be expanded."""
        shape, suffix = list(shape), ""
        kind, dim = self.word("plain plain plain last permuted gaps broadcast"), self.randrange(max(len(shape), 1))
        if kind == "last" and len(shape) in (4, 5):
            suffix = f".contiguous(memory_format=torch.channels_last{'_3d' * (len(shape) == 5)})"
        elif kind == "permuted" and shape:
            order = self.sample(range(len(shape)), len(shape))
            shape, suffix = [shape[order.index(dim)] for dim in range(len(shape))], f".permute({order})"
        elif kind == "gaps" and shape:
            shape[dim], suffix = 2 * shape[dim] + 1, self.at(dim - len(shape), "1::2")
        elif kind == "broadcast" and shape and self.chance(0.4) and dtype not in STORAGE_TYPES:
            # With such strides, eager mode may skip a kernel that it lacks for those types.
            suffix, shape[dim] = f".expand({shape})", 1
        return self.noise(shape, dtype, *magnitude) + suffix + ".requires_grad_()" * self.is_trained(dtype)


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
STORAGE_TYPES = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex32]
DTYPES = {
    **dict(zip(FLOATS, (18, 22, 12, 10))),
    torch.complex128: 8,
    torch.complex64: 6,
    **dict(zip(INTEGERS, (15, 2, 2, 1, 3, 2))),
    **dict(zip(STORAGE_TYPES, (4, 1, 2, 1, 1, 1))),
}
