"""Runs plans. Each executor implements the two base classes in eager/executor.py.

- live.py: this process is one rank of a real job. Graphs go to inductor.py, and single ops to op_by_op.py.
- simulated.py: one process runs every rank's program, for `check`, with simulator.py and network.py.
- dry_run.py: one process only records the programs, for `explain`.

It may import outside, eager, runtime and all that those may.
"""
