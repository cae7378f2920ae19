"""What torch's caches can be trusted with, and a place for our own files in `torch.compiler.save_cache_artifacts`."""

from typing import Any

import torch
import torch._inductor.config
from torch import fx

from spmd_compiler.torch_private.dynamo import graphs_in

_OWN_NAMESPACES = ("aten", "prims", "spmd", "higher_order")


def are_caches_off() -> bool:
    return torch.compiler.config.force_disable_caches or not torch._inductor.config.fx_graph_cache


def record_json(path: str, content: Any) -> None:
    """Add a JSON file to the artifacts. Loading them writes it to `path` in Inductor's cache folder.

    It passes for a result of autotuning, since a type of our own could not be loaded before this package is imported.
    """
    from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.record_artifact(AutotuneCacheArtifact.type(), path, content)


def is_told_by_code(module: fx.GraphModule) -> bool:
    """Tell whether a Dynamo graph's code says all that tracing it gives.

    It does not if it names a function or a custom op of the user's, whose source may have changed. Torch's own cache
    overlooks the latter, and so keeps an outdated backward.
    """
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_node_safe

    for each in graphs_in(module):
        if each.meta.get("_checkpoint_context_fn"):
            return False
        for node in (node for node in each.graph.nodes if node.op == "call_function"):
            is_op = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
            if is_op and node.target.__module__.rpartition(".")[2] not in _OWN_NAMESPACES:
                return False
            try:
                check_node_safe(node)
            except BypassAOTAutogradCache:
                return False
    return True


def tracing_state() -> object:
    """List torch's settings that may change a trace or a plan."""
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    libraries = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    layouts = torch._inductor.config.layout_optimization, torch._inductor.config.force_layout_optimization
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    return modes, torch.get_default_dtype(), autocast, libraries, layouts
