"""A patch that makes Dynamo trace a `nested_compile_region` as the plain function that it marks.

A region would be one op with a graph of its own. We split no such op, so every rank would run it on whole tensors.
"""

import functools
from typing import Any

from spmd_compiler.torch_private.traced_subclasses import is_for_us


@functools.cache
def inline_compile_regions() -> None:
    """Patch Dynamo, for our backends only."""
    try:
        from torch._dynamo.variables.invoke_subgraph import InvokeSubgraphHigherOrderVariable as Region
    except ImportError:  # an older torch
        from torch._dynamo.variables import higher_order_ops

        Region = higher_order_ops.InvokeSubgraphHigherOrderVariable  # type: ignore[attr-defined, misc]
    original = Region.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if is_for_us(tx.output):
            return args[0].call_function(tx, args[1:], kwargs)
        return original(self, tx, args, kwargs)

    Region.call_function = call_function  # type: ignore[method-assign]
