"""Traces a model, orders the passes, and searches for the best split.

It may import passes and all that it may, except kernels.
"""
