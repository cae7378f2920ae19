"""What real ranks need at each call: their process groups, and the consistency check between them.

It may import torch_private, options, sharding, local and transport.
"""
