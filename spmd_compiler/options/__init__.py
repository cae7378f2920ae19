"""Parsing and validation of what the user asks for: options, machines and byte sizes.

It may import torch_private.
"""
