"""Turns the user's Python into graphs, and converts the tensors that enter and leave a call."""
