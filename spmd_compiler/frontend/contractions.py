"""Keeps Dynamo out of opt_einsum's bookkeeping, on which tensorly and neuraloperator build."""

import sys

import torch

_CONSTANT = {
    # To interpret a search for the order of a contraction can take Dynamo minutes. It guards on their arguments.
    "opt_einsum.paths": ("auto", "auto_hq", "branch", "dynamic_programming", "greedy", "optimal"),
    "opt_einsum.path_random": ("random_greedy",),
    # This asks for the thread's id, which would break the graph at each contraction.
    "opt_einsum.sharing": ("currently_sharing",),
}


def prepare_opt_einsum() -> None:
    """Let Dynamo trace a process's first contraction quickly, and into one graph."""
    for module, names in _CONSTANT.items():
        for name in names:
            if function := getattr(sys.modules.get(module), name, None):
                torch.compiler.assume_constant_result(function)
    if backends := sys.modules.get("opt_einsum.backends"):
        # Each lookup imports on its first use, which would break the graph, and fills a cache that Dynamo guards on.
        backends.has_einsum("torch")
        backends.has_tensordot("torch")
        backends.get_func("transpose", "torch")
        getattr(sys.modules.get("opt_einsum.backends.torch"), "_get_torch_and_device", lambda: None)()
