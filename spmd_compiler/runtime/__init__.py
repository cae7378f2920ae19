"""What the ranks do at each call: meet, compare, and keep their process groups.

It may import torch_private, options, sharding, local and transport.
"""
