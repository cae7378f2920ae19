"""Runs the user's Python on sharded tensors: op by op, and through the graphs that Dynamo makes of it.

It is the same for real, simulated and merely planned ranks, which subclass `ranks.Ranks` and `ranks.Team`.
It may import planner and all that it may.
"""
