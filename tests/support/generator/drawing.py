"""Draws a program from a seed. Each line is tried in eager mode before it is kept."""

import contextlib
import math
import re
import warnings
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from generator.builder import DTYPES, FLOATS, Before, Builder, Statement, Value
from generator.case import BREAK, NAME, RETURN, Case
from generator.noisy_ops import magnitudes, with_memory
from generator.running import run_step
from generator.steps import STEPS, pointwise
from spmd_compiler.testing.distances import is_inexact

MESHES = [(2,)] * 10 + [(3,)] * 9 + [(4,)] * 3 + [(5,), (2, 2), (2, 2), (2, 2), (3, 2), (2, 3), (1, 3), (2, 2, 2)]
MAX_ELEMENTS = 200_000
KERNEL_ELEMENTS = 1 << 14  # the least size at which our CPU kernels run
ATTEMPTS = 12  # for each line
DATA_WRITE = re.compile(r"([\w.]+)\.data(\[.*\])?( \S?= |\.\w+_\()")


def draw(seed, max_ranks=8, device="cpu"):
    """Draw a case of 3 to 14 lines. The same seed always gives the same case."""
    builder = Builder(seed)
    case = _empty_case(builder, max_ranks)
    # A program that draws from a few kinds of step meets their combinations more often.
    kinds = builder.sample(STEPS, builder.one(len(STEPS), len(STEPS), 12, 6))
    if case.own_random:
        kinds.append((pointwise.random, len(kinds) / 2))
    functions, weights = zip(*kinds)
    case = _tried(builder, case, device) or case
    # A write to the input is valid after few programs, so it is drawn first, and the other lines have to allow it.
    if builder.values and builder.chance(0.2) and 0 not in builder.values[0].tensor.stride():
        case = _tried(builder, case.but(lines=["x0.neg_()"], leaves=False), device) or case
    ending, length = len(case.lines), builder.randint(3, 14)
    for _ in range(length * ATTEMPTS if builder.values else 0):
        if len(case.lines) >= length:
            break
        with contextlib.suppress(IndexError, ValueError, ZeroDivisionError, RuntimeError, TypeError):
            drawn = builder.choices(functions, weights)[0](builder, builder.value())
            case = _tried(builder, _extended(builder, case, drawn, ending), device) or case
    for _ in range(ATTEMPTS if case.outputs else 0):
        if _run(finished := _finish(builder, case), device):  # a hook may now get None, for one
            return finished
    return draw(f"{seed}'", max_ranks, device)


def _extended(builder, case, drawn, ending):
    """Add what a step has drawn, before the last `ending` lines."""
    lines, before = list(case.lines), list(case.before)
    for line in drawn if isinstance(drawn, list) else [drawn]:
        if isinstance(line, Before):
            before.append(str(line))
        else:
            lines.insert(len(lines) - ending, str(line) if isinstance(line, Statement) else f"v{len(lines)} = {line}")
    used = {*case.tensors, *NAME.findall(" ".join([*lines, *before]))}
    tensors = {name: text for name, text in builder.tensors.items() if name in used}
    return case.but(tensors=tensors, lines=lines, before=tuple(before))


def _finish(builder, case):
    """Add graph breaks and a `RETURN` line, drop most of the outputs that later lines read, and choose the loss."""
    read = {name for line in case.lines for name in NAME.findall(line.partition(" = ")[2])}
    lines = []
    for line in case.lines:
        lines.append(line)
        if case.mode == "compile" and builder.chance(0.2):
            lines.append(BREAK)
    wrt = tuple(name for name in case.outputs if name in read and case.order and builder.chance(0.2))
    outputs = [name for name in case.outputs if name not in read or name in wrt or builder.chance(0.25)]
    share = builder.one(0, 0, 0.3, 0.7)
    unused = tuple(name for name in outputs[:-1] if case.order and builder.chance(0.7 if name in wrt else share))
    if builder.chance(0.25 if case.mode == "graph" else 0.5):
        first = next(at for at, line in enumerate(lines) if line.startswith("v") and NAME.fullmatch(line.split()[0]))
        lines.insert(builder.randint(first + 1, max(first + 1, len(lines) // 2)), RETURN)
    return case.but(lines=lines, outputs=outputs, wrt=wrt, unused=unused)


def _empty_case(builder, max_ranks):
    """Draw the main input, the mesh and the options of a case that has no lines yet."""
    mesh = builder.choice([mesh for mesh in MESHES if math.prod(mesh) <= max_ranks])
    is_large = builder.chance(0.12)
    ndim = max(builder.one(1, 2, 2, 3, 3, 4, 4, 4, 4, 4, 5), len(mesh), 2 * is_large)
    shard = []
    while len(shard) < len(mesh):
        shard += {-builder.one(1, min(2, ndim), builder.randint(1, ndim))} - {*shard}
    shape = [builder.one(1, 2, 2, 3, 4) if dim < ndim - 2 else builder.randint(1, 14) for dim in range(ndim)]
    if builder.chance(0.25):
        shape[builder.choice(shard)] = builder.randint(15, 300)
    elif builder.chance(0.35):
        shape[shard[0]] = builder.randint(1, max(mesh[0] - 1, 1) + 2 * builder.chance(0.3))  # some shards are empty
    while is_large and math.prod(shape) < 1.5 * KERNEL_ELEMENTS:
        dim = builder.randrange(ndim > 2, ndim)
        shape[dim] += builder.randint(1, shape[dim]) * (shape[dim] < 300)
    dtype = torch.float32 if is_large else builder.choices(list(DTYPES), list(DTYPES.values()))[0]
    mode = builder.word("graph graph graph compile compile ops")
    if mode == "ops" and builder.chance(0.15):  # an op whose operands are all replicated takes a path of its own
        mesh = (1,) * len(mesh)
    builder.start(shard, mode)
    magnitude, order = (1, 0) if is_large else _magnitude(builder, dtype, shard[0]), builder.one(*[1] * 6, 0, 0, 0, 2)
    if dtype in FLOATS and (holes := builder.holes(0.15)):  # such as the land in a map of the sea, or a diverged step
        magnitude, order = (1, 0, holes), builder.one(0, 1)
    builder.tensors["x0"] = builder.laid_out(shape, dtype, *magnitude)
    return Case(
        dict(builder.tensors),
        [],
        [],
        mesh,
        None if builder.chance(0.08) else tuple(shard),
        mode,
        dtensors=mode != "graph" and builder.flag(),
        kernels=builder.chance(0.8),
        machine=builder.word("cpu nvlink distant throttled"),
        budget=builder.one(1.0, 1.2) if mode == "graph" and builder.chance(0.25) else None,
        autocast=builder.word("bfloat16 float16") if dtype == torch.float32 and builder.chance(0.15) else None,
        own_random=mode == "graph" and builder.chance(0.15),
        calls=builder.one(*[1] * 7, 2, 2, 3),
        order=min(order, 1) if mode == "graph" else order,  # one graph has no second derivative
        leaves=builder.chance(0.7),
        sharded_weights=builder.chance(0.3),
        by=builder.word("grad backward backward inputs"),
        halo_depth=builder.one(None, None, None, 2, 3, 99),
    )


def _magnitude(builder, dtype, split):
    """Pick the scale and mean for `noise`. Most are extreme, since the other tests have enough ordinary values."""
    if not is_inexact(dtype):
        return builder.one(3, 99, 99, 2**62), 0
    if dtype.itemsize == 1 or builder.chance(0.3):
        return 1, 0
    largest = torch.finfo(dtype).max
    root = 10.0 ** round(math.log10(largest) / 2)
    if root < 1e3:  # sums overflow
        return builder.one((largest / 4, 0), (1e-3, 0), (8, 1000), *[(largest / 50, largest * 0.8, None, split)] * 3)
    offset = root / 100, root * 10  # its square overflows, and its variance does not
    return builder.one((root / 1e3, 0), (1e3 / root, 0), (1, 1000), (1, 100, None, split), offset, offset, offset)


def _is_far_from_overflow(x):
    """Say whether the partial results of `x` are safe from overflow.

    One of 8 ranks may have 8 times the global variance. Partial results of narrow dtypes have float32's range.
    """
    widest = torch.float64 if x.dtype in (torch.float64, torch.complex128) else torch.float32
    return bool((magnitudes(x) < torch.finfo(widest).max / 8).all())


class RefusingOpenResults(TorchDispatchMode):
    """Raises where eager mode gives nothing to compare with.

    If a norm's sum of squares overflows, it scales by 0. In bfloat16, a CPU's convolution spreads a NaN to outputs that
    do not read it.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = with_memory(op)(*args, **kwargs or {})
        if torch.is_tensor(results) and results.numel() > 100 * MAX_ELEMENTS:  # before a backward takes minutes for it
            raise MemoryError
        if re.fullmatch(r"aten::native_\w+_norm", op.name()) and (results[2] == 0).any():
            raise OverflowError
        may_spread = op.name().startswith("aten::convolution") and args[0].dtype == torch.bfloat16 and args[0].is_cpu
        if may_spread and not all(x.isfinite().all() for x in args[:3] if torch.is_tensor(x)):
            raise FloatingPointError
        return results


def _with_counted_writes(case):
    """Let autograd notice the writes through `.data`, so that it raises if the backward needs what they overwrite.

    The gradient would else depend on whether an op keeps its operand or its result, which torch leaves open.
    """
    lines = []
    for line in case.lines:
        lines.append(line)
        if write := DATA_WRITE.match(line):
            lines.append(f"torch.autograd.graph.increment_version({write[1]})")
    return case.but(lines=lines)


def _register_hook(x, hook, register=torch.Tensor.register_hook):
    if x._is_view() and x._version:
        raise ValueError("eager mode can crash on a hook for a view whose base was written")
    return register(x, hook)


@mock.patch.object(torch.Tensor, "register_hook", _register_hook)
def _run(case, device, within=None):
    """Return eager mode's results, or None if it raises."""
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        return run_step(case, device=device, within=within)


def runs_in_eager_mode(case, device="cpu"):
    """Say whether eager mode gives results to compare with, by the rules under which lines are drawn."""
    filled = {name: re.sub(r"holes=-?\w+", "holes=1", text) for name, text in case.tensors.items()}
    plain = _run(case, device, RefusingOpenResults()) and _run(_with_counted_writes(case.but(tensors=filled)), device)
    return bool(plain) and all(x.numel() <= MAX_ELEMENTS and _is_far_from_overflow(x) for x in plain.values())


def _tried(builder, case, device):
    """Run the case in eager mode, and return it with every value as an output. Return None if it fails or overflows."""
    if case.autocast and any("prims." in line for line in case.lines):
        return None  # autocast reaches the ops inside a primitive only in eager mode, which then breaks its own type
    made = [line.partition(" = ")[0] for line in case.lines if NAME.fullmatch(line.partition(" = ")[0])]
    outputs = [name for name in made if name[0] == "v"]
    case = case.but(outputs=outputs, wrt=tuple(outputs))
    filled = {name: re.sub(r"holes=-?\w+", "holes=1", text) for name, text in case.tensors.items()}
    if not (results := _run(case, device, RefusingOpenResults())):
        return None
    # Under a dispatch mode, `max_pool1d` accepts more types, and a write to a primitive's view goes unnoticed.
    plain = _with_counted_writes(case.but(tensors=filled))
    is_known = plain == case and not re.search(r"max_pool1d|prims\.", case.source)
    if not (without_holes := results if is_known else _run(plain, device)):
        return None
    for x in results.values():
        if x.numel() > MAX_ELEMENTS or x.ndim > 6 or not (x.numel() or builder.chance(0.1)):
            return None
    if not all(map(_is_far_from_overflow, without_holes.values())):
        return None
    builder.case = case
    builder.trained = [name for name in [*case.tensors, *outputs] if f"{name}.grad" in results]
    builder.values = [Value(name, results[name]) for name in ["x0", *case.outputs]]
    return case
