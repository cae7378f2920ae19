"""Faster local ops for CPUs, some of them in C++.

It may import what `kernels` may. No other folder imports it.
"""
