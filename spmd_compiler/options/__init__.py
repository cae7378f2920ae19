"""Checks what the user asks for: options, machines and sizes.

It may import torch_private.
"""
