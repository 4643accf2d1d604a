"""A cache of experts that a GPU runs by itself, with no help from the host: its directory, copies and products."""
