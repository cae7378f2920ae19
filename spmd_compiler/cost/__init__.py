"""Predict a program's time and memory.

It may import torch_private, options, sharding, rules and ir.
"""
