"""The product of two sparse matrices. See docs/spgemm.md.

Its plans encode no matrix and its result is sparse, so it is not one of `FAMILIES`.
"""
