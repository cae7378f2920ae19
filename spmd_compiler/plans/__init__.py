"""A plan as data, text and HTML.

It may import every folder up to planner.
"""
