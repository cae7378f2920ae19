"""Tensor code for one rank, with no messages.

It may import torch_private and sharding.
"""
