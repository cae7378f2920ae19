"""General programs: one compiled program for many sizes, or for the inner ranks of a mesh axis.

Planning stays in integers. A rank's graphs at two sizes, or those of two inner ranks, mostly have the same ops, and
differ only in their numbers. So:

1. samples.py takes a rank's graph apart, into its structure and its numbers.
2. formulas.py compares a few samples of one structure, and writes each integer in terms of a few symbols.
3. program.py traces the graph again with those symbols, and has Inductor compile that.
4. store.py keeps the formulas and the programs, for later sizes, other ranks and later starts.

The formulas are a guess, and nothing rests on it. A program runs only for a sample whose every number it reproduces,
and whose symbols meet Inductor's guards. It then computes what that sample's own graph would.
"""
