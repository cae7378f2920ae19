"""A plan as data, text and HTML.

It may import eager, planner and all that those may.
"""
