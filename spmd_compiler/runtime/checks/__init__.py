"""The consistency check: ranks make sure that they run the same program on the same tensors.

`calls` decides when a call is checked, and `checker` runs one check. A check sums a message of fixed size over the
ranks (`all_reduce`). Only if that shows a difference, or a rank keeps the others waiting, do they turn to the process
group's store (`store_check`), which can tell who differs or is missing.
"""
