"""Write to torch's structured trace, which `TORCH_TRACE=folder` turns on and `tlparse` renders."""

from collections.abc import Callable

import torch


def trace_artifact(name: str, text: Callable[[], str]) -> None:
    """Log a named text. `text` is called only if the trace is on."""
    torch._logging.trace_structured(
        "artifact", metadata_fn=lambda: {"name": name, "encoding": "string"}, payload_fn=text, expect_trace_id=False
    )
