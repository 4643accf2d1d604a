"""The result store: the rows that experiments measure, and the files that keep them."""
