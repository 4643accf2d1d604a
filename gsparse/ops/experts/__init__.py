"""A cache of experts that a GPU runs by itself: its directory, its copies and its products. See docs/experts.md."""
