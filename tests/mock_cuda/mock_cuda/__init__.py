"""What tests can ask of the mock GPUs. Importing this changes nothing; `run` installs the mock."""

import contextlib
import ctypes
import functools
import os
import threading
import types
from dataclasses import dataclass
from unittest import mock

import torch.distributed as dist

ACTIVE = "MOCK_DIR" in os.environ and "libcuda.so.1" in os.environ.get("LD_PRELOAD", "")
state = types.SimpleNamespace(dry=False, cubins=0)
lock = threading.RLock()
_captured_steps, _open_traces = [], []


@functools.cache
def shim():
    library = ctypes.CDLL("libcuda.so.1")
    library.mock_take_events.restype = ctypes.c_char_p
    return library


def note(*words):
    shim().mock_note(" ".join(map(str, words)).encode())


def is_capturing():
    return bool(shim().mock_is_capturing())


def run_or_capture(step):
    """`step` must hold no CUDA tensor, or a graph's memory would never be reused."""
    if not is_capturing():
        return step()
    _captured_steps.append(ctypes.CFUNCTYPE(None)(step))
    shim().mock_capture(_captured_steps[-1])


@dataclass(frozen=True)
class Event:
    """README.md lists the kinds."""

    kind: str
    name: str = ""
    details: tuple[str, ...] = ()


class Trace(list):
    """The events of a stretch of time, in order."""

    def of(self, *kinds):
        return [event for event in self if event.kind in kinds]

    def calls(self, name):
        """For each NCCL call with that name, its bytes and, for a send or receive, its peer."""
        calls = [call.split(":") for event in self.of("launch") for call in event.details[1:]]
        return [tuple(map(int, numbers)) for called, *numbers in calls if called == name]

    @property
    def written_bytes(self):
        return sum(int(event.details[0]) for event in self.of("triton", "aten"))


def _collect():
    lines = map(str.split, shim().mock_take_events().decode().splitlines())
    events = [Event(kind, *rest[:1], details=tuple(rest[1:])) for kind, *rest in lines]
    for trace in _open_traces:
        trace += events


@contextlib.contextmanager
def tracing():
    """Yields a Trace, which is complete when the block ends."""
    _collect()
    _open_traces.append(Trace())
    try:
        yield _open_traces[-1]
    finally:
        _collect()
        _open_traces.pop()


def dry():
    """A context without arithmetic in Triton kernels, convolutions, products, attention and very large ops."""
    return mock.patch.object(state, "dry", True)


@contextlib.contextmanager
def _setting(name):
    flag = ctypes.c_int.in_dll(shim(), name)
    before, flag.value = flag.value, 1
    try:
        yield
    finally:
        flag.value = before


def host_ahead():
    """A context in which the GPU lags: no event has finished until the host synchronizes."""
    return _setting("mock_host_is_ahead")


class _StoreOfAbsentPeers(dist.Store):
    """A key that no rank here has set is taken for NCCL's id of a communicator."""

    def __init__(self):
        super().__init__()
        self.values = {}

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values.get(key, bytes(128))

    def add(self, key, amount):
        self.values[key] = self.values.get(key, 0) + amount
        return self.values[key]

    def compare_set(self, key, expected, value):
        return self.values.setdefault(key, value if isinstance(value, bytes) else value.encode())

    def check(self, keys):
        return all(key in self.values for key in keys)

    def wait(self, keys, timeout=None):
        pass


@contextlib.contextmanager
def playing(rank, ranks):
    """Be one rank of an NCCL group whose other ranks are absent. Messages are traced, and carry nothing."""
    from spmd_compiler.torch_private import distributed

    store = _StoreOfAbsentPeers()  # torch does not keep it alive
    with _setting("mock_solo"):
        dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
        try:
            with dry(), mock.patch.object(distributed, "is_fake_world", lambda: True):
                yield
        finally:
            dist.destroy_process_group()
