"""Python runs this at start-up under `run`, so that scripts get mock GPUs without a change."""

import os
import sys

# Inductor's probes of the CPU are `python -c` processes, and the launcher needs no GPU either.
# pytest's workers are such processes too, but read their code from the input.
needs_gpu = not {"-c", "torch.distributed.run"} & set(sys.orig_argv[1:3]) or "sys.stdin" in "".join(sys.orig_argv)
# Without `run`, this folder is still on the path of the tests' ranks, which may have real GPUs.
if needs_gpu and "libcuda.so.1" in os.environ.get("LD_PRELOAD", ""):
    import mock_cuda.aten_kernels
    import mock_cuda.triton_kernels  # noqa: F401
