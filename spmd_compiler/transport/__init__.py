"""How a change of placement becomes messages.

It may import torch_private, sharding and local.
"""
