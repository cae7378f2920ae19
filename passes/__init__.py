"""One change to the graph for each file, with an example in its docstring.

It may import torch_private, options, sharding, local, transport, rules, ir, cost and kernels.
"""
