"""The DTensors that calls and `shard_weights` hand out. Ops on them are planned as those inside a call are.

It may import eager and runtime, and all that they may.
"""

from spmd_compiler.outside import calls, elementwise, special_functions

calls.install()
elementwise.install()
special_functions.install()
