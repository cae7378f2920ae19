"""The DTensors that compiled calls and `shard_weights` return, and the ops on them outside a call.

Those ops are planned by our rules, like the ops inside a call. It may import eager and runtime, and all that they may.
"""

from spmd_compiler.outside import calls, elementwise, special_functions

calls.install()
elementwise.install()
special_functions.install()
