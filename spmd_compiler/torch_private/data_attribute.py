"""A patch of `Tensor.data`, whose writes torch does not count, and whose setter asks no subclass on its right side."""

from collections.abc import Callable

import torch
import torch._dynamo

from spmd_compiler.torch_private.subclasses import version_of

data_of = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
listeners: list[Callable[[torch.Tensor], None]] = []  # each is told before a `.data` is taken or assigned


class WriteCounter:
    """Counts the writes through `.data` while it is `current`. Each `.data` has a version counter of its own."""

    current: "WriteCounter | None" = None

    def __init__(self) -> None:
        self.aliases: dict[int, list[torch.Tensor]] = {}  # by storage
        self.assignments: dict[int, int] = {}  # by the id of a tensor

    def count(self, x: torch.Tensor) -> int:
        with torch._C.DisableTorchFunction():
            has_aliases = self.aliases and torch._C._has_storage(x)
            aliases = self.aliases.get(x.untyped_storage()._cdata, ()) if has_aliases else ()
        return self.assignments.get(id(x), 0) + sum(map(version_of, aliases))


def before_setting_data(convert: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
    """Make `x.data = y` assign `convert(x, y)` if `y` is of a subclass.

    Torch asks only `x` for a `__torch_function__`, and would leave a plain `x` without memory if `y` is a wrapper.
    This patch also serves `WriteCounter` and `listeners`.
    """
    original = torch._C.TensorBase.data

    def get_data(x: torch.Tensor) -> torch.Tensor:
        for listener in listeners:
            listener(x)
        data = data_of(x)
        if WriteCounter.current and type(data) is torch.Tensor and data.layout == torch.strided:
            WriteCounter.current.aliases.setdefault(data.untyped_storage()._cdata, []).append(data)
        return data

    def set_data(x: torch.Tensor, data: torch.Tensor) -> None:
        for listener in listeners:
            listener(x)
        if WriteCounter.current:
            WriteCounter.current.assignments[id(x)] = WriteCounter.current.assignments.get(id(x), 0) + 1
        original.__set__(x, data if type(data) is torch.Tensor else convert(x, data))  # type: ignore[attr-defined]

    for function in (get_data, set_data):
        torch._dynamo.eval_frame.skip_code(function.__code__)
    torch.Tensor.data = property(get_data, set_data, doc=original.__doc__)  # type: ignore[attr-defined, assignment]
