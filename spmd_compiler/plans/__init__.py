"""A plan as data, text and HTML.

It may import planner and all that it may.
"""
