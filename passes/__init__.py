"""One change to the graph for each file or folder, with an example in its docstring.

`planner/pipeline.py` and `planner/rank_pipeline.py` give their order. The passes may import torch_private, options,
sharding, local, transport, rules, ir, cost and kernels. Only `choose_kernels` may reach `kernels/cpu`.
"""
