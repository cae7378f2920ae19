"""Tensor code that one rank runs on its own shards, without communication.

It may import torch_private and sharding.
"""
