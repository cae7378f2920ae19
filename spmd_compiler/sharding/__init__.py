"""Who holds and who sends which rows, in integers alone.

It may import no other folder.
"""
