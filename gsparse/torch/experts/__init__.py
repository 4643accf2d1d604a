"""Keeps the experts of a mixture in host memory, behind a cache on the GPU."""
