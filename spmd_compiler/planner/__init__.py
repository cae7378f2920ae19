"""Turns a joint graph and options into a plan: orders the passes, searches for the best split, and keeps the cache.

It may import passes and all that it may, except kernels.
"""
