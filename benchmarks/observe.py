"""What one step allocates and sends, by the account of torch's profiler."""

import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist

MESSAGES = ("_c10d_functional::", "spmd::send_receive")
ITEM_BYTES = {"float": 4, "double": 8, "long int": 8, "int": 4, "c10::BFloat16": 2, "c10::Half": 2}


def observe(step: Callable[[], object], held: Iterable[torch.Tensor]) -> dict[str, int]:
    """The peak of tensor memory, with the tensors in `held`, and the collectives with the bytes handed to them."""
    tensors = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in held]
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        step()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    events.sort(key=lambda event: float(event.get("ts", 0)))
    on_gpu = any(tensor.is_cuda for tensor in tensors)
    changes = [e["args"]["Bytes"] for e in events if e["name"] == "[memory]" and e["args"]["Device Type"] == on_gpu]
    sent = [_sent(event) for event in events if event["name"].startswith(("gloo:", "nccl:")) and _has_tensor(event)]
    return {
        "peak": sum(tensor.nbytes for tensor in tensors) + max(accumulate(changes), default=0),
        "collectives": len(sent),
        "bytes": sum(sent),
        "handed_over": sum(map(_handed_over, _outermost(e for e in events if e["name"].startswith(MESSAGES)))),
    }


def _has_tensor(event: dict) -> bool:
    return bool(event.get("args", {}).get("Input Dims")) and not event["name"].endswith(("recv", "barrier"))


def _sent(event: dict) -> int:
    size = math.prod(event["args"]["Input Dims"][0]) * ITEM_BYTES.get(event["args"]["Input type"][0], 1)
    return size * (dist.get_world_size() - 1 if "gather" in event["name"] else 1)


def _handed_over(event: dict) -> int:
    """For other ranks. Gloo itself runs a reduce-scatter as an all-reduce."""
    ranks = dist.get_world_size()
    return _sent(event) * (ranks - 1) // ranks if "reduce_scatter" in event["name"] else _sent(event)


def _outermost(events: Iterable[dict]) -> Iterator[dict]:
    end = -math.inf
    for event in events:
        if event["ts"] >= end and "wait" not in event["name"]:
            end = event["ts"] + event["dur"]
            yield event
