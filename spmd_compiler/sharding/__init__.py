"""Layouts of tensors on a mesh, and the integer arithmetic of which rank holds and sends which rows.

A "row" is an index along one dimension, whichever that is. This folder may import no other.
"""
