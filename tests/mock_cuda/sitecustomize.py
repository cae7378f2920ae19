"""Python runs this at start-up under `run`, so that scripts get mock GPUs without a change."""

import sys

# Inductor's probes of the CPU are `python -c` processes, and the launcher needs no GPU either.
# pytest's workers are such processes too, but read their code from the input.
if not {"-c", "torch.distributed.run"} & set(sys.orig_argv[1:3]) or "sys.stdin" in "".join(sys.orig_argv):
    import mock_cuda.aten_kernels
    import mock_cuda.triton_kernels  # noqa: F401
