"""Traces a model, orders the passes, and searches for the best split.

It may import every folder up to passes, except kernels.
"""
